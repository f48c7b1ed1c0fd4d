"""The parts of reading a camera that need no camera."""

import subprocess
import sys
import time

import cv2
import msgspec
import numpy as np
import pytest
from footage import write_video
from hypothesis import given
from hypothesis import strategies as st
from support import PATIENCE_S, drive, picture, roadscene, until

from roadscene.core.errors import RoadsceneError
from roadscene.data.images import from_png
from roadscene.models.prepare import prepare
from roadscene.runtime.capture.backlog import Backlog
from roadscene.runtime.capture.mount import Mount
from roadscene.runtime.capture.pace import Pace
from roadscene.runtime.capture.sources import Source, parse_sources
from roadscene.runtime.capture.stored import stored_cameras, stored_frames
from roadscene.runtime.capture.stream import Stream
from roadscene.runtime.client import Subscriber
from roadscene.runtime.settings import MountSettings
from roadscene.runtime.state import State

MS = 10**6


@given(st.integers(0, 3), st.sampled_from([None, "horizontal", "vertical"]), st.integers(0, 3), st.integers(5, 8))
def test_quarter_turns_flips_and_crops_are_numpys(turns, flip, first, last):
    image = picture(shape=(72, 96))
    expected = np.rot90(image, -turns)
    if flip:
        expected = expected[:, ::-1] if flip == "horizontal" else expected[::-1]
    height, width = expected.shape[:2]
    expected = expected[: height * last // 8, width * first // 8 :]
    mount = Mount(MountSettings(rotate=90 * turns, flip=flip, crop=(first / 8, 0, 1, last / 8)))
    assert np.array_equal(mount.prepare(image, 64), prepare(np.ascontiguousarray(expected), 64))


@given(st.floats(-40, 40))
def test_a_tilted_horizon_becomes_level_and_no_corner_is_made_up(tilt):
    rows, columns = np.indices((720, 1280))
    angle = np.radians(tilt)
    below_horizon = (rows - 359.5) * np.cos(angle) + (columns - 639.5) * np.sin(angle) > 0
    image = np.repeat(np.where(below_horizon, 200, 100).astype(np.uint8)[..., None], 3, 2)
    image[[0, -1]] = image[:, [0, -1]] = 0  # whatever lay outside the picture would repeat this edge
    frame = Mount(MountSettings(rotate=tilt)).prepare(image, 64)[..., 0]
    assert (frame[1:30, 1:-1] == 100).all() and (frame[34:-1, 1:-1] == 200).all() and frame.min() > 40


def test_each_camera_has_its_own_mount(start, tmp_path):
    image = picture("red", "none")
    image[36:] = picture("blue", "none")[36:]
    cv2.imwrite(str(path := tmp_path / "a.png"), image)
    config = "[cameras.front]\ncrop = [0, 0, 1, 0.5]\n[cameras.'Rear Left']\nrotate = 180\ncrop = [0, 0, 1, 0.5]"
    daemon = start(path, f"rear-left={path}", options=["--loop"], config=config).ready()
    for camera, road in (("front", "red"), ("rear_left", "blue")):
        assert daemon.frames.first(lambda m, c=camera: m["camera"] == c)["attributes"]["road"]["label"] == road
    until(lambda: daemon.control.status().buffer.frames == 2)
    kept = [from_png(State(daemon.state).buffer().frames.picture(frame)) for frame in (1, 2)]
    assert any(np.array_equal(frame, prepare(image[:36], 64)) for frame in kept)


def test_a_mount_that_cannot_be_meant_is_refused(tmp_path):
    with pytest.raises(msgspec.ValidationError, match="left, top, right, bottom"):
        msgspec.convert({"crop": [0.5, 0, 0.5, 1]}, MountSettings)
    (config := tmp_path / "c.toml").write_text("cameras.rear.rotate = 90")
    assert "the cameras are: front" in roadscene("run", "--source", "0", "--config", config, ok=False).stderr


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=50), st.integers(1, 10**15))
def test_a_frames_age_is_how_long_it_queued_whatever_the_cameras_clock_reads(waits_ms, first_stamp_ns):
    backlog, now_ns = Backlog(), 0
    assert backlog.age_ns(now_ns, first_stamp_ns, waited_ns=MS) == 0
    for number, wait_ms in enumerate(waits_ms, 1):
        arrived_ns = number * 40 * MS
        now_ns = max(now_ns, arrived_ns + wait_ms * MS)
        age_ns = backlog.age_ns(now_ns, first_stamp_ns + arrived_ns, waited_ns=0)
        assert age_ns == pytest.approx(now_ns - arrived_ns, abs=6 * MS)


def test_a_camera_whose_timestamps_run_slow_or_start_again_is_not_late():
    backlog = Backlog()
    ages = [backlog.age_ns(n * 100 * MS, n * 40 * MS, waited_ns=90 * MS) for n in range(1, 100)]
    assert max(ages) < 100 * MS and backlog.age_ns(100 * 100 * MS, 1, waited_ns=0) == 0


def test_a_camera_whose_timestamps_paused_is_soon_in_time_again():
    backlog = Backlog()
    backlog.age_ns(0, 40 * MS, waited_ns=0)
    ages = [backlog.age_ns((5000 + n * 40) * MS, (80 + n * 40) * MS, (30 if n else 4990) * MS) for n in range(3)]
    assert ages[0] > 4900 * MS and ages[2] == 0


def test_a_few_brief_sleeps_do_not_make_a_long_queue_look_fresh():
    """A frame comes every millisecond, and takes six to decode."""
    backlog = Backlog()
    ages = [backlog.age_ns(n * 6 * MS, n * MS, waited_ns=MS * (n > 95)) for n in range(1, 102)]
    assert ages[-1] == pytest.approx(500 * MS, abs=10 * MS)


