"""Where the console's pictures and labels live: a vehicle's buffer, or a round's table. It keeps none itself."""

from collections.abc import Iterable
from typing import Annotated, Literal, Protocol

import msgspec

from ...core.errors import RoadsceneError

Classes = dict[str, str | None]  # class by attribute; None is "cannot tell"
Instant = Annotated[float, msgspec.Meta(gt=0, le=1e11)]  # in Unix seconds


class Attribute(msgspec.Struct):
    name: str
    classes: list[str]
    takes_new_classes: bool = False


class Label(msgspec.Struct):
    """What one origin said about one picture."""

    id: int
    classes: Classes
    origin: str
    by: Literal["teacher", "program", "person"]
    batch: int | None = None
    source: str | None = None  # of its batch
    time: float | None = None


class Picture(msgspec.Struct):
    key: str  # names this very picture
    labels: list[Label]  # a later one overrules an earlier
    guess: dict[str, dict[str, float]] = {}  # the model's probabilities


class AnsweredPicture(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    classes: Annotated[Classes, msgspec.Meta(min_length=1)]
    seen: Classes = {}  # the labels by a person that it was shown with


class Answer(msgspec.Struct, forbid_unknown_fields=True):
    """One press of Accept. The instant of that press is its name, so sending it twice changes nothing."""

    given_at: Instant
    pictures: list[AnsweredPicture]


class Store(Protocol):
    """Each change is whole, and on disk when it returns."""

    @property
    def name(self) -> str:
        """It tells this store from any other that the same port has served."""
        ...

    def attributes(self) -> list[Attribute]: ...

    def questions(self) -> list[Picture]:
        """Pictures that lack some label, the most useful first."""
        ...

    def picture(self, key: str) -> Picture: ...

    def labelled(self) -> list[Picture]: ...

    def jpeg(self, key: str, width: int) -> bytes: ...

    def answer(self, answer: Answer) -> None: ...

    def undo(self, given_at: float) -> None:
        """What that answer overruled holds again. If it has yet to arrive, it will be ignored."""
        ...

    def withdraw(self, labels: Iterable[tuple[str, int]]) -> None:
        """Each is a picture's key, and a label on it."""
        ...


def holding(labels: Iterable[Label]) -> dict[str, Label]:
    """By attribute."""
    return {attribute: label for label in labels for attribute in label.classes}


def refuse_if_answered_meanwhile(answered: AnsweredPicture, labels: list[Label]) -> None:
    """Nobody overrules a person's label that they were not shown."""
    for attribute, label in holding(labels).items():
        if attribute in answered.classes and label.by == "person":
            theirs = label.classes[attribute]
            if theirs != answered.classes[attribute] and (attribute, theirs) not in answered.seen.items():
                said = f"{attribute}={theirs or 'cannot tell'}"
                raise RoadsceneError(f"Not saved: a picture has been labelled {said} elsewhere meanwhile. Look again.")
