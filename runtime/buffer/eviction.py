"""Which labelled frames leave a full buffer first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping


def commonest_first(labelled: Mapping[int, Mapping[str, str]]) -> Iterator[int]:
    """Labelled frames in the order that they should go: the oldest of those whose rarest class is commonest."""
    counts: Counter[tuple[str, str]] = Counter()
    alike: dict[frozenset[tuple[str, str]], list[int]] = defaultdict(list)
    for frame in sorted(labelled, reverse=True):
        counts.update(labelled[frame].items())
        alike[frozenset(labelled[frame].items())].append(frame)

    def rank(classes: frozenset[tuple[str, str]]) -> tuple[int, int]:
        return -min(counts[key] for key in classes), alike[classes][-1]

    queue = [(rank(classes), classes) for classes in alike]
    heapq.heapify(queue)
    while queue:
        ranked, classes = heapq.heappop(queue)
        if ranked == rank(classes):  # counts only fall, so an entry that has not moved is the true first
            counts.subtract(classes)
            yield alike[classes].pop()
        if alike[classes]:
            heapq.heappush(queue, (rank(classes), classes))