def test_without_timestamps_a_frame_is_as_old_as_the_readers_last_wait():
    backlog = Backlog()
    ages = [backlog.age_ns(n * 100 * MS, 0, waited_ns=MS * (n in (0, 3))) for n in range(5)]
    assert ages == pytest.approx([0, 100 * MS, 200 * MS, 0, 100 * MS], abs=MS)


@pytest.mark.parametrize(
    "text",
    [
        "front = rtsp//admin:hunter2@10.0.0.5/live",
        "my camera=rtsp://admin:hunter2@10.0.0.5/live",
        "'rtsp://admin:hu@n/ter2 hunter2@10.0.0.5/live'",
        "rtsp:/admin:hunter2@10.0.0.5/live",
        "admin:hunter2@10.0.0.5/live",
        "10.0.0.5/live?user=admin&password=hunter2",
        "rtspsrc location=rtsp://10.0.0.5 user-pw=hunter2",
    ],
)
def test_a_mistyped_address_is_refused_without_its_password(text):
    with pytest.raises(RoadsceneError, match=r"no source.*10\.0\.0\.5") as refusal:
        parse_sources([text])
    assert "hunter2" not in str(refusal.value) and "ter2" not in str(refusal.value)


@pytest.mark.parametrize("source", [Source("front", "index", "3"), Source("front", "device", "/dev/video3")])
def test_a_usb_camera_is_asked_for_mjpg(source, monkeypatch):
    """With a stand-in for OpenCV's capture, since there is no camera to ask."""
    calls = []

    class Capture:
        def __init__(self, _, api):
            calls.append(api)

        def set(self, *setting):
            calls.append(setting)

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    Stream(source, one_thread=True)
    assert calls == [cv2.CAP_V4L2, (cv2.CAP_PROP_FOURCC, int.from_bytes(b"MJPG", "little"))]


@given(st.floats(0.1, 40), st.floats(5, 60), st.integers(0, 2**32))
def test_a_rate_is_never_exceeded_and_is_reached_where_the_camera_allows(rate, fps, seed):
    pace, jitter, taken = Pace(rate), np.random.default_rng(seed), 0
    for now_s in np.sort((np.arange(int(60 * fps)) + jitter.uniform(0, 0.2, int(60 * fps))) / fps):
        if pace.is_due(now_s):
            pace.taken(now_s)
            taken += 1
    assert taken <= 60 * rate + 1
    assert taken >= 60 * rate - 1 or rate > fps / 3


def test_a_frame_that_the_rate_leaves_out_is_neither_converted_nor_a_drop(start, clip):
    prelude = f"""
from roadscene.data import videos
convert = videos._upright_bgr
videos._upright_bgr = lambda frame: (print("converted", file=open("{start.folder}/calls", "a")), convert(frame))[1]
"""
    config = "cameras.rear.rate = 10"
    messages = start(clip, f"rear={clip}", options=["--rate", "2"], config=config, prelude=prelude).to_the_end()
    front, rear = ([m for m in messages if m["camera"] == camera and m["valid"]] for camera in ("front", "rear"))
    assert [m["seq"] for m in front] == [1, 2, 3] and 12 <= rear[-1]["seq"] <= 16
    assert (front[0]["interval_ms"], rear[0]["interval_ms"]) == (500, 100)
    assert (start.folder / "calls").read_text().count("converted") == 3 + rear[-1]["seq"]


@pytest.mark.parametrize("key_frame_every", ["25", "250"])
def test_at_a_low_rate_a_video_decodes_fewer_frames_and_keeps_its_time(tmp_path, key_frame_every):
    options = {"bf": "3", "b_strategy": "0", "sc_threshold": "0", "g": key_frame_every}
    video = write_video(tmp_path / "b-frames.mp4", drive("red", 100), **options)
    (stored,) = stored_cameras(video, ())
    every, fewer = (list(stored_frames(stored, 1, every_s)) for every_s in (0, 0.125))
    assert len(every) == 100 and len(fewer) < 75 and max(frame.interval_s for frame in fewer) < 0.125
    assert sum(frame.interval_s for frame in fewer) == pytest.approx(4)


def test_leaving_a_video_half_read_does_not_hang_when_pyav_logs(tmp_path):
    """An older torchvision switches that log on as it is imported."""
    script = """
import pathlib, sys, av
from roadscene.data.videos import video_frames
av.logging.set_level(av.logging.DEBUG)
for _ in range(100):
    next(video_frames(pathlib.Path(sys.argv[1]), print))
"""
    noise = np.random.default_rng(0).integers(0, 256, (20, 240, 320, 3), np.uint8)
    command = [sys.executable, "-c", script, write_video(tmp_path / "noise.mp4", noise)]
    assert subprocess.run(command, timeout=PATIENCE_S, check=False).returncode == 0


def test_at_a_low_rate_a_live_camera_stays_valid_and_fresh_and_its_faults_still_show(start, camera):
    daemon = start(camera.url, options=["--rate", "0.5"]).ready()
    with Subscriber(daemon.endpoint) as subscriber:
        daemon.frames.first(lambda m: m["valid"])
        assert all(daemon.frames.receive()["valid"] for _ in range(2))
        time.sleep(1)
        assert subscriber.latest("road", wait_s=0).label == "red"
        assert subscriber.latest("road", max_age_s=0.5, wait_s=0) is None
    for mode, reason in (("frozen", "frozen"), ("silent", "no_signal")):
        camera.mode = mode
        daemon.frames.first(lambda m, reason=reason: m["reason"] == reason)
    assert daemon.control.status().cameras["front"].drops == 0
