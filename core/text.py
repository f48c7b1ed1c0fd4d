"""Text that comes from users."""

from pathlib import Path

from .errors import RoadsceneError

MAX_NAME_LENGTH = 100


def refuse_bad_name(option: str, name: str | None) -> None:
    """A name for people to read, such as a release's or a vehicle's."""
    if name is not None and not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise RoadsceneError(f"{option} takes 1 to {MAX_NAME_LENGTH} printable characters")


def shown(file: Path) -> str:
    """A name that is not UTF-8 can still be printed."""
    return str(file).encode(errors="replace").decode()
