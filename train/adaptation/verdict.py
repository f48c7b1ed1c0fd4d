"""What an update comes to."""

import msgspec

from ...data.trials import Trial


class Verdict(msgspec.Struct):
    """A promoted tip is on disk, and waits for the ledger."""

    outcome: str
    reason: str
    strength: float | None = None
    trials: list[Trial] = []
