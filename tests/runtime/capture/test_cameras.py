"""Cameras and files as they really behave, through the real daemon."""

import json
import os
import signal
import struct
from itertools import pairwise

import cv2
import numpy as np
import psutil
import pytest
from support import drive, picture, roadscene, until, write_clip

from roadscene.core.errors import RoadsceneError
from roadscene.data.images import from_png, read_image
from roadscene.data.timed_frame import believable_interval
from roadscene.data.videos import video_frames
from roadscene.runtime.capture.sources import parse_sources
from roadscene.runtime.messages import View, ViewRequest
from roadscene.runtime.state import State
from roadscene.train.inputs import ImageFiles

SLOW_MODEL = """
import time
from roadscene.runtime.versions.live_model import LiveModel
run = LiveModel.__call__
LiveModel.__call__ = lambda *given: (time.sleep(0.2), run(*given))[1]
"""


def label(message, attribute="road"):
    return message["attributes"][attribute]["label"]


def test_a_silent_stream_is_not_valid_within_a_second_and_recovers(start, camera):
    daemon = start(camera.url).ready()
    daemon.frames.first(lambda m: m["valid"])
    camera.mode = "silent"
    lost = daemon.frames.first(lambda m: not m["valid"])
    assert lost["captured_ns"] - camera.sent_ns < 1e9
    assert lost["reason"] == "no_signal"
    assert lost["attributes"]["road"] == dict.fromkeys(["label", "confidence", "probs", "since_ns"])
    later = [daemon.frames.receive() for _ in range(12)]
    assert later[-1]["captured_ns"] - later[0]["captured_ns"] < 11 * 0.5e9
    camera.road, camera.mode = "green", "live"
    daemon.frames.first(lambda m: label(m) == "green")
    daemon.events.first(lambda m: m["kind"] == "camera_lost")
    daemon.events.first(lambda m: m["kind"] == "camera_back")


@pytest.mark.parametrize("fault", ["frozen", "covered"])
def test_a_frozen_or_covered_camera_is_named(start, camera, fault):
    daemon = start(camera.url).ready()
    daemon.frames.first(lambda m: m["valid"])
    camera.mode = fault
    assert daemon.frames.first(lambda m: not m["valid"])["reason"] == fault
    assert daemon.control.status().cameras["front"].state == fault
    camera.road, camera.mode = "blue", "live"
    assert label(daemon.frames.first(lambda m: m["valid"])) == "blue"


def test_a_read_that_blocks_for_ever_holds_up_neither_messages_nor_sigterm(start, clip):
    os.mkfifo(pipe := start.folder / "pipe")
    daemon = start(pipe, f"rear={clip}", options=["--loop"]).ready()
    assert daemon.frames.first(lambda m: m["camera"] == "front")["reason"] == "no_signal"
    assert daemon.frames.first(lambda m: m["camera"] == "rear")["valid"]
    daemon.stop()


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGSEGV])
def test_a_reader_that_hangs_or_crashes_gives_way_to_a_new_process(start, camera, fault):
    daemon = start(camera.url).ready()
    daemon.frames.first(lambda m: m["valid"])
    (reader,) = psutil.Process(daemon.process.pid).children()
    reader.send_signal(fault)
    until(lambda: not reader.is_running())
    camera.road = "green"
    daemon.frames.first(lambda m: label(m) == "green")
    (reader,) = psutil.Process(daemon.process.pid).children()
    reader.suspend()
    daemon.process.kill()
    until(lambda: not reader.is_running() or reader.status() == "zombie")


def test_a_missing_device_is_named_and_a_live_camera_gives_a_preview(start, camera):
    daemon = start(camera.url, "rear=/dev/video63").ready()
    until(lambda: "there is no /dev/video63" in (daemon.control.status().cameras["rear"].detail or ""))
    jpeg = until(lambda: daemon.control.send(ViewRequest("front"), View).jpeg)
    assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).mean((0, 1)).argmax() == 2


