"""`classify`, `eval` and `export`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ..core.errors import RoadsceneError
from .options import MODEL_HELP, Backend, Json, Model, Out, Split, State
from .output import print_json, print_table

if TYPE_CHECKING:
    from ..drives.classify import Classifier, Result


def classify(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, videos, or folders of them.")],
    model: Model = None,
    state: State = None,
    backend: Backend = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a table, in place of the lines.")] = None,
    video: Annotated[Path | None, Option(metavar="FILE", help="Write a video with the labels drawn on.")] = None,
    timeline: Annotated[Path | None, Option(metavar="FILE", help="Plot the labels against time.")] = None,
    json: Json = False,
) -> None:
    """Label files at full speed: one line a frame, unsmoothed."""
    from ..core.progress import track
    from ..drives import classify as drives
    from ..drives.outputs import table_output, timeline_output, video_output

    skipped = []

    def skip(error: RoadsceneError) -> None:
        skipped.append(error)
        print(f"error: {error}", file=sys.stderr)

    files = drives.media_in(paths)
    wanted = [(table_output, csv), (video_output, video), (timeline_output, timeline)]
    if taken := [path for _, path in wanted if path and path.exists()]:
        raise RoadsceneError(f"{taken[0]} exists already; choose another name, or remove it first")
    classifier = _classifier(model, state, backend)
    printing = json or not (csv or video or timeline)
    results = drives.classify(classifier, files, skip, keep_images=bool(video))
    if sys.stderr.isatty() and not (printing and sys.stdout.isatty()):
        results = track(results, drives.count_frames(files), "classifying")
    with ExitStack() as stack:
        outputs = [stack.enter_context(output(path, classifier.model.schema)) for output, path in wanted if path]
        for result in results:
            for output in outputs:
                output(result)
            if printing:
                _print_result(result, json)
    if skipped:
        raise Exit(1)


def evaluate(
    words: Annotated[list[str], Argument(metavar="[MODEL] DATA", help=f"MODEL is {MODEL_HELP}")],
    split: Split = None,
    state: State = None,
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
    data, classifier = Path(words[-1]), _classifier(None if state else words[0], state, backend)
    schema, size = classifier.model.schema, classifier.model.architecture.size
    examples = labelled_for(schema, take_split(read_for(schema, data), split, data), data)
    probs = run_on_images(classifier.run, [example.path for example in examples], size, "scoring")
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


def export(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    out: Out,
    retention: Annotated[list[Path] | None, Option(metavar="DATA", help="Labelled images that guard updates.")] = None,
    check: Annotated[list[Path] | None, Option(metavar="DATA", help="Labelled images that may qualify INT8.")] = None,
) -> None:
    """Make a bundle for the vehicle, and build its engines for this machine."""
    from ..models.manifest import ModelFolder, refuse_occupied

    source = ModelFolder.named(model)
    refuse_occupied(out)

    from ..export import command as export_command

    export_command.export(source, out, retention or [], check or [])


def _print_result(result: "Result", json: bool) -> None:
    path, probs = str(result.path).encode(errors="replace").decode(), result.probs
    labels = {name: max(classes, key=classes.__getitem__) for name, classes in probs.items()}
    if json:
        print_json({"path": path, "frame": result.frame, "labels": labels, "probs": probs})
    else:
        print(path, result.frame, *(f"{name}={label} ({probs[name][label]:.0%})" for name, label in labels.items()))


def _classifier(model: str | None, state: Path | None, backend: str | None) -> "Classifier":
    from ..drives.classify import open_classifier, vehicles_classifier
    from ..export.on_demand import ready
    from ..models.manifest import ModelFolder
    from ..runtime.state import State

    if state is None:
        return open_classifier(ready(ModelFolder.named(model or "starter")), backend or "auto")
    if model:
        raise RoadsceneError("give a model or --state, not both")
    return vehicles_classifier(State.existing(state), backend)
