"""A new network from a Swin backbone: one of timm's, or one in transformers' format."""

from typing import Any

import timm
from safetensors import SafetensorError

from ..core.errors import RoadsceneError
from . import transformers_swin
from .hub import WEIGHTS, backbone_file
from .manifest import Architecture
from .network import SceneNet, empty_swin
from .schema import Schema


def new_network(name: str, schema: Schema, *, pretrained: bool = True, projector_width: int | None = None) -> SceneNet:
    load = _from_transformers if transformers_swin.is_transformers_swin(name) else _from_timm
    try:
        architecture, swin = load(name, pretrained, projector_width)
    except (RuntimeError, KeyError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise RoadsceneError(f"cannot load the backbone {name}: {cause}") from error
    return SceneNet(architecture, schema, swin)


def _from_transformers(name: str, pretrained: bool, projector_width: int | None) -> tuple[Architecture, Any]:
    architecture = transformers_swin.read_architecture(name, projector_width)
    swin = empty_swin(architecture)
    if pretrained:
        swin.load_state_dict(transformers_swin.read_weights(name))
    else:
        swin.init_weights()
    return architecture, swin


def _from_timm(name: str, pretrained: bool, projector_width: int | None) -> tuple[Architecture, Any]:
    family = [model for model in timm.list_models("swin_*") if "_s3_" not in model]
    if name.partition(".")[0] not in family:
        raise RoadsceneError(
            f"{name!r} is no model folder and no Swin architecture; use a name such as "
            f"microsoft/swin-base-patch4-window7-224, or one of: {', '.join(family)}"
        )
    source = {"file": str(backbone_file(_repository(name), WEIGHTS))} if pretrained else None
    swin: Any = timm.create_model(name, pretrained=pretrained, pretrained_cfg_overlay=source, num_classes=0)
    first_blocks = [stage.blocks[0] for stage in swin.layers]
    architecture = Architecture(
        name=name,
        size=swin.patch_embed.img_size[0],
        window=first_blocks[0].window_size[0],
        width=swin.embed_dim,
        depths=tuple(len(stage.blocks) for stage in swin.layers),  # pyright: ignore[reportArgumentType]
        heads=tuple(block.attn.num_heads for block in first_blocks),  # pyright: ignore[reportArgumentType]
        projector_width=projector_width,
    )
    return architecture, swin


def _repository(name: str) -> str:
    config = timm.get_pretrained_cfg(name)
    return config.hf_hub_id if config and config.hf_hub_id else f"timm/{name}"