def test_a_slow_model_labels_the_newest_frame_and_counts_its_drops(start, tmp_path):
    roads = ["red"] * 30 + ["green"] * 30 + ["blue"] * 30
    clip = write_clip(tmp_path / "numbered.avi", [picture(road, seed=n) for n, road in enumerate(roads)])
    daemon = start(clip, prelude=SLOW_MODEL)
    statuses = daemon.listen("status ")
    messages = daemon.to_the_end()
    assert messages[-1]["seq"] == 90 and len(messages) < 25
    for before, message in pairwise(messages[:-1]):
        probs = message["attributes"]["road"]["probs"]
        assert max(probs, key=probs.get) == roads[message["seq"] - 1]
        assert message["captured_ns"] > before["captured_ns"] + before["latency_ms"] * 1e6 - 0.15e9
    assert statuses.drain()[-1]["cameras"]["front"]["drops"] > 30


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_clip_tagged_as_rotated_is_read_upright(tmp_path, bundle, degrees):
    upright = picture("red", "none")
    upright[:10, :20] = 255
    path = write_clip(tmp_path / "turned.mp4", [np.ascontiguousarray(np.rot90(upright, degrees // 90))] * 3)
    content = bytearray(path.read_bytes())
    cos, sin = (round(65536 * f(np.radians(degrees))) for f in (np.cos, np.sin))
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, cos, sin, 0, -sin, cos)
    path.write_bytes(content)
    image = next(video_frames(path, pytest.fail)).image()
    assert np.abs(image.astype(int) - upright).mean() < 8
    line = roadscene("classify", path, "--model", bundle, "--json").stdout.splitlines()[0]
    assert json.loads(line)["labels"] == {"road": "red", "road_type": "none"}


def buffered_picture(start, source):
    daemon = start(source, options=["--loop"]).ready()
    until(lambda: daemon.control.status().buffer.frames)
    message = daemon.frames.first()
    daemon.stop()
    return from_png(State(daemon.state).buffer().frames.picture(1)), message


def test_exif_orientation_and_colour_are_alike_in_trainer_daemon_and_buffer(start, tmp_path):
    upright = picture("red", "none")
    jpeg = cv2.imencode(".jpg", np.rot90(upright))[1].tobytes()
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 6, 0, 0)
    (path := tmp_path / "a.JPG").write_bytes(
        jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]
    )
    assert np.abs(read_image(path).astype(int) - upright).mean() < 4
    kept, message = buffered_picture(start, tmp_path)
    assert np.array_equal(kept, ImageFiles([path], 64).load(0, None))
    assert kept.mean((0, 1)).argmax() == 2
    assert (label(message), label(message, "road_type")) == ("red", "none")


def test_fine_stripes_at_1080p_give_trainer_and_daemon_one_tensor(start, tmp_path):
    image = picture(shape=(1080, 1920))
    image[:, ::3] = 255
    cv2.imwrite(str(tmp_path / "stripes.png"), image)
    assert np.array_equal(
        buffered_picture(start, tmp_path)[0], ImageFiles([tmp_path / "stripes.png"], 64).load(0, None)
    )


def test_a_variable_frame_rate_is_followed(start, tmp_path):
    path = write_clip(tmp_path / "variable.mp4", drive("red", 20), fps=20)
    content = bytearray(path.read_bytes())
    at = content.rindex(b"stts")
    (tick,) = struct.unpack_from(">I", content, at + 16)
    content[at + 8 : at + 20] = struct.pack(">5I", 2, 10, tick // 2, 10, tick * 3 // 2)
    for box in (b"stts", b"stbl", b"minf", b"mdia", b"trak", b"moov"):
        size_at = content.rindex(box) - 4
        struct.pack_into(">I", content, size_at, struct.unpack_from(">I", content, size_at)[0] + 8)
    path.write_bytes(content)
    assert [round(frame.interval_s, 3) for frame in video_frames(path, pytest.fail)][1:] == [0.025] * 10 + [0.075] * 9
    assert start(path).to_the_end()[-1]["seq"] == 20


@pytest.mark.parametrize("claimed_s", [0, float("nan"), 1 / 2000, -1, float("inf")])
def test_a_senseless_rate_gives_sane_pacing(claimed_s):
    assert believable_interval(0, claimed_s) == pytest.approx(1 / 30)
    assert believable_interval(0.04, claimed_s) == 0.04


def test_a_clip_that_claims_2000_fps_does_not_race(start, tmp_path):
    messages = start(write_clip(tmp_path / "fast.mp4", drive("red", 30), fps=2000)).to_the_end()
    assert messages[-1]["captured_ns"] - messages[0]["captured_ns"] > 0.5e9


def test_a_clip_shorter_than_its_header_ends_cleanly(start, clip, tmp_path):
    (cut := tmp_path / "cut.avi").write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    assert cv2.VideoCapture(str(cut)).get(cv2.CAP_PROP_FRAME_COUNT) == 45
    assert 10 < start(cut).to_the_end()[-1]["seq"] < 30


def test_each_camera_gets_its_own_labels(start, clip, tmp_path):
    other = write_clip(tmp_path / "blue.avi", drive("blue", 15, "na"))
    messages = start(clip, f"Rear-Left={other}").to_the_end()
    seen = {(m["camera"], label(m), label(m, "road_type"), m["reason"]) for m in messages}
    assert seen == {
        ("front", "red", "none", None),
        ("rear_left", "blue", "na", None),
        ("rear_left", None, None, "ended"),
    }


def test_sources_are_told_apart(clip):
    texts = ["0", "rear=/dev/video7", "rtsp://127.0.0.1/a?b=c", str(clip), "rendered:"]
    found = [(source.camera, source.kind) for source, _ in parse_sources(texts)]
    assert found == [
        ("front", "index"),
        ("rear", "device"),
        ("camera3", "url"),
        ("camera4", "video"),
        ("camera5", "rendered"),
    ]
    for bad, cause in (
        (["nothing.mp4"], "no source"),
        (["0", "front=1"], "two cameras"),
        ([], "--source"),
        ([__file__], "no video"),
    ):
        with pytest.raises(RoadsceneError, match=cause):
            parse_sources(bad)
