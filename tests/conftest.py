import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from support import ROOT, SYSTEM_PYTHON, TINY, Daemon, NetworkCamera, drive, has_gstreamer, make_table, write_clip

from roadscene.export.command import export
from roadscene.models.checkpoint import save_checkpoint
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema
from roadscene.train.refine import refine
from roadscene.train.settings import RefineSettings, TrainSettings

NOT_SOURCE = shutil.ignore_patterns(".*", "build", "benchmarks", "*.egg-info", "__pycache__")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models only lose by more
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes compiles the package again


def pytest_addoption(parser):
    parser.addoption("--campaign", action="store_true", help="run the fault campaign at full size, and record it")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("this machine has no GPU")
    if item.get_closest_marker("gstreamer") and not has_gstreamer():
        pytest.skip("this machine lacks the GStreamer packages that .ci/run lists")


@pytest.fixture(scope="session")
def system_stack(tmp_path_factory, worker_id):
    """The Python of an environment that the Jetson installer made, on the system's own OpenCV, NumPy and GStreamer."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    folder = shared / "system-stack"
    with FileLock(shared / "system-stack.lock"):
        if not (folder / "installed").exists():
            checkout = shutil.copytree(ROOT, shared / "checkout", ignore=NOT_SOURCE, dirs_exist_ok=True)
            subprocess.run([SYSTEM_PYTHON, checkout / "scripts/install_jetson.py", folder], check=True)
            (folder / "installed").touch()
    return folder / "bin/python"


@pytest.fixture(scope="session")
def campaign(request):
    return request.config.getoption("--campaign")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Downloads stay in the user's own cache. What roadscene builds does not."""
    users_cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    for variable, name in (("HF_HOME", "huggingface"), ("PIP_CACHE_DIR", "pip"), ("UV_CACHE_DIR", "uv")):
        os.environ.setdefault(variable, str(users_cache / name))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("data"), 300)


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """A tiny Swin with random weights and no attribute yet, to stand for a backbone."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("untrained")
    network = SceneNet(TINY, Schema.of({"road": ["blue", "green", "red"]}))
    save_checkpoint(network, np.zeros((0, *TINY.feature_shape), np.float32), folder)
    return str(folder)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, untrained, table):
    out = tmp_path_factory.mktemp("checkpoint")
    refine(untrained, [table], out, TrainSettings(refine=RefineSettings(epochs=8)))
    return out


@pytest.fixture(scope="session")
def bundle(tmp_path_factory, checkpoint):
    """With a retention set, in FP32."""
    out = tmp_path_factory.mktemp("bundle")
    export(ModelFolder(checkpoint), out, retention=[make_table(tmp_path_factory.mktemp("retention"), 300, seed=1)])
    return out


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "red.avi", drive("red", 45))


@pytest.fixture
def start(bundle):
    """Starts daemons on one state folder, whose path is short enough for a socket."""
    folder, started = Path(tempfile.mkdtemp(prefix="rs-")), []

    def start(*sources, model=bundle, **how):
        started.append(Daemon(folder, model, sources, **how))
        return started[-1]

    start.folder = folder
    yield start
    for daemon in started:
        daemon.process.kill()
        daemon.process.wait()
    assert not started or "Traceback" not in started[0].log.read_text(), started[0].log.read_text()
    shutil.rmtree(folder)


@pytest.fixture
def camera():
    camera = NetworkCamera()
    yield camera
    camera.close()


@pytest.fixture(scope="session")
def lesson(tmp_path_factory):
    """A colour that the model has never seen, and takes for blue."""
    folder = tmp_path_factory.mktemp("lesson")
    return make_table(folder, 100, seed=2, splits=["train"], roads=["teal"], relabel={"teal": "green"})


@pytest.fixture
def default_port():
    """Tests run side by side, and there is one of it."""
    with FileLock(Path(tempfile.gettempdir()) / f"roadscene-tests-{os.getuid()}.lock"):
        yield
