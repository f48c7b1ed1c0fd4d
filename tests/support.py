"""Pictures that a tiny Swin can learn, clips and cameras made of them, and the real daemon as a process."""

import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import zmq

from roadscene.core.storage import atomic
from roadscene.data.tables import write_table
from roadscene.models import manifest as files
from roadscene.models.manifest import Architecture
from roadscene.runtime.buffer.importing import import_data
from roadscene.runtime.client import Control
from roadscene.runtime.state import State
from roadscene.train.adaptation.verdict import Verdict

TINY = Architecture("tiny", size=64, window=4, width=16, depths=(2, 2, 2, 2), heads=(1, 2, 2, 4))
COLOURS = {"red": (40, 40, 170), "green": (40, 170, 40), "blue": (170, 40, 40), "teal": (175, 115, 20)}
COLOURS["purple"] = (175, 20, 115)
ROADS = ("red", "green", "blue")
PATIENCE_S = int(os.environ.get("PATIENCE_S", 200))
ROOT = Path(__file__).parents[1]
SYSTEM_PYTHON = "/usr/bin/python3"
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}

# A daemon's prelude: the real supervisor, ledger and swap, without the seconds of training.
QUICK_UPDATES = f"""
import sys
sys.path.insert(0, "{ROOT}/tests")
from support import copy_the_tip
from roadscene.runtime.updates import child
child._supervise = copy_the_tip
"""


@cache
def has_gstreamer():
    command = [SYSTEM_PYTHON, "-c", "import cv2, ensurepip, gi; gi.require_version('GstRtspServer', '1.0')"]
    return Path(SYSTEM_PYTHON).exists() and subprocess.run(command, capture_output=True).returncode == 0


def only_loopback(*command):
    """The command, in a network namespace of its own. ROS and Ray both look for neighbours, and must find none."""
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*unshare, "true"]).returncode:
        import pytest

        pytest.skip("this user may not make a network namespace")
    set_up = 'ip link set lo up multicast on && ip route add 224.0.0.0/4 dev lo && exec "$@"'
    return [*unshare, "sh", "-c", set_up, "sh", *command]


