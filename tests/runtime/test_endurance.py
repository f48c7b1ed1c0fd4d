"""The fault campaign's long runs: many frames, and a large buffer."""

import random
import statistics
import time

import numpy as np
import psutil
from support import ROOT, import_table, make_table, record, until

from roadscene.data.images import to_png
from roadscene.runtime.buffer.buffer import Buffer
from roadscene.runtime.buffer.frames import NewFrame
from roadscene.runtime.buffer.labels import Batch
from roadscene.runtime.settings import BufferSettings
from roadscene.runtime.state import State

CAMERAS, SUBSCRIBERS, QUOTA_MB, PHASES = 4, 50, 12, 10

# Cameras that film as fast as the model labels, with a picture that keeps changing.
FAST_CAMERAS = """
import itertools, sys, time
sys.path.insert(0, {tests!r})
from support import import_table, drive
from roadscene.runtime.capture import sources
pictures = drive("red", 997)
sources.frames = lambda *_: (sources.TimedFrame(lambda p=p: p, 0.006) for p in itertools.cycle(pictures))
"""


def test_nothing_grows_over_many_frames(start, lesson, tmp_path, campaign):
    frames = 1_000_000 if campaign else 6000
    config = f"buffer = {{ quota_mb = {QUOTA_MB}, spacing_s = 0.1 }}\nupdate.every = '{60 if campaign else 1}s'"
    prelude = FAST_CAMERAS.format(tests=str(ROOT / "tests"))
    daemon = start(*["rendered:"] * CAMERAS, prelude=prelude, config=config).ready()
    daemon.frames.socket.close()
    process, chance, phases = psutil.Process(daemon.process.pid), random.Random(0), []
    # A stalled subscriber's queue is full in the first phase, so all that it can hold counts from the start.
    subscribers = [daemon.listen("frame/front ", rcvhwm=10) for _ in range(SUBSCRIBERS)]
    import_table(daemon.state, lesson)
    labelled, samples = 0, []
    while len(phases) < PHASES:
        time.sleep(0.25)
        subscribers.pop(chance.randrange(SUBSCRIBERS)).socket.close()
        subscribers.append(daemon.listen("frame/front ", rcvhwm=10))
        for subscriber in subscribers[-3:]:
            while subscriber.socket.poll(0):
                subscriber.socket.recv()
        status = daemon.control.status()
        if chance.random() < 0.1:
            daemon.control.label({"road_type": "none"}, origin="map", last_s=1)
        disk = sum(file.stat().st_size for file in daemon.state.glob("buffer.sqlite*"))
        assert disk <= QUOTA_MB * 1e6 and not status.troubles
        latency = status.cameras["front"].latency_ms.get("p50", 0)
        samples.append((process.memory_info().rss / 1e6, process.num_fds(), process.num_threads(), latency, disk / 1e6))
        labelled = sum(camera.frames - camera.drops for camera in status.cameras.values())
        if labelled >= frames * (len(phases) + 1) / PHASES:
            medians = (round(statistics.median(column), 2) for column in zip(*samples))
            phases.append(dict(zip(("rss_mb", "files", "threads", "latency_ms", "disk_mb"), medians)))
            samples = []
    updates = until(lambda: State(daemon.state).line().ledger().history)
    record(campaign, "endurance", {"frames": labelled, "updates": [u.outcome for u in updates], "phases": phases})
    assert len(updates) >= (10 if campaign else 1)
    early, late = phases[2], phases[-1]
    assert late["rss_mb"] < early["rss_mb"] + (15 if campaign else 60)
    assert late["files"] <= early["files"] + 12 and late["threads"] <= early["threads"] + 2


def test_a_buffer_of_ten_times_the_frames(start, clip, tmp_path, campaign):
    """The default quota holds about 12,000 frames of Swin-B. These are as many rows, with small pictures."""
    count = 120_000 if campaign else 3000
    (first := start(clip)).to_the_end()
    buffer, noise = Buffer(State(first.state).buffer_file, BufferSettings(free_floor_mb=0)), np.random.default_rng(0)

    def fill():
        batch = Batch("map")
        for number in range(count):
            png = to_png(noise.integers(0, 256, (26, 26, 3), np.uint8))
            frame = buffer.frames.add(NewFrame(f"g{number // 20}", png, 160_000, noise.random()))
            buffer.frames.add_sighting(frame, "front", number)
            if number % 2:
                buffer.labels.add([frame], {"road": ("red", "green", "blue")[number % 3]}, "map", batch)

    buffer.db.write(fill)
    seconds = {}

    def timed(name, action):
        started = time.perf_counter()
        result = action()
        seconds[name] = round(time.perf_counter() - started, 3)
        return result

    quota_mb = buffer.status().bytes // 10**6 + 5
    buffer.quota.capacity = lambda: quota_mb * 10**6 * 99 // 100
    config = f"buffer.quota_mb = {quota_mb}\nupdate.every = 'never'"
    timed("eviction", lambda: buffer.db.write(lambda: buffer.quota.make_room(time.monotonic_ns())))
    assert 0.98 * count < buffer.status().frames < count and buffer.status().labelled == count // 2
    daemon = timed("start", lambda: start(clip, options=["--loop"], config=config).ready())
    assert timed("status", daemon.control.status).buffer.labelled == count // 2
    assert timed("label", lambda: daemon.control.label({"road": "red"}, origin="map", last_s=5)).frames
    timed("import of 20", lambda: import_table(daemon.state, make_table(tmp_path, 20, splits=["train"])))
    record(campaign, "large buffer", {"frames": count, "seconds": seconds})
