"""The error for anything that a user can mend."""

from collections.abc import Sequence

_PROBLEMS_SHOWN = 10


class RoadsceneError(Exception):
    """Its message names the cause and the mend. Commands print it without a traceback."""


def refuse_if_any(problems: Sequence[str]) -> None:
    """Report many faults at once, so that mending a table takes one pass."""
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        raise RoadsceneError("\n".join(problems[:_PROBLEMS_SHOWN]) + (f"\n... and {more} more" if more > 0 else ""))