def blocks(page, language):
    """The code blocks of a page of the docs."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def picture(road="red", road_type="none", seed=0, shape=(72, 96)):
    """`road` is the colour. `road_type` is the way that the stripes run: `none` across, `na` down."""
    random = np.random.default_rng(seed)
    axis = 0 if road_type == "none" else 1
    stripes = random.uniform(30, 45) * np.sin(32 * np.pi * (np.indices(shape)[axis] + 0.5) / shape[axis])  # one a patch
    blotches = cv2.resize(random.normal(0, 12, (5, 5, 3)), shape[::-1])
    return np.clip(np.add(COLOURS[road], blotches) + stripes[..., None] + 20, 0, 255).astype(np.uint8)


def make_table(folder, count, seed=0, splits=("train",) * 4 + ("val", "test"), roads=ROADS, relabel=None):
    folder.mkdir(parents=True, exist_ok=True)
    random, rows = np.random.default_rng(seed), []
    for n in range(count):
        road, road_type = str(random.choice(roads)), str(random.choice(["none", "na"]))
        cv2.imwrite(str(folder / f"{n}.png"), picture(road, road_type, seed * 10_000 + n))
        split = splits[n // 2 % len(splits)]
        rows.append([f"{n}.png", split, f"g{seed}-{n // 2}", (relabel or {}).get(road, road), road_type.upper()])
    write_table(folder / "labels.csv", ["path", "split", "group", "Road", "Road Type"], rows)
    return folder / "labels.csv"


def import_table(state_folder, table):
    state = State(state_folder)
    return import_data(state.buffer(), state.line().factory, table)


def copy_the_tip(state, task, may_run):
    """Takes the place of an update's worker, and leaves the factory's tip as the candidate without training."""
    factory, names = state.line().factory, [files.TIP_WEIGHTS, files.TIP_GRAPH, files.REFERENCE]
    with atomic(state.line().candidate_path) as partial:
        partial.mkdir()
        for name in names:
            shutil.copy(factory.file(name), partial)
        manifest = files.Manifest(kind="tip", architecture=factory.architecture, schema=factory.schema)
        files.ModelFolder.seal(partial, manifest, names)
    return Verdict("promoted", "copied")


def zero_page(path, number):
    """Of a SQLite file, counting from 1."""
    with path.open("r+b") as file:
        file.seek((number - 1) * 4096)
        file.write(bytes(4096))


def write_clip(path, frames, fps=30):
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, fps, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def drive(road, count, road_type="none"):
    return [picture(road, road_type, seed) for seed in range(count)]


def roadscene(*words, ok=True, cwd=None):
    command = [sys.executable, "-m", "roadscene", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=cwd, start_new_session=True)
    assert (done.returncode == 0) == ok, done.stderr
    assert "Traceback" not in done.stderr
    return done


def as_json(*words):
    return json.loads(roadscene(*words, "--json").stdout)


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def record(campaign, name, figures):
    """A full campaign's figures go beside the benchmarks'."""
    if campaign:
        runpy.run_path(str(ROOT / "benchmarks/rig.py"))["record"]("faults", name, figures)


class Listener:
    """A plain SUB socket, as a program in any language would have."""

    def __init__(self, endpoint, *topics, **options):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        for name, value in {"linger": 0, "reconnect_ivl": 10, **options}.items():
            setattr(self.socket, name, value)
        for topic in topics:
            self.socket.subscribe(topic)
        self.socket.connect(endpoint)

    def receive(self):
        assert self.socket.poll(PATIENCE_S * 1000), "no message came"
        (frame,) = self.socket.recv_multipart()
        topic, _, body = frame.decode().partition(" ")
        return json.loads(body) | {"topic": topic}

    def first(self, wanted=lambda message: True):
        deadline = time.monotonic() + PATIENCE_S
        while not wanted(message := self.receive()):
            assert time.monotonic() < deadline, f"the last message was {message}"
        return message

    def drain(self):
        messages = []
        while self.socket.poll(0):
            messages.append(self.receive())
        return messages


class Daemon:
    """`prelude` is Python that runs in the daemon's process first, to slow or break something.

    It sees no GPU unless `on_gpu` is set, so that a test means the same on every machine.
    """

    def __init__(
        self,
        folder,
        model,
        sources,
        config="",
        prelude="",
        options=(),
        endpoint=None,
        wrapper=(),
        publish=True,
        python=None,
        on_gpu=False,
    ):
        self.state, self.log = folder / "state", folder / "daemon.log"
        self.endpoint = endpoint or f"ipc://{folder}/labels"
        self.control = Control(self.state)
        self.frames, self.events = self.listen("frame/"), self.listen("event ")
        (folder / "daemon.toml").write_text(f"threads = 1\n{config}")
        words = ["run", "--state", self.state, "--config", folder / "daemon.toml", *options]
        words += ["--publish", self.endpoint] if publish else []
        words += [word for source in sources for word in ("--source", source)] + (["--model", model] if model else [])
        script = f"{prelude}\nfrom roadscene.cli.main import main\nmain()"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(  # in a process session of its own, so that other tests starve no update
                [*wrapper, python or sys.executable, "-c", script, *map(str, words)],
                stderr=log,
                cwd=os.sep,
                env=os.environ if on_gpu else os.environ | WITHOUT_GPU,
                start_new_session=True,
            )

    def listen(self, *topics, **options):
        return Listener(self.endpoint, *topics, **options)

    def control_socket(self):
        socket = zmq.Context.instance().socket(zmq.REQ)
        socket.linger = 0
        socket.connect(f"ipc://{self.state}/control.sock")
        return socket

    def ready(self):
        until(lambda: self.frames.socket.poll(0) or self.process.poll() is not None)
        assert self.frames.socket.poll(0), self.log.read_text()
        return self

    def to_the_end(self):
        assert self.process.wait(PATIENCE_S) == 0, self.log.read_text()
        self.frames.socket.poll(200)
        return self.frames.drain()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(2) == 0, f"exit status {self.process.returncode}: {self.log.read_text()}"


class NetworkCamera:
    """MJPEG over HTTP on loopback. `mode` is `live`, `silent`, `frozen` or `covered`."""

    def __init__(self):
        self.road, self.sent_ns, self.port = "red", 0, 0
        self.open()

    def open(self):
        self.mode, camera = "live", self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                camera.stream(self.wfile)

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.port = self.server.server_port
        self.url = f"http://127.0.0.1:{self.port}/stream"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def stream(self, file):
        seed = 0
        while self.mode != "closed":
            time.sleep(1 / 30)
            if self.mode == "silent":
                continue
            seed += self.mode != "frozen"
            image = picture(self.road, seed=seed)
            if self.mode == "covered":
                image = np.random.default_rng(seed).integers(8, 14, image.shape, np.uint8)
            jpeg = cv2.imencode(".jpg", image)[1].tobytes()
            try:
                file.write(
                    b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
                )
            except OSError:
                return
            self.sent_ns = time.monotonic_ns()

    def close(self):
        self.mode = "closed"
        self.server.shutdown()
        self.server.server_close()
