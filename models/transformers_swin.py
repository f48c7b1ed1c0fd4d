"""Reads a Swin that the transformers library saved, without that library."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import torch
from safetensors.torch import load_file
from torch import Tensor

from ..core.errors import RoadsceneError
from ..core.storage import MAX_RECORD_BYTES
from .hub import WEIGHTS, backbone_file
from .manifest import MANIFEST, Architecture

CONFIG = "config.json"

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]*swin[\w.-]*", re.IGNORECASE)
_TIMM_NAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.norm": "patch_embed.norm",
    "encoder.layers": "layers",
    "attention.output.dense": "attn.proj",
    "attention.self": "attn",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
}


class _Config(msgspec.Struct):
    """The fields with one allowed value are those that the inference graph takes for granted."""

    model_type: Literal["swin"]
    image_size: int = 224
    window_size: int = 7
    embed_dim: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    num_heads: tuple[int, ...] = (3, 6, 12, 24)
    patch_size: Literal[4] = 4
    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu"] = "gelu"
    mlp_ratio: Annotated[float, msgspec.Meta(ge=4, le=4)] = 4
    layer_norm_eps: Annotated[float, msgspec.Meta(ge=1e-5, le=1e-5)] = 1e-5


def is_transformers_swin(name: str) -> bool:
    """Whether this is a folder that transformers saved, or a name such as microsoft/swin-base-patch4-window7-224."""
    folder = Path(name)
    if folder.exists():
        return (folder / CONFIG).is_file() and not (folder / MANIFEST).exists()
    return _HUB_NAME.fullmatch(name) is not None


def read_architecture(name: str, projector_width: int | None) -> Architecture:
    path = _file(name, CONFIG)
    if path.stat().st_size > MAX_RECORD_BYTES:
        raise RoadsceneError(f"{path} is over the 16 MiB limit")
    try:
        config = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Config)
        fields = {
            "name": Path(name).resolve().name if Path(name).exists() else name,
            "size": config.image_size,
            "window": config.window_size,
            "width": config.embed_dim,
            "depths": config.depths,
            "heads": config.num_heads,
            "projector_width": projector_width,
        }
        return msgspec.convert(fields, Architecture)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = str(error).replace("$.", "")
        raise RoadsceneError(f"{path} is not the config of a four-stage Swin (version 1): {cause}") from error


def read_weights(name: str) -> dict[str, Tensor]:
    """Under timm's names, without the classifier."""
    weights = {}
    for key, value in load_file(_file(name, WEIGHTS)).items():
        if not key.startswith("classifier.") and not key.endswith("relative_position_index"):
            weights[_timm_name(key.removeprefix("swin."))] = value.float()
    for query in [key for key in weights if ".query." in key]:
        parts = [weights.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        weights[query.replace("query", "qkv")] = torch.cat(parts)
    return weights


def _timm_name(key: str) -> str:
    for theirs, ours in _TIMM_NAMES.items():
        key = key.replace(theirs, ours)
    # transformers merges patches at the end of a stage, and timm at the start of the next.
    return re.sub(r"layers\.(\d)\.downsample", lambda stage: f"layers.{int(stage[1]) + 1}.downsample", key)


def _file(name: str, file: str) -> Path:
    if not Path(name).exists():
        return backbone_file(name, file)
    if not (Path(name) / file).is_file():
        raise RoadsceneError(f"{name} holds no {file}; save the model again with `save_pretrained`, as one file")
    return Path(name) / file
