"""Builds a TensorRT engine, in a way that suits TensorRT 10.3 to 11 and TensorRT for RTX."""

from functools import cache
from typing import Any, TypeVar

from ..core.errors import RoadsceneError

WORKSPACE_BYTES = 1 << 30  # by default the builder may take all of the GPU's memory, which on a Jetson is the CPU's too

T = TypeVar("T")


@cache
def logger(trt: Any) -> Any:
    """TensorRT wants one for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)


def checked(result: T | None, step: str) -> T:
    """TensorRT fails by returning None or False."""
    if result is None or result is False:
        raise RoadsceneError(f"TensorRT could not {step}; its log above has the cause")
    return result


def takes_layer_norm(trt: Any) -> bool:
    """Before 10.6 the parser sets a precision on that operator, which a strongly typed network may reject."""
    major, minor = map(int, trt.__version__.split(".")[:2])
    return trt.__name__ == "tensorrt_rtx" or (major, minor) >= (10, 6)


def build_engine(trt: Any, graph: bytes, batch: int, timings: bytes = b"") -> tuple[bytes, bytes]:
    """An engine for exactly `batch` inputs, in the precision that the graph states, and the grown timing cache."""
    builder = checked(trt.Builder(logger(trt)), "start its builder")
    typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = checked(builder.create_network(typed), "create a network")
    parser = trt.OnnxParser(network, logger(trt))  # it owns the weights until the build ends
    if not parser.parse(graph):
        raise RoadsceneError(f"TensorRT could not read the graph: {parser.get_error(0)}")
    source = network.get_input(0)
    source.shape = (batch, *source.shape[1:])
    config = checked(builder.create_builder_config(), "create a builder config")
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    timing_cache = None
    if trt.__name__ != "tensorrt_rtx":  # which times its kernels as it loads, not as it builds
        timing_cache = _use_timing_cache(config, timings)
    engine = checked(builder.build_serialized_network(network, config), "build the engine")
    return bytes(engine), b"" if timing_cache is None else bytes(timing_cache.serialize())


def _use_timing_cache(config: Any, timings: bytes) -> Any:
    """One that is refused, after a driver's upgrade say, gives way to an empty one."""
    for content in (timings, b""):
        timing_cache = config.create_timing_cache(content)
        if timing_cache is not None and config.set_timing_cache(timing_cache, False):
            return timing_cache
    return checked(None, "start a timing cache")
