"""A new network from one of timm's Swin backbones."""

import os
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError

from .errors import RoadsceneError
from .manifest import Architecture
from .network import SceneNet
from .schema import Schema

FOLDER_VARIABLE = "ROADSCENE_BACKBONE_DIR"
_WEIGHTS = "model.safetensors"


def new_network(name: str, schema: Schema, *, pretrained: bool = True, projector_width: int | None = None) -> SceneNet:
    family = [model for model in timm.list_models("swin_*") if "_s3_" not in model]
    if name.partition(".")[0] not in family:
        raise RoadsceneError(f"{name!r} is no model folder and no Swin architecture; use one of: {', '.join(family)}")
    try:
        source = {"file": str(_weights_file(name))} if pretrained else None
        swin: Any = timm.create_model(name, pretrained=pretrained, pretrained_cfg_overlay=source, num_classes=0)
    except (RuntimeError, SafetensorError) as error:
        raise RoadsceneError(f"cannot load the backbone {name}: {str(error).splitlines()[0]}") from error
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
    return SceneNet(architecture, schema, swin)


def _weights_file(name: str) -> Path:
    if folder := os.environ.get(FOLDER_VARIABLE):
        if not (Path(folder) / _WEIGHTS).is_file():
            raise RoadsceneError(f"{FOLDER_VARIABLE} names {folder}, which holds no {_WEIGHTS}; put {name}'s there")
        return Path(folder) / _WEIGHTS

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    config = timm.get_pretrained_cfg(name)
    repository = config.hf_hub_id if config and config.hf_hub_id else f"timm/{name}"
    if isinstance(cached := try_to_load_from_cache(repository, _WEIGHTS), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, _WEIGHTS))
    except Exception as error:  # The hub's client lets the errors of whichever HTTP library it uses through.
        raise RoadsceneError(
            f"cannot download {repository} ({type(error).__name__}); fetch {_WEIGHTS} from "
            f"https://huggingface.co/{repository} elsewhere, and set {FOLDER_VARIABLE} to the folder that holds it"
        ) from error
