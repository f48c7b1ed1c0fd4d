"""What can be known about the GPU without loading any of NVIDIA's libraries."""

import os
import re
from pathlib import Path

JETSON_RELEASE = Path("/etc/nv_tegra_release")
_DEVICES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"

# CUDA's "sticky" errors, by their names and as torch, ONNX Runtime and TensorRT word them.
_LASTING = re.compile(
    r"illegal.?(address|memory|instruction)|misaligned.?address|invalid.?(address.?space|pc|program counter)"
    r"|launch.?(fail|time)|hardware.?stack|cudaErrorAssert|device-side assert|ECC.?(error|uncorrectable)",
    re.IGNORECASE,
)


def has_gpu() -> bool:
    """Also where its driver is missing or this user may not open it. CUDA_VISIBLE_DEVICES can hide it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if JETSON_RELEASE.exists() or any(_DEVICES.glob("nvidia[0-9]*")):
        return True
    from_nvidia = [device for device in _PCI_DEVICES.glob("*") if (device / "vendor").read_text().startswith(_NVIDIA)]
    return any((device / "class").read_text().startswith(_DISPLAY_CLASS) for device in from_nvidia)


def is_lasting_fault(message: str) -> bool:
    """After one of these, every CUDA call in the process fails."""
    return _LASTING.search(message) is not None
