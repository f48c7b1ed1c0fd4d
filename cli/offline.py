"""`classify` and `eval`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ..core.errors import RoadsceneError
from ..core.text import shown
from .options import MODEL_HELP, Backend, Json, Model, Split, State, Topics
from .output import Complaints, print_json, print_table

if TYPE_CHECKING:
    from ..drives.classify import Classifier, Result
    from ..models.schema import Schema

Camera = Annotated[
    str | None, Option(metavar="NAME", help="With --state: whose alignment to use. The first by default.")
]


def classify(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, videos, recordings, or folders of them.")],
    model: Model = None,
    state: State = None,
    camera: Camera = None,
    topic: Topics = None,
    backend: Backend = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a table, in place of the lines.")] = None,
    video: Annotated[Path | None, Option(metavar="FILE", help="Write a video with the labels drawn on.")] = None,
    timeline: Annotated[Path | None, Option(metavar="FILE", help="Plot the labels against time.")] = None,
    mcap: Annotated[Path | None, Option(metavar="FILE", help="Write an MCAP that plays beside the original.")] = None,
    json: Json = False,
) -> None:
    """Label files at full speed: one line a frame, unsmoothed."""
    from ..core.progress import track
    from ..data.footage import footage_in
    from ..drives import classify as drives
    from ..drives.outputs import mcap_output, table_output, timeline_output, video_output

    complain = Complaints()
    files = footage_in(paths)
    wanted = [(table_output, csv), (video_output, video), (timeline_output, timeline), (mcap_output, mcap)]
    if taken := [path for _, path in wanted if path and path.exists()]:
        raise RoadsceneError(f"{taken[0]} exists already; choose another name, or remove it first")
    classifier = _classifier(model, state, backend, camera)
    printing = json or not (csv or video or timeline or mcap)
    results = drives.classify(classifier, files, complain, topic or (), keep_images=bool(video))
    if sys.stderr.isatty() and not (printing and sys.stdout.isatty()):
        results = track(results, drives.count_frames(files), "classifying")
    with ExitStack() as stack:
        outputs = [stack.enter_context(output(path, classifier.model.manifest)) for output, path in wanted if path]
        for result in results:
            for output in outputs:
                output(result)
            if printing:
                _print_result(result, classifier.model.schema, json)
    if complain.count:
        raise Exit(1)


def evaluate(
    words: Annotated[list[str], Argument(metavar="[MODEL] DATA", help=f"MODEL is {MODEL_HELP}")],
    split: Split = None,
    state: State = None,
    camera: Camera = None,
    backend: Backend = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML page.")] = None,
    json: Json = False,
) -> None:
    """Score a model on labelled data: on its test split, where it has splits."""
    from ..data.examples import label_matrix, labelled_for, read_for, take_split
    from ..data.metrics import score
    from ..data.report import refuse_to_overwrite, write_report
    from ..engines.batches import run_on_images

    if len(words) != (1 if state else 2):
        raise RoadsceneError("give MODEL and DATA, or --state DIR and DATA")
    if report:
        refuse_to_overwrite(report)
    data, classifier = Path(words[-1]), _classifier(None if state else words[0], state, backend, camera)
    schema, size = classifier.model.schema, classifier.model.architecture.size
    examples = labelled_for(schema, take_split(read_for(schema, data), split, data), data)
    probs = run_on_images(classifier.probabilities, [example.path for example in examples], size, "scoring")
    scores = score(schema, probs, label_matrix(examples, schema))
    if report:
        write_report(report, f"{state or words[0]} on {data.name}", schema, examples, probs, scores)
    if json:
        print_json({"attributes": scores, "backend": classifier.description})
        return
    rows = [
        (name, s.count, f"{s.accuracy:.1%}", f"{s.macro_f1:.3f}", "-" if s.auroc is None else f"{s.auroc:.3f}")
        for name, s in scores.items()
    ]
    print_table(("attribute", "images", "accuracy", "macro F1", "AUROC"), *rows)


def _print_result(result: "Result", schema: "Schema", json: bool) -> None:
    if json:
        print_json(result.as_line(schema))
        return
    path, probs, labels = shown(result.path), result.probs, result.labels(schema)
    words = [f"{name}={label} ({probs[name][label]:.0%})" for name, label in labels.items() if probs and label]
    remarks = [f"not valid: {result.reason}"] if result.reason else ["unfamiliar"] * (result.familiar is False)
    print(path, result.frame, *words, *remarks, *[f"camera={result.camera}"] * (result.camera != "front"))


def _classifier(model: str | None, state: Path | None, backend: str | None, camera: str | None) -> "Classifier":
    from ..drives.classify import open_classifier, vehicles_classifier
    from ..export.on_demand import ready
    from ..models.manifest import ModelFolder
    from ..runtime.state import State

    if state is None:
        if camera:
            raise RoadsceneError("--camera names one of a vehicle's cameras, so it needs --state")
        return open_classifier(ready(ModelFolder.named(model or "starter")), backend or "auto")
    if model:
        raise RoadsceneError("give a model or --state, not both")
    return vehicles_classifier(State.existing(state), backend, camera)
