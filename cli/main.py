"""The `roadscene` command."""

import logging
import os
import signal
import sqlite3
import sys
from typing import Any, NoReturn

import typer

from ..core.errors import RoadsceneError, how_to_install
from . import buffer, drives, exporting, fleet, live, offline, tools, training, vehicle

# Typer's name for a mistake on the command line differs between its versions.
_UsageError: Any = typer.BadParameter.__base__

_TAKE_SEVERAL = ("--images", "--labelled")

app = typer.Typer(help="The scene daemon for vehicles.", add_completion=False, rich_markup_mode=None)
for name, command in {
    "demo": live.demo,
    "run": live.run,
    "watch": live.watch,
    "classify": offline.classify,
    "index": drives.index,
    "find": drives.find,
    "eval": offline.evaluate,
    "export": exporting.export,
    "train": training.train,
    "refine": training.refine,
    "teach": training.teach,
    "label": vehicle.label,
    "update": vehicle.update,
    "status": vehicle.status,
    "history": vehicle.history,
    "rollback": vehicle.rollback,
    "load": vehicle.load,
    "console": tools.console,
    "doctor": tools.doctor,
    "bench": tools.bench,
}.items():
    app.command(name)(command)
app.add_typer(buffer.app, name="buffer")
app.add_typer(fleet.app, name="fleet")


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    if _stderr_is_the_journal():
        logging.root.handlers[0].setFormatter(_JournalFormatter())
    logging.getLogger("roadscene").setLevel(logging.INFO)
    words = _with_repeated_options(sys.argv[1:])
    try:
        status = typer.main.get_command(app).main(words or ["--help"], "roadscene", standalone_mode=False)
    except typer.Abort:
        sys.exit(128 + signal.SIGINT)
    except _UsageError as error:
        _fail(f"{error.format_message()} See --help.", 2)
    except (RoadsceneError, sqlite3.Error) as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {os.strerror(error.errno)}" if error.filename and error.errno else str(error))
    except ModuleNotFoundError as error:
        _fail(f"this command needs {error.name}; {how_to_install(error.name)}")
    sys.exit(status)


def _with_repeated_options(words: list[str]) -> list[str]:
    """`teach WORDS --images a b` means `--images a --images b`, which is the only form that Typer reads."""
    if words[:1] != ["teach"]:
        return words
    repeated, option = [], None
    for before, word in zip(["", *words], words):
        if word.startswith("-"):
            option = word.partition("=")[0] if word.partition("=")[0] in _TAKE_SEVERAL else None
        elif option and before != option and not word.endswith(".toml"):
            repeated.append(option)
        repeated.append(word)
    return repeated


def _fail(message: str, status: int = 1) -> NoReturn:
    logging.error("error: %s", message)
    sys.exit(status)


class _JournalFormatter(logging.Formatter):
    """Each line starts with its syslog priority. The journal adds the time."""

    def format(self, record: logging.LogRecord) -> str:
        priority = 3 if record.levelno >= logging.ERROR else 4 if record.levelno >= logging.WARNING else 6
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def _stderr_is_the_journal() -> bool:
    stream = os.environ.get("JOURNAL_STREAM")
    return bool(stream) and stream == f"{os.fstat(2).st_dev}:{os.fstat(2).st_ino}"
