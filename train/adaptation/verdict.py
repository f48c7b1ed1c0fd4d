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
