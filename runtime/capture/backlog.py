"""How long a frame waited in a queue before it was decoded."""

CLOCK_DRIFT = 0.001  # how much slower than ours a camera's clock may run
CLOCK_RESTART_NS = 10**9  # a step back in the timestamps that is no mere reordering
WAITS_THAT_SHOW_NO_QUEUE = 3  # one is not enough: after a gap in the network, the frames that come are old


class Backlog:
    """The frame that came soonest after its own timestamp had no wait. Any other's is measured against that one."""

    def __init__(self) -> None:
        self._quickest_ns: float | None = None  # our clock less the camera's, for that frame
        self._stamp_ns = self._now_ns = 0
        self._waits = 0

    def age_ns(self, now_ns: int, stamp_ns: int, reader_waited: bool) -> int:
        """`stamp_ns` is the frame's own time, and 0 where the stream has none.

        `reader_waited` says that the frame had not yet arrived when it was asked for. A reader that keeps waiting has
        no queue, whatever the timestamps say; that forgives a camera whose timestamps run slow.
        """
        self._waits = self._waits + 1 if reader_waited else 0
        has_no_queue = self._waits >= (WAITS_THAT_SHOW_NO_QUEUE if stamp_ns else 1)
        clock_restarted = stamp_ns < self._stamp_ns - CLOCK_RESTART_NS
        delay_ns = now_ns - stamp_ns
        if self._quickest_ns is None or has_no_queue or clock_restarted:
            self._quickest_ns = delay_ns
        else:
            self._quickest_ns = min(self._quickest_ns + CLOCK_DRIFT * (now_ns - self._now_ns), delay_ns)
        self._stamp_ns, self._now_ns = stamp_ns, now_ns
        return round(delay_ns - self._quickest_ns)
