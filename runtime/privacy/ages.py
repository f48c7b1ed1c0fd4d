"""How long each frame has been in the buffer. Pure rules, which take the time as an argument.

The buffer has a clock of its own, since the vehicle's may start in 1970 or leap by decades.
"""

from collections.abc import Iterable

import msgspec

from ...data.timed_frame import EARLIEST_DATE_S

FORMAT = 1
LONGEST_LEAP_S = 366 * 86400  # a wall clock that moves further at once is taken to be wrong
STEPS = 100  # of the age limit; the frames of one step count as old as its first


class Arrivals(msgspec.Struct, array_like=True):
    """A run of frames, which begins after the one before."""

    through_frame: int
    clock_s: float


class Ages(msgspec.Struct):
    format: int = FORMAT
    clock_s: float = 0.0
    wall_s: float | None = None  # the date at `clock_s`, as far as that is known
    arrivals: list[Arrivals] = []

    @classmethod
    def by_capture(cls, frames: Iterable[tuple[int, float | None]], wall_s: float, limit_s: float) -> "Ages":
        """For frames that were there before the limit: each one's number and date, in order. No date is now."""
        ages = cls(wall_s=wall_s if wall_s > EARLIEST_DATE_S else None)
        for frame, captured_s in frames:
            is_dated = captured_s is not None and EARLIEST_DATE_S < captured_s < wall_s
            ages.note(frame, captured_s - wall_s if captured_s and is_dated else 0.0, limit_s)
        return ages

    def advance(self, running_s: float, wall_s: float) -> None:
        """The time that the daemon has run always counts. The wall clock adds the time that it was switched off."""
        self.clock_s += running_s
        self.wall_s = self.wall_s and self.wall_s + running_s
        if wall_s > EARLIEST_DATE_S:
            if self.wall_s and 0 < wall_s - self.wall_s <= LONGEST_LEAP_S:
                self.clock_s += wall_s - self.wall_s
            # A clock that has fallen behind is not followed, or its return would count as time that had passed.
            is_behind = self.wall_s is not None and 0 < self.wall_s - wall_s <= LONGEST_LEAP_S
            self.wall_s = self.wall_s if is_behind else wall_s

    def note(self, newest_frame: int, clock_s: float, limit_s: float) -> None:
        """The frames that are new since the last call came at this time."""
        last = self.arrivals[-1] if self.arrivals else None
        if last and newest_frame <= last.through_frame:
            return
        if last and 0 <= clock_s - last.clock_s < limit_s / STEPS:
            last.through_frame = newest_frame
        else:
            self.arrivals.append(Arrivals(newest_frame, clock_s))

    def expired(self, limit_s: float) -> list[range]:
        """Frame numbers."""
        after = [0, *(run.through_frame for run in self.arrivals)]
        runs = zip(after, self.arrivals)
        return [range(first + 1, run.through_frame + 1) for first, run in runs if self.clock_s - run.clock_s >= limit_s]

    def forget_before(self, oldest_frame: int) -> None:
        self.arrivals = [run for run in self.arrivals if run.through_frame >= oldest_frame]
