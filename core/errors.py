"""The error for anything that a user can mend."""

from collections.abc import Sequence

_PROBLEMS_SHOWN = 10


class RoadsceneError(Exception):
    """Its message names the cause and the mend. Commands print it without a traceback."""


class NewProcessNeededError(RoadsceneError):
    """A fault that lasts as long as this process. The daemon exits, so that its service manager starts another."""


def refuse_if_any(problems: Sequence[str]) -> None:
    """Report many faults at once, so that mending a table takes one pass."""
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        raise RoadsceneError("\n".join(problems[:_PROBLEMS_SHOWN]) + (f"\n... and {more} more" if more > 0 else ""))


def how_to_install(module: str | None) -> str:
    if module in ("transformers", "sentencepiece"):
        return "install roadscene with its `teacher` extra"
    if module == "ray":
        return "install roadscene with its `ray` extra"
    on_jetson = "run scripts/install_jetson.py"
    if module in ("torch", "torchvision"):
        on_jetson = "install NVIDIA's builds of torch and torchvision"
    return f"install roadscene with its `cpu` or `gpu` extra, or on a Jetson, {on_jetson}"
