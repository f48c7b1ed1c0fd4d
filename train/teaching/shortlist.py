"""Which images a person should check, so that a few labels can set the teacher's thresholds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from .heads import Head

NEAR_COPY = 0.97  # cosine, above which a second picture would teach nothing new
_MOST_CLUSTERED = 5000


def shortlist(pool: np.ndarray, groups: Sequence[str], heads: Iterable[Head], per_class: int) -> list[int]:
    """Rows of the pool. First each class's likeliest, which is where a rare one is found if it is there at all.

    Then less and less likely ones, among which its threshold lies, and last some of each ordinary kind of picture.
    """
    rankings = [ranking for head in heads for ranking in _rankings(pool, head)]
    chosen: dict[int, None] = {}

    def take(candidates: Iterable[int], count: int) -> None:
        own_groups = set()

        def is_new(row: int) -> bool:
            is_copy = bool(chosen) and (pool[list(chosen)] @ pool[row]).max() > NEAR_COPY
            return not is_copy and groups[row] not in own_groups

        rows = [int(row) for row in islice(candidates, 4 * count)]
        wanted = len(chosen) + count
        for is_wanted in (is_new, lambda row: row not in chosen):  # one short clip has nothing but near copies
            for row in rows:
                if len(chosen) < wanted and is_wanted(row):
                    chosen[row] = None
                    own_groups.add(groups[row])

    for ranking in rankings:
        take(ranking, per_class)
    for ranking in rankings:
        places = np.geomspace(min(2 * per_class, len(pool)), max(len(pool) / 3, 1), per_class).astype(int)
        for place in places:
            take(ranking[place - 1 :], 1)
    for members in _kinds_of_picture(pool, 2 * per_class):
        take(members, 1)
    return list(chosen)


def _rankings(pool: np.ndarray, head: Head) -> Iterator[np.ndarray]:
    """For each class, the rows by its lead over the best other class."""
    logits = pool @ head.weight + head.bias
    for index in range(logits.shape[1]):
        yield np.argsort(np.delete(logits, index, 1).max(1) - logits[:, index], kind="stable")


def _kinds_of_picture(pool: np.ndarray, count: int) -> np.ndarray:
    """For each cluster, such as night streets, the rows by their distance from its centre."""
    from sklearn.cluster import KMeans

    sample = np.unique(pool[:: len(pool) // _MOST_CLUSTERED + 1], axis=0)
    return KMeans(min(count, len(sample)), random_state=0).fit(sample).transform(pool).argsort(0).T
