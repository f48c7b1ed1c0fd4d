"""Installing beside JetPack's own libraries, and the faults of a GPU, as far as a machine without either can show."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import cv2
import pytest
import torch
from support import PATIENCE_S, ROOT, SYSTEM_PYTHON, drive, import_table, roadscene, until

from roadscene.engines import gpu, tensor_rt
from roadscene.engines.backend import GPU_NAMES
from roadscene.engines.choice import by_preference
from roadscene.engines.engine import Part
from roadscene.models.manifest import ModelFolder
from roadscene.train import machine


@pytest.mark.slow
@pytest.mark.parametrize(("python", "bindings"), [("3.10", "cuda-python==12.6."), ("3.12", "cuda-bindings==13.")])
def test_the_jetson_extra_resolves_to_wheels_for_aarch64_and_replaces_nothing(python, bindings):
    target = ["--python-version", python, "--python-platform", "aarch64-manylinux_2_35", "--only-binary", ":all:"]
    command = [sys.executable, "-m", "uv", "pip", "compile", ROOT / "pyproject.toml", "--extra", "jetson", *target]
    pins = subprocess.check_output([*command, "--quiet", "--no-header", "--no-annotate"], text=True).split()
    assert [pin for pin in pins if pin.startswith(("torch", "opencv", "tensorrt", "onnxruntime", "nvidia"))] == []
    for wanted in (bindings, "openvino==", "numpy==1." if python == "3.10" else "numpy=="):
        assert any(pin.startswith(wanted) for pin in pins), pins


@pytest.mark.gstreamer
def test_the_installer_keeps_the_systems_numpy_and_opencv_and_brings_no_torch(system_stack):
    where = "import cv2, numpy; print(cv2.__file__, numpy.__file__, numpy.__version__)"
    assert subprocess.check_output([system_stack, "-c", where]) == subprocess.check_output([SYSTEM_PYTHON, "-c", where])
    (own,) = system_stack.parents[1].glob("lib/*/site-packages")
    assert all((own / name).is_dir() for name in ("roadscene", "timm", "openvino", "onnxruntime"))
    assert list(own.glob("torch*")) == []


def test_a_numpy_that_is_too_old_gives_way_to_numpy_1():
    requirement = runpy.run_path(str(ROOT / "scripts/install_jetson.py"))["numpy_requirement"]
    assert [requirement(found) for found in ("1.21.5", None, "1.26.4")] == ["numpy<2", "numpy<2", "numpy==1.26.4"]


def test_a_gpu_is_noticed_even_without_its_driver(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, path in (("JETSON_RELEASE", "none"), ("_DEVICES", "dev"), ("_PCI_DEVICES", "pci")):
        monkeypatch.setattr(gpu, name, tmp_path / path)
    (card := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    (card / "class").write_text("0x030200\n")
    for vendor, found in (("0x8086\n", False), ("0x10de\n", True)):
        (card / "vendor").write_text(vendor)
        assert gpu.has_gpu() == found
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpu.has_gpu()


def test_auto_tries_every_gpu_back_end_first():
    ranked = by_preference({"openvino": 0.1, "fused": 1.0, "tensorrt": 2.0}, has_gpu=True)
    assert ranked[:5] == ["fused", "tensorrt", "tensorrt_rtx", "onnxruntime_cuda", "openvino"]
    assert "fused" not in by_preference({}, has_gpu=False)


@pytest.mark.parametrize("backend", ["auto", "onnxruntime_cpu"])
def test_a_gpu_that_goes_unused_is_a_trouble_unless_the_cpu_was_asked_for(start, clip, backend):
    unusable_gpu = "from roadscene.engines import gpu; gpu.has_gpu = lambda: True"
    daemon = start(clip, options=["--loop", "--backend", backend], prelude=unusable_gpu).ready()
    troubles = daemon.control.status().troubles
    if backend == "auto":
        assert all(f"{name} cannot run here" in troubles["gpu"] for name in GPU_NAMES)
        assert "runs on its CPU" in daemon.log.read_text()
    else:
        assert not troubles


@pytest.mark.parametrize(
    ("fault", "give_up_after_s"),
    [("CUDA failed with cudaErrorIllegalAddress", 1e6), ("CUDA error: misaligned address", 1e6), ("anything", 1)],
)
def test_a_fault_that_only_a_new_process_can_mend_ends_the_daemon(start, clip, fault, give_up_after_s):
    prelude = f"""
import os
from roadscene.runtime.versions import live_model
from roadscene.engines import backend
live_model.GIVE_UP_AFTER_S, run = {give_up_after_s}, backend._in_batches
def failing(*how):
    if os.path.exists("{start.folder}/broken"):
        raise RuntimeError("{fault}")
    return run(*how)
backend._in_batches = failing
"""
    daemon = start(clip, options=["--loop"], prelude=prelude).ready()
    (start.folder / "broken").touch()
    assert daemon.process.wait(PATIENCE_S) == 1
    assert daemon.frames.first(lambda m: not m["valid"])["reason"] == "backend_failed"
    assert fault in daemon.log.read_text().splitlines()[-1]


def test_the_memory_cap_on_a_small_gpu_is_a_float(monkeypatch):
    fractions = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 4 * 10**9))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    machine.cap_gpu_memory(6000), machine.cap_gpu_memory(1000)
    assert list(map(repr, fractions)) == ["1.0", "0.25"]


def test_an_update_runs_on_a_torch_without_distributed(start, clip, lesson, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if any(word.endswith('.worker') for word in sys.orig_argv):\n"
        "    import timm, torch\n"
        "    torch.distributed.is_available = lambda: False\n"
        "    del torch.distributed.is_initialized\n"
        f"    open('{tmp_path}/removed', 'w')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    daemon = start(clip, options=["--loop"]).ready()
    import_table(daemon.state, lesson)
    assert daemon.control.update().outcome == "promoted" and (tmp_path / "removed").exists()


def test_a_cached_plan_that_tensorrt_refuses_is_built_again(bundle):
    """NVIDIA's builder is real. Loading needs a GPU, so a stand-in takes only the plans that it is told to."""
    trt = pytest.importorskip("tensorrt_rtx")
    part, offered = Part(ModelFolder(bundle), "tip", "fp16", 1), []
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda plan: offered.append(plan) or len(plan) > 10 or None)
    tensor_rt.remember(b"stale", "a machine", part.key)
    for _ in range(2):
        assert tensor_rt.load_engine(trt, runtime, "a machine", part)
    assert offered[0] == b"stale" and offered[1] == offered[2] and len(offered) == 3


@pytest.mark.gpu
def test_on_a_gpu_the_daemon_labels_learns_and_loads_there(start, lesson, tmp_path):
    (pictures := tmp_path / "pictures").mkdir()
    for number, image in enumerate(drive("red", 45)):
        cv2.imwrite(str(pictures / f"{number}.png"), image)
    daemon = start(pictures, options=["--loop"], on_gpu=True).ready()
    assert daemon.frames.first()["attributes"]["road"]["label"] == "red"
    import_table(daemon.state, lesson)
    version = daemon.control.update().version
    assert version.endswith("v1") and until(lambda: daemon.frames.receive()["model"] == version)
    roadscene("export", "--state", daemon.state, "--out", tmp_path / "learned")
    loaded = daemon.control.load(tmp_path / "learned").version
    assert loaded != version and daemon.frames.first(lambda message: message["model"] == loaded)["valid"]
    status = daemon.control.status()
    assert status.backend in GPU_NAMES and not status.troubles
