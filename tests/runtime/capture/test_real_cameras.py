"""H.264 and H.265 from a real RTSP server, read by FFmpeg and by GStreamer, through the real daemon."""

import signal
import subprocess

import numpy as np
import psutil
import pytest
from support import ROOT, SYSTEM_PYTHON, drive, free_port, picture, roadscene, until

pytestmark = pytest.mark.gstreamer

ROADS, SECONDS_PER_ROAD = ("red", "green", "blue"), 2
PASSWORD, WRONG_PASSWORD = "right-horse", "wrong-battery"
PIPELINE = "rtspsrc location={} protocols=tcp latency=0 ! decodebin ! videoconvert ! video/x-raw,format=BGR ! appsink"


class RtspCamera:
    def __init__(self, folder, codec, reader, system_stack):
        self.port, self.codec, self.reader, self.process = free_port(), codec, reader, None
        self.python = None if reader == "ffmpeg" else system_stack()
        self.roads = folder / "roads.npy"
        np.save(self.roads, [drive(road, 5) for road in ROADS])

    def source(self, account="", path="road"):
        url = f"rtsp://{account}127.0.0.1:{self.port}/{path}"
        return PIPELINE.format(url) if self.reader == "gstreamer" else url

    def start(self, *options):
        words = ["--roads", self.roads, "--port", self.port, "--codec", self.codec, *options]
        command = [SYSTEM_PYTHON, ROOT / "tests/rtsp_server.py", *map(str, words)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline().strip() == str(self.port)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture(params=["h264 ffmpeg", "h265 ffmpeg", "h264 gstreamer"])
def rtsp(request, tmp_path):
    camera = RtspCamera(tmp_path, *request.param.split(), lambda: request.getfixturevalue("system_stack"))
    yield camera
    camera.stop()


def says(daemon, words, camera="front"):
    return until(lambda: words in (daemon.control.status().cameras[camera].detail or ""))


def is_of_its_time(message, tolerance_s=0.5):
    """Whether the picture shows the road that the camera saw at the message's `captured_ns`."""
    probs, seconds = message["attributes"]["road"]["probs"], message["captured_ns"] / 1e9
    possible = {ROADS[int(at / SECONDS_PER_ROAD) % len(ROADS)] for at in (seconds - tolerance_s, seconds + 0.25)}
    return max(probs, key=probs.get) in possible


def labels_are_live(daemon):
    daemon.frames.drain()
    return daemon.frames.first(lambda m: m["valid"] and is_of_its_time(m))


def test_a_camera_that_starts_late_stops_hangs_and_restarts(start, rtsp):
    daemon = start(rtsp.source(), python=rtsp.python).ready()
    says(daemon, "Could not open resource" if rtsp.reader == "gstreamer" else "refused the connection")
    rtsp.start()
    labels_are_live(daemon)
    assert until(lambda: daemon.control.status().cameras["front"].detail is None)

    (first_reader,) = psutil.Process(daemon.process.pid).children()
    rtsp.process.send_signal(signal.SIGSTOP)
    says(daemon, "stopped sending")
    until(lambda: not first_reader.is_running())
    rtsp.stop()
    assert daemon.frames.first(lambda m: not m["valid"])["reason"] == "no_signal"
    rtsp.start()
    labels_are_live(daemon)

    readers = psutil.Process(daemon.process.pid).children()
    daemon.stop()
    until(lambda: not any(reader.is_running() and reader.status() != "zombie" for reader in readers))


def test_a_camera_that_takes_six_seconds_to_answer(start, rtsp):
    rtsp.start("--delay", 6)
    daemon = start(rtsp.source(), python=rtsp.python).ready()
    says(daemon, "has not answered yet")
    labels_are_live(daemon)


def test_a_wrong_password_or_path_is_named_and_no_password_is_shown(start, rtsp):
    rtsp.start("--password", PASSWORD)
    right = f"user:{PASSWORD}@"
    sources = [f" {rtsp.source(right)}", f"rear = {rtsp.source(f'user:{WRONG_PASSWORD}@')}", rtsp.source(right, "x")]
    daemon = start(*sources, python=rtsp.python).ready()
    says(daemon, "refused the user name or password", "rear")
    says(daemon, "no stream at that path", "camera3")
    daemon.frames.first(lambda m: m["camera"] == "front" and m["valid"])
    shown = roadscene("status", "--state", daemon.state).stdout
    assert "camera rear" in shown and "refused the user name or password" in shown
    readers = [reader.cmdline() for reader in psutil.Process(daemon.process.pid).children()]
    everything = f"{shown} {daemon.log.read_text()} {daemon.events.drain()} {readers}"
    assert PASSWORD not in everything and WRONG_PASSWORD not in everything


def test_frames_that_arrive_faster_than_they_decode_are_never_stamped_as_fresh(start, rtsp):
    """4K at 1,000 frames a second. Little changes between frames, so the server has little to send."""
    roads = np.array([[picture(road)] * 100 for road in ROADS])
    roads[:, :, :4, :4] = np.arange(100)[:, None, None, None]
    np.save(rtsp.roads, roads[:, :: 4 if rtsp.codec == "h265" else 1])
    rtsp.start("--size", 3840, 2160, "--fps", 1000)
    daemon = start(rtsp.source(), python=rtsp.python).ready()
    messages = []
    for _ in range(3):
        until(lambda: messages.append(daemon.frames.receive()) or messages[-1]["valid"])
        until(lambda: messages.append(daemon.frames.receive()) or messages[-1]["reason"] == "late")
    assert "faster than this machine decodes" in daemon.log.read_text()
    assert [m for m in messages if m["valid"] and not is_of_its_time(m)] == []
    assert daemon.control.status().cameras["front"].drops


def test_the_systems_opencv_reads_rtsp_and_names_a_pipelines_mistake(start, system_stack, tmp_path):
    """Debian's OpenCV 4.6 is as old as Ubuntu's, and lacks the options of later ones."""
    camera = RtspCamera(tmp_path, "h264", "ffmpeg", None)
    camera.start()
    try:
        daemon = start(camera.source(), "rear=nosuchsource ! appsink", python=system_stack).ready()
        daemon.frames.first(lambda m: m["valid"] and is_of_its_time(m))
        says(daemon, "could not build its pipeline", "rear")
    finally:
        camera.stop()
