"""When an update is due."""

from datetime import datetime

from cronsim import CronSim, CronSimError

from ...core.errors import RoadsceneError
from ..settings import UpdateSettings, seconds_in


class Schedule:
    def __init__(self, settings: UpdateSettings) -> None:
        self.settings = settings
        self._interval_s = float("inf") if settings.every == "never" else seconds_in(settings.every)
        try:
            self._next_after(1e9)
        except (CronSimError, StopIteration) as error:
            raise RoadsceneError(f"update.cron {settings.cron!r}: {error}; write it like '0 3 * * *'") from error

    def is_due(
        self,
        attempt_time: float,
        now: float,
        running_s: float,
        new_labels: int,
        parked: bool,
        has_other_work: bool = False,
    ) -> bool:
        """`running_s` is how long the daemon has run since the last attempt, and the times are the wall clock's.

        The wall clock counts the time spent switched off. If it has gone back, running time brings the update
        all the same. If it has leapt ahead, one update comes early. `has_other_work` is for what needs no labels.
        """
        has_work = has_other_work or new_labels >= self.settings.min_new_labels
        if not has_work or (self.settings.only_parked and not parked):
            return False
        return max(now, attempt_time + running_s) >= self._next_after(attempt_time)

    def _next_after(self, time: float) -> float:
        if self.settings.cron is None:
            return time + self._interval_s
        return next(CronSim(self.settings.cron, datetime.fromtimestamp(time))).timestamp()
