"""The order of the GPU runner's calls, on a stand-in for CUDA whose "device" is this process's memory.

That checks our own logic, and that CUDA's bindings have every name that it uses. It proves nothing about a GPU.
"""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from support import drive

from roadscene.core.errors import NewProcessNeededError, RoadsceneError
from roadscene.engines import backend
from roadscene.engines.choice import open_backend
from roadscene.engines.onnx_graph import OnnxOps, watchful_tip_graph
from roadscene.engines.onnx_runtime import bound_runner
from roadscene.engines.runner import Cuda, Runner
from roadscene.models.familiarity import Familiarity, pooled
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import prepare

bindings = pytest.importorskip("cuda.bindings.runtime")

FRAMES = np.stack([prepare(drive(road, 1)[0], 64) for road in ("red", "green", "blue")])


class StandInRuntime:
    """As on a GPU, nothing on a stream happens until it is waited for."""

    def __init__(self):
        self.calls, self.queues, self.memory, self.handles, self.status = [], {}, [], itertools.count(1), 0

    def __getattr__(self, name):
        real = getattr(bindings, name)
        if name in ("cudaStreamNonBlocking", "cudaMemcpyKind", "cudaStreamCaptureMode"):
            return real

        def call(*arguments):
            self.calls.append((name, *arguments))
            action = getattr(type(self), f"_{name}", lambda *_: None)
            return bindings.cudaError_t(self.status), action(self, *arguments)

        return call

    def _cudaGetDeviceProperties(self, _):
        return SimpleNamespace(name="stand-in", major=8, minor=7)

    def _cudaStreamCreateWithFlags(self, _):
        self.queues[stream := next(self.handles)] = []
        return stream

    def _cudaMalloc(self, size):
        self.memory.append(np.zeros(size, np.uint8))
        return self.memory[-1].ctypes.data

    _cudaMallocHost = _cudaMalloc

    def _cudaMemcpyAsync(self, target, source, size, _, stream):
        self.queues[stream].append(lambda: ctypes.memmove(target, source, size))

    def _cudaMemcpy2DAsync(self, target, target_step, source, source_step, size, rows, kind, stream):
        for row in range(rows):
            self._cudaMemcpyAsync(target + row * target_step, source + row * source_step, size, kind, stream)

    def _cudaStreamSynchronize(self, stream):
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    def _cudaStreamEndCapture(self, stream):
        graph, self.queues[stream] = self.queues[stream], []
        return graph

    def _cudaGraphInstantiate(self, graph, _):
        return graph

    def _cudaGraphLaunch(self, graph, stream):
        self.queues[stream] += graph


def graph_of(part):
    """As a GPU would get it, but in FP32."""
    if not part.is_watchful:
        return part.model.file(part.graph_file)
    model = part.model
    graph = watchful_tip_graph(part.weights(), model.architecture, model.schema, Familiarity.of(model), OnnxOps())
    return graph.SerializeToString()


@pytest.fixture(params=["captured", "not captured"])
def runtime(request, monkeypatch):
    """Puts a GPU library in every back end's place. It is ONNX Runtime's CPU provider, on the runner's buffers."""
    runtime = StandInRuntime()
    cuda = Cuda(runtime)

    def load(part):
        session = onnxruntime.InferenceSession(graph_of(part), providers=["CPUExecutionProvider"])
        bound = bound_runner(cuda, session, part.batch, "cpu")

        def enqueue(stream):
            runtime.queues[stream].append(lambda: bound._enqueue(stream))

        return Runner(bound.source, bound.result, enqueue, capture=request.param == "captured")

    monkeypatch.setattr(backend, "_library", lambda *_: SimpleNamespace(on_gpu=True, load=load))
    return runtime


def test_a_frame_is_one_wait_and_its_features_come_back_only_when_asked_for(runtime, bundle):
    opened, tip = open_backend("tensorrt", ModelFolder(bundle), cameras=3)
    features = opened.trunk(FRAMES)
    expected = tip(features)
    runtime.calls.clear()
    classified = tip.classify(FRAMES[1:])
    to_and_from_the_host = [call[3] for call in runtime.calls if call[0] == "cudaMemcpyAsync"]
    assert to_and_from_the_host == [FRAMES.nbytes, expected.nbytes + pooled(features).nbytes]
    assert [call[0] for call in runtime.calls].count("cudaStreamSynchronize") == 1
    np.testing.assert_allclose(classified.probs, expected[1:], atol=1e-5)

    opened.load_tip(ModelFolder(bundle))  # whose check must leave the trunk's features alone
    np.testing.assert_allclose(classified.fetch_features(), features[1:], atol=1e-5)
    np.testing.assert_allclose(tip.probabilities(np.tile(FRAMES, (3, 1, 1, 1)))[6:], expected, atol=1e-5)


def test_on_the_device_each_camera_gets_its_own_alignment(runtime, bundle):
    opened, tip = open_backend("tensorrt", ModelFolder(bundle), cameras=3)
    features = opened.trunk(FRAMES)
    tip.alignment = {"rear": pooled(features)[0] - pooled(features)[1]}
    for cameras in (["rear", "front", "rear"], ["front", "rear"], ["front", "rear"], ["front"]):
        aligned = np.stack([own - tip.shift_of(camera) for own, camera in zip(features, cameras)])
        expected = tip(aligned)
        classified = tip.classify(FRAMES[: len(cameras)], cameras)
        np.testing.assert_allclose(classified.probs, expected, atol=1e-5)
        np.testing.assert_allclose(classified.distances, tip.familiarity.distances(pooled(aligned)), rtol=1e-3)


def test_a_chain_that_loses_the_features_is_refused(runtime, bundle, monkeypatch):
    monkeypatch.setattr(Runner, "feed", lambda _, batch, following: following(np.zeros_like(following.source.host)))
    with pytest.raises(RoadsceneError, match="chain from trunk to tip strays"):
        open_backend("tensorrt", ModelFolder(bundle))


def test_an_illegal_address_asks_for_a_new_process(runtime, bundle):
    _, tip = open_backend("tensorrt", ModelFolder(bundle))
    runtime.status = int(bindings.cudaError_t.cudaErrorIllegalAddress)
    with pytest.raises(NewProcessNeededError, match="cudaErrorIllegalAddress"):
        tip.classify(FRAMES[:1])
