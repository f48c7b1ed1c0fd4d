"""What an update comes to."""

from typing import Literal

import msgspec

from ...data.trials import Trial


class Verdict(msgspec.Struct):
    """A promoted tip is on disk, and waits for the ledger."""

    outcome: Literal["promoted", "rejected", "skipped"]
    reason: str
    strength: float | None = None
    trials: list[Trial] = []
    aligned: list[str] = []  # cameras
    teacher_labels: int = 0
    newest_label: int | None = None  # that it could learn from, the teacher's included
    set_aside: list[tuple[int, str, str]] = []  # each batch, with its source and the reason
    at_fault: list[int] = []  # batches
