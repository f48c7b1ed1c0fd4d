"""The device, the precision and the other processes of a run."""

import ctypes
import os
import platform
from functools import cache

import torch
from torch import distributed

from ..core.errors import RoadsceneError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def device() -> torch.device:
    if torch.cuda.is_available():
        own, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if own >= gpus:
            raise RoadsceneError(f"each training process needs a GPU of its own; use --nproc-per-node {gpus}")
        torch.cuda.set_device(own)
        return torch.device("cuda", torch.cuda.current_device())
    if platform.libc_ver()[0] == "glibc":
        # By default every large tensor is mapped afresh, and page faults take a third of a training step.
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    return torch.device("cpu")


@cache
def half_precision() -> torch.dtype | None:
    """The 16-bit type that this machine has hardware for."""
    if device().type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def cap_gpu_memory(megabytes: int) -> None:
    if torch.cuda.is_available():
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(megabytes * 1e6 / total_bytes, 1.0))  # torch refuses an int


def mixed_precision() -> torch.autocast:
    return torch.autocast(device().type, half_precision(), enabled=half_precision() is not None)


def join_process_group() -> None:
    """Under `torchrun`, and otherwise nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not _in_process_group():
        distributed.init_process_group("nccl" if device().type == "cuda" else "gloo")


def refuse_several_processes(command: str) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise RoadsceneError(f"{command} runs in one process; start it without torchrun")


def _in_process_group() -> bool:
    """Some of NVIDIA's Jetson builds of torch have no `distributed`, and then lack even `is_initialized`."""
    return distributed.is_available() and distributed.is_initialized()


def wait_for_all() -> None:
    if _in_process_group():
        distributed.barrier()


def leave_process_group() -> None:
    if _in_process_group():
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if _in_process_group() else 0


def processes() -> int:
    return distributed.get_world_size() if _in_process_group() else 1


def summed(values: torch.Tensor) -> torch.Tensor:
    """Over all processes."""
    if _in_process_group():
        distributed.all_reduce(values)
    return values
