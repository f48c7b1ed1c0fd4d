"""Labels by batch, origin and class, and changes to all that were found."""

from collections import Counter
from typing import Annotated

import msgspec

from ...core.errors import RoadsceneError
from ...core.storage import fingerprint
from .store import Answer, AnsweredPicture, Instant, Label, Picture, Store, holding

PAGE = 48


class Search(msgspec.Struct, forbid_unknown_fields=True):
    """With an attribute, only a label that holds for it counts."""

    batch: int | None = None
    origin: str | None = None
    attribute: str | None = None
    name: str | None = None  # of the class
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0

    def labels_of(self, picture: Picture) -> list[Label]:
        labels = picture.labels
        if self.attribute:
            label = holding(labels).get(self.attribute)
            labels = [label] if label and label.classes[self.attribute] == self.name else []
        return [label for label in labels if self.batch in (None, label.batch) and self.origin in (None, label.origin)]


class BatchCount(msgspec.Struct):
    id: int
    source: str | None
    pictures: int


class Found(msgspec.Struct):
    pictures: list[Picture]  # one page, the latest labelled first
    total: int
    digest: str  # of all that were found
    batches: list[BatchCount]  # these three count the whole store
    origins: dict[str, int]
    classes: dict[str, dict[str, int]]


class Sweep(msgspec.Struct, forbid_unknown_fields=True):
    """A change to all that a search found. It is refused if the search no longer finds just those."""

    search: Search
    digest: str
    given_at: Instant
    to: str | None = None  # the new class; None is "cannot tell"


def browse(store: Store, search: Search) -> Found:
    everything = store.labelled()
    batches, origins, classes = Counter(), Counter(), {}
    for picture in everything:
        batches.update({(label.batch, label.source) for label in picture.labels if label.batch})
        origins.update({label.origin for label in picture.labels})
        for attribute, label in holding(picture.labels).items():
            if name := label.classes[attribute]:
                classes.setdefault(attribute, Counter())[name] += 1
    found = _found(everything, search)
    by_batch = [BatchCount(batch, source, count) for (batch, source), count in sorted(batches.items(), reverse=True)]
    return Found(
        found[search.offset :][:PAGE],
        len(found),
        _digest(found, search),
        by_batch,
        dict(origins),
        {name: dict(counts) for name, counts in classes.items()},
    )


def correct_all(store: Store, sweep: Sweep) -> None:
    attribute = sweep.search.attribute
    if attribute is None:
        raise RoadsceneError("Choose the class to correct first.")
    seen = {attribute: sweep.search.name}
    pictures = [AnsweredPicture(one.key, {attribute: sweep.to}, seen) for one in _still_found(store, sweep)]
    store.answer(Answer(sweep.given_at, pictures))


def withdraw_all(store: Store, sweep: Sweep) -> None:
    """Not by class, since a label can hold other attributes too."""
    search = sweep.search
    if search.attribute or (search.batch is None and search.origin is None):
        raise RoadsceneError("Choose a batch or an origin to withdraw, and no class.")
    store.withdraw([(one.key, label.id) for one in _still_found(store, sweep) for label in search.labels_of(one)])


def _found(pictures: list[Picture], search: Search) -> list[Picture]:
    found = [picture for picture in pictures if search.labels_of(picture)]
    return sorted(
        found, key=lambda one: max((label.id, label.time or 0) for label in search.labels_of(one)), reverse=True
    )


def _still_found(store: Store, sweep: Sweep) -> list[Picture]:
    found = _found(store.labelled(), sweep.search)
    if _digest(found, sweep.search) != sweep.digest:
        raise RoadsceneError("Nothing was changed: these labels are no longer the ones that were shown. Look again.")
    return found


def _digest(found: list[Picture], search: Search) -> str:
    return fingerprint([(picture.key, search.labels_of(picture)) for picture in found])
