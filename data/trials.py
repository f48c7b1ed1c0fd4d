"""The scores by which an update's candidates are judged. They are part of its outcome."""

from msgspec import Struct


class Change(Struct):
    """A score before and after an update, as fractions."""

    before: float
    after: float
    count: int


class Trial(Struct):
    """One candidate of an update, as the gate saw it."""

    strength: float
    new: dict[str, Change]  # accuracy on held-out new frames, against the version in use
    earlier: dict[str, Change]  # accuracy on the held-out frames of earlier updates, against the factory model
    retention: dict[str, Change]  # accuracy on the retention set, against the factory model
    probe_shift: dict[str, float]  # for the attributes that the retention set cannot judge
    objections: list[str]  # none means that it passed
    retention_f1: dict[str, Change] = {}  # macro F1 on the retention set, over the classes that it can judge
    harmed: list[str] = []  # the attributes that it was objected to for on old data
    frames: int = 0  # held-out new frames
    groups: int = 0  # that those lie in
    chance: float | None = None  # that its gain on them is luck
    refuted: list[int] = []  # suspect batches that it could not learn, or not without harm
    crossed_groups: int = 0  # that it trained on, and that a cross-check counted in `chance` too
