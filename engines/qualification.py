"""Whether labelled images have shown that a model keeps its accuracy in INT8."""

from ..models.manifest import ModelFolder

MAX_INT8_LOSS = 0.5  # points of accuracy, on any attribute
FUSED_CPU_PAIRS = "fused_cpu_pairs"  # its faster and coarser rounding for an x86 without VNNI, which is checked apart

_ROUNDS_AS = {"fused_cpu": "openvino", FUSED_CPU_PAIRS: "onnxruntime_cpu"}


def is_qualified(name: str, bundle: ModelFolder) -> bool:
    """On this back end. Where it has had no check of its own, that of one that rounds the same way serves."""
    losses = bundle.manifest.int8_loss
    loss = losses.get(name, losses.get(_ROUNDS_AS.get(name, name)))
    return loss is not None and loss <= MAX_INT8_LOSS
