"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from ..runtime import state
    from ..runtime.control.commands import Commands

MODEL_HELP = "`starter`, `starter-b`, a checkpoint folder or a bundle folder."
DATA_HELP = "A CSV table, [SPLIT/]ATTRIBUTE/CLASS/IMAGE folders, or BDD100K's label JSON."
_SOURCE_HELP = "A camera index, device, URL, GStreamer pipeline, video, recording or folder. Repeat it for more."

Sources = Annotated[list[str] | None, Option(metavar="[NAME=]SRC", help=_SOURCE_HELP)]
Data = Annotated[Path, Argument(help=DATA_HELP)]
Model = Annotated[str | None, Option("--model", metavar="MODEL", help=MODEL_HELP)]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="TOML settings. A flag overrides them.")]
State = Annotated[Path | None, Option(metavar="DIR", help="The daemon's state folder.")]
Backend = Annotated[str | None, Option(metavar="NAME", help="What runs the model. The default, `auto`, chooses.")]
Rate = Annotated[
    float | None, Option(metavar="HZ", min=0.01, max=1000, help="Most frames a second to label, for each camera.")
]
Topics = Annotated[
    list[str] | None, Option("--topic", metavar="NAME", help="An image topic of a recording. By default, all are read.")
]
Split = Annotated[str | None, Option(metavar="NAME", help="train, val or test.")]
Last = Annotated[str | None, Option(metavar="TIME", help="How far back, such as 30s or 5m.")]
From = Annotated[str | None, Option("--from", metavar="DATE", help="Such as 2026-05-01T08:30:00.")]
To = Annotated[str | None, Option(metavar="DATE", help="Local time, unless it names its zone.")]
OneCamera = Annotated[str | None, Option(metavar="NAME", help="All cameras by default.")]
ReleaseName = Annotated[
    str | None, Option(metavar="NAME", help="What `status` calls the bundle. By default, its folder's name.")
]
SigningKey = Annotated[Path | None, Option(metavar="FILE", help="Sign the bundle with this Ed25519 private key.")]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]


def open_state(path: Path | None) -> "state.State":
    from ..runtime import state

    return state.State.existing(path)


def commands_on(path: Path | None) -> "Commands":
    from ..runtime.control.commands import Commands

    return Commands(open_state(path))
