"""`export`."""

import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..core.errors import RoadsceneError
from .options import MODEL_HELP, Out, ReleaseName, SigningKey, open_state

if TYPE_CHECKING:
    from ..models.manifest import ModelFolder
    from ..runtime.versions.line import Line

log = logging.getLogger(__name__)


def export(
    out: Out,
    model: Annotated[str | None, Argument(help=MODEL_HELP)] = None,
    state: Annotated[Path | None, Option(metavar="DIR", help="In place of MODEL: this vehicle's version.")] = None,
    retention: Annotated[list[Path] | None, Option(metavar="DATA", help="Labelled images that guard updates.")] = None,
    check: Annotated[list[Path] | None, Option(metavar="DATA", help="Labelled images that may qualify INT8.")] = None,
    teacher: Annotated[bool, Option("--teacher", help="Add the teacher, which labels frames on the vehicle.")] = False,
    release: ReleaseName = None,
    sign: SigningKey = None,
) -> None:
    """Make a bundle for the vehicle, and build its engines for this machine."""
    from ..export.release import Release
    from ..models.manifest import ModelFolder, refuse_occupied

    if bool(model) == bool(state):
        raise RoadsceneError("give either MODEL or --state DIR")
    given = ModelFolder.named(model) if model else open_state(state).line()
    refuse_occupied(out)
    named = Release(out, release, sign)

    from ..export import command as export_command

    with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
        source = given if isinstance(given, ModelFolder) else _current_version(given, Path(folder))
        add_teacher = None
        if teacher:
            from ..train.settings import TeachSettings
            from ..train.teaching.on_board import with_teacher

            add_teacher = partial(with_teacher, source, default_teacher=TeachSettings().teacher)
        export_command.export(source, out, retention or [], check or [], add_teacher, named)


def _current_version(line: "Line", folder: Path) -> "ModelFolder":
    from ..export.learned import with_tip
    from ..models.averages import Averages
    from ..models.checkpoint import load_tip
    from ..models.familiarity import Familiarity, alignment_of
    from ..models.manifest import Step

    loaded = line.load_current(lambda version: version)
    version, name = loaded.value, line.name(loaded.number)
    if loaded.passed_over:
        log.warning("%s. Exporting %s.", loaded.passed_over, name)
    if cameras := alignment_of(version):
        log.info("the alignment of camera %s stays on the vehicle", ", ".join(cameras))
    if version is line.factory:
        return version
    step = Step("update", line.factory.identity, [name], {})
    return with_tip(line.factory, load_tip(version), Familiarity.of(version), Averages.of(version), step, folder)
