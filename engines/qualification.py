"""Whether labelled images have shown that a model keeps its accuracy in INT8."""

from ..models.manifest import ModelFolder

MAX_INT8_LOSS = 0.5  # points of accuracy, on any attribute


def is_qualified(name: str, bundle: ModelFolder) -> bool:
    """On this back end. `fused_cpu` rounds as OpenVINO does, whose check serves where it has had none of its own."""
    losses = bundle.manifest.int8_loss
    if name == "fused_cpu" and name not in losses:
        name = "openvino"
    return name in losses and losses[name] <= MAX_INT8_LOSS
