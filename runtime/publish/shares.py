"""What a camera has lately shown, as shares of the time."""

from collections import Counter, deque

from ..messages import Frame, Shares

WINDOW_S = 600
SAMPLE_EVERY_S = 0.5

_Mark = tuple[str, str | None]  # an attribute and its label, or one of these two
_UNFAMILIAR: _Mark = ("", "unfamiliar")
_NO_ROAD: _Mark = ("", "unrecognised")


class RecentShares:
    """Of the frames that the model has judged. Any thread may read it."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, list[_Mark]]] = deque()
        self._counts: Counter[_Mark] = Counter()
        self._knows_familiarity = False

    def add(self, frame: Frame) -> None:
        now_ns = frame.captured_ns
        if self._samples and now_ns - self._samples[-1][0] < SAMPLE_EVERY_S * 1e9:
            return
        marks: list[_Mark] = [(name, reading.label) for name, reading in frame.attributes.items() if frame.valid]
        marks += [_UNFAMILIAR] * (frame.familiar is False) + [_NO_ROAD] * (not frame.valid)
        self._knows_familiarity = frame.familiar is not None
        self._samples.append((now_ns, marks))
        self._counts.update(marks)
        while now_ns - self._samples[0][0] > WINDOW_S * 1e9:
            self._counts.subtract(self._samples.popleft()[1])

    def of(self, attributes: dict[str, list[str]]) -> Shares:
        counts, total = Counter(dict(self._counts)), max(len(self._samples), 1)

        def share(mark: _Mark) -> float:
            return round(min(counts[mark] / total, 1.0), 3)

        return Shares(
            classes={name: {label: share((name, label)) for label in labels} for name, labels in attributes.items()},
            unsure={name: share((name, None)) for name in attributes},
            unfamiliar=share(_UNFAMILIAR) if self._knows_familiarity else None,
            unrecognised=share(_NO_ROAD) if self._knows_familiarity else None,
        )
