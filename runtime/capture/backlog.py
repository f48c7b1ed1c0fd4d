"""How long a frame waited in a queue before it was decoded."""

CLOCK_DRIFT = 0.001  # how much slower than ours a camera's clock may run
CLOCK_RESTART_NS = 10**9  # a step back in the timestamps that is no mere reordering
WAITS_THAT_SHOW_NO_QUEUE = 3  # one is not enough: after a gap in the network, the frames that come are old


class Backlog:
    """The frame that came soonest after its own timestamp had no wait. Any other's is measured against that one."""

    def __init__(self) -> None:
        self._quickest_ns: float | None = None  # our clock less the camera's, for that frame
        self._stamp_ns = self._now_ns = 0
        self._waits = self._unforgiven_ns = 0  # of the waits in a row up to now

    def age_ns(self, now_ns: int, stamp_ns: int, waited_ns: int) -> int:
        """`stamp_ns` is the frame's own time, and 0 where the stream has none.

        `waited_ns` is how long the reader slept for it. A reader that keeps waiting is forgiven that time, since the
        camera's timestamps may run slow. It is forgiven no more, since a reader with a queue can sleep briefly too.
        """
        forgiven_ns = CLOCK_DRIFT * (now_ns - self._now_ns) + self._forgiven_ns(waited_ns)
        clock_restarted = stamp_ns < self._stamp_ns - CLOCK_RESTART_NS
        delay_ns = now_ns - stamp_ns
        if self._quickest_ns is None or clock_restarted or (waited_ns and not stamp_ns):
            self._quickest_ns = delay_ns
        else:
            self._quickest_ns = min(self._quickest_ns + forgiven_ns, delay_ns)
        self._stamp_ns, self._now_ns = stamp_ns, now_ns
        return round(delay_ns - self._quickest_ns)

    def _forgiven_ns(self, waited_ns: int) -> int:
        self._waits, self._unforgiven_ns = (self._waits + 1, self._unforgiven_ns + waited_ns) if waited_ns else (0, 0)
        if self._waits < WAITS_THAT_SHOW_NO_QUEUE:
            return 0
        forgiven_ns, self._unforgiven_ns = self._unforgiven_ns, 0
        return forgiven_ns
