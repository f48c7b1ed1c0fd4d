"""The device, the precision and the other processes of a run."""

import ctypes
import os
import platform
from functools import cache

import torch
from torch import distributed

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def device() -> torch.device:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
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


def mixed_precision() -> torch.autocast:
    return torch.autocast(device().type, half_precision(), enabled=half_precision() is not None)


def join_process_group() -> None:
    """Under `torchrun`, and otherwise nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device().type == "cuda" else "gloo")


def wait_for_all() -> None:
    if distributed.is_initialized():
        distributed.barrier()


def leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def processes() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def summed(values: torch.Tensor) -> torch.Tensor:
    """Over all processes."""
    if distributed.is_initialized():
        distributed.all_reduce(values)
    return values
