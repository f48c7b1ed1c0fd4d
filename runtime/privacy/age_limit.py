"""The daemon's loop that deletes frames at `buffer.max_age`."""

import threading
import time

from ...core.storage import DamagedError, read_mirrored, remove, write_mirrored
from ..buffer.buffer import Buffer
from ..settings import seconds_in
from ..state import State
from ..troubles import Troubles
from .ages import FORMAT, STEPS, Ages
from .erasing import erase

SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.2, 60.0


class AgeLimit:
    def __init__(self, state: State, buffer: Buffer, troubles: Troubles) -> None:
        self.state, self.buffer, self.troubles = state, buffer, troubles
        self.limit = buffer.settings.max_age
        self._file = state.path / "ages.json"
        self._ages: Ages | None = None
        self._checked_at = time.monotonic()
        self._may_have_traces = True  # of a deletion that a power cut or a failure left unfinished

    def run(self, stop: threading.Event) -> None:
        if self.limit is None:
            if self._file.exists():  # a limit that is set later must not go by it
                remove(self._file)
                remove(self._file.with_suffix(".copy.json"))
            return
        limit_s, is_last = seconds_in(self.limit), False
        while True:
            with self.troubles.watching("age limit"):
                self._enforce(limit_s)
            if is_last:
                return
            is_last = stop.wait(min(max(limit_s / STEPS, SHORTEST_WAIT_S), LONGEST_WAIT_S))

    def _enforce(self, limit_s: float) -> None:
        ages = self._ages = self._ages or self._stored(limit_s)
        frames = self.buffer.frames.numbers()
        if frames:
            ages.forget_before(frames[0])
            ages.note(frames[-1], ages.clock_s, limit_s)  # as early as they can have come
        now = time.monotonic()
        ages.advance(now - self._checked_at, time.time())
        self._checked_at = now

        runs = ages.expired(limit_s)
        if expired := [frame for frame in frames if any(frame in run for run in runs)]:
            self._may_have_traces = True
            deleted = erase(self.state, self.buffer, expired)
            if deleted.labelled or deleted.damaged_copies:
                reason = f"{deleted}, at buffer.max_age ({self.limit})"
                self.troubles.announce("labels_expired", {"frames": deleted.labelled, "reason": reason})
        elif self._may_have_traces:
            self.buffer.db.empty_the_journal()
        self._may_have_traces = False
        self.buffer.db.remove_damaged_copies(older_than_s=limit_s)
        write_mirrored(self._file, ages)

    def _stored(self, limit_s: float) -> Ages:
        try:
            return read_mirrored(self._file, Ages, FORMAT)
        except DamagedError:
            return Ages.by_capture(
                [(frame.id, frame.time) for frame in self.buffer.frames.listed()], time.time(), limit_s
            )
