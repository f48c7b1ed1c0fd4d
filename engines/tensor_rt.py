"""TensorRT and TensorRT for RTX, in FP16.

The builder is tested against NVIDIA's library. No engine has ever been run.
"""

import importlib
from typing import Any

import numpy as np

from .cache import recall, remember
from .engine import Part, UnavailableError
from .runner import Cuda, DeviceArray, Runner
from .tensorrt_engine import build_engine, checked, logger, takes_layer_norm


class TensorRt:
    on_gpu = True

    def __init__(self, package: str) -> None:
        self.cuda = Cuda()
        self.trt: Any = importlib.import_module(package)
        target = "SM{}{}".format(*self.cuda.capability)
        if package == "tensorrt_rtx" and not hasattr(self.trt.ComputeCapability, target):  # as on Jetsons and H100s
            raise UnavailableError(f"TensorRT for RTX does not support this GPU ({target})")
        self.machine = (package, self.trt.__version__, self.cuda.name, *self.cuda.capability)
        self.runtime = checked(self.trt.Runtime(logger(self.trt)), "start its runtime")

    def load(self, part: Part) -> Runner:
        engine = load_engine(self.trt, self.runtime, self.machine, part)
        context = checked(engine.create_execution_context(), "create an execution context")
        arrays = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = np.dtype(self.trt.nptype(engine.get_tensor_dtype(name)))
            array = DeviceArray(self.cuda, tuple(engine.get_tensor_shape(name)), dtype)
            checked(context.set_tensor_address(name, array.address), f"bind {name}")
            arrays[engine.get_tensor_mode(name)] = array

        def enqueue(stream: int, _outlive_the_context: object = (self.runtime, engine)) -> None:
            checked(context.execute_async_v3(stream), "run the engine")

        return Runner(arrays[self.trt.TensorIOMode.INPUT], arrays[self.trt.TensorIOMode.OUTPUT], enqueue)


def load_engine(trt: Any, runtime: Any, machine: object, part: Part) -> Any:
    """From the cache. A plan that is missing there, or that TensorRT refuses, is built and takes its place."""
    cached_plan = recall(machine, part.key)
    if cached_plan and (engine := runtime.deserialize_cuda_engine(cached_plan)) is not None:
        return engine
    graph = part.half_graph(layer_norm_operator=takes_layer_norm(trt))
    plan, timings = build_engine(trt, graph, part.batch, recall("timings", machine) or b"")
    remember(timings, "timings", machine)
    remember(plan, machine, part.key)
    return checked(runtime.deserialize_cuda_engine(plan), "load the engine")
