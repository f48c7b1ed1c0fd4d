"""The `fleet` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Exit, Option, Typer

from ..core.errors import RoadsceneError
from .options import MODEL_HELP, Config, Json, Out, ReleaseName, SigningKey, State, open_state
from .output import print_json, print_table, printable

if TYPE_CHECKING:
    from ..fleet.ranking import Standing
    from ..fleet.report_file import PassedOver

app = Typer(help="What many vehicles have seen and learned, by way of files.", rich_markup_mode=None)

Reports = Annotated[list[Path], Argument(metavar="FILE...", help="Reports, or folders of them.")]


@app.command()
def report(
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")],
    state: State = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="It is remembered. By default, the host's.")
    ] = None,
) -> None:
    """Write what this vehicle has seen and learned, with no frame in it."""
    from ..fleet.reporting import report_on

    written = report_on(open_state(state), out, name)
    learning = "with what it has learned" if written.learned else "which has learned nothing from labels"
    print(f"wrote {out}, of {written.name} on {written.version}, {learning}")


@app.command()
def show(
    files: Reports,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML page.")] = None,
    json: Json = False,
) -> None:
    """Rank the vehicles by drift and trouble, worst first."""
    from ..fleet.ranking import rank

    if html:
        from ..data.report import refuse_to_overwrite

        refuse_to_overwrite(html)
    fleet = rank(files)
    _tell("passed over", fleet.passed_over, sys.stderr)
    if not fleet.vehicles:
        raise RoadsceneError("there is no report to show; `roadscene fleet report` writes one")
    if html:
        from ..fleet.page import write_page

        write_page(fleet, html)
    if json:
        print_json(fleet)
        return
    header = ("vehicle", "file", "score", "drift", "unfamiliar", "unsure", "not valid", "version", "first concern")
    print_table(header, *map(_row, fleet.vehicles))


@app.command()
def merge(
    files: Reports,
    model: Annotated[str, Option("--model", metavar="MODEL", help=f"What the vehicles run: {MODEL_HELP}")],
    out: Out,
    release: ReleaseName = None,
    sign: SigningKey = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Make one bundle from what all have learned. The gate goes by the config's [update] table."""
    from ..core.settings import load_settings
    from ..export.on_demand import ready
    from ..export.release import Release
    from ..models.manifest import ModelFolder, refuse_occupied
    from ..runtime.settings import DaemonSettings

    settings, source = load_settings(DaemonSettings, config).update, ModelFolder.named(model)
    refuse_occupied(out)
    named = Release(out, release, sign)

    from ..fleet.merging import merge_into

    result = merge_into(out, files, ready(source), settings, named)
    if json:
        print_json(result)
    else:
        _tell("left out", result.left_out, sys.stdout)
    if result.outcome != "promoted":
        print(f"error: no model was made: {printable(result.reason)}", file=sys.stderr)
        raise Exit(1)
    if not json:
        print(f"merged {len(result.merged)} of the reports into {out}: {result.reason}")


def _tell(what: str, reports: "list[PassedOver]", to: TextIO) -> None:
    for one in reports:
        whose = f" ({one.name})" if one.name else ""
        print(printable(f"{what} {one.file}{whose}: {one.reason}"), file=to)


def _row(vehicle: "Standing") -> tuple[str, ...]:
    drift = unfamiliar = unsure = not_valid = "-"
    if vehicle.cameras:
        worst = vehicle.cameras[0]
        unsure, not_valid = f"{worst.unsure:.0%}", f"{worst.not_valid:.0%}"
        if worst.drift is not None:
            drift, unfamiliar = f"{worst.drift:.2f}", f"{worst.unfamiliar:.0%}"
    version = f"{vehicle.release} {vehicle.version}" if vehicle.release else vehicle.version
    concern = vehicle.concerns[0] if vehicle.concerns else ""
    return vehicle.name, vehicle.file, f"{vehicle.score:.2f}", drift, unfamiliar, unsure, not_valid, version, concern
