"""The teacher's image half: SigLIP's weights, run by timm's ViT, so that a vehicle needs no other library."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from ..core.errors import RoadsceneError
from .hub import WEIGHTS, download

_PREFIX = "vision_model."
_HEAD_WIDTH = 64
_IN_BLOCKS = {"norm1": "layer_norm1", "norm2": "layer_norm2", "attn.proj": "self_attn.out_proj"}
_IN_BLOCKS |= {"mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}
_OUTSIDE_BLOCKS = {
    "patch_embed.proj": "embeddings.patch_embedding",
    "norm": "post_layernorm",
    "attn_pool.proj": "head.attention.out_proj",
    "attn_pool.norm": "head.layernorm",
    "attn_pool.mlp.fc1": "head.mlp.fc1",
    "attn_pool.mlp.fc2": "head.mlp.fc2",
}


def weights_file(teacher: str) -> Path:
    """`teacher` is a name on the hub, or a folder of that model's files."""
    if Path(teacher).is_dir():
        return Path(teacher) / WEIGHTS
    return download(teacher, WEIGHTS, "fetch its files elsewhere, and give their folder as the teacher")


def image_weights(file: Path) -> dict[str, Tensor]:
    """Under transformers' names."""
    try:
        with safe_open(file, "pt") as stored:
            names = [name for name in stored.keys() if name.startswith(_PREFIX)]  # noqa: SIM118 - it is no dict
            return {name: stored.get_tensor(name) for name in names}
    except (SafetensorError, OSError) as error:
        raise RoadsceneError(f"cannot read the teacher's weights in {file}: {error}") from error


class ImageTower(nn.Module):
    """From prepared frames to embeddings of length one."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        theirs = {name.removeprefix(_PREFIX): value for name, value in image_weights(file).items()}
        try:
            self.width, _, patch, _ = theirs["embeddings.patch_embedding.weight"].shape
            self.size = patch * round(len(theirs["embeddings.position_embedding.weight"]) ** 0.5)
            depth = sum(name.endswith("layer_norm1.weight") for name in theirs)
            self.vit = VisionTransformer(
                img_size=self.size,
                patch_size=patch,
                embed_dim=self.width,
                depth=depth,
                num_heads=self.width // _HEAD_WIDTH,
                num_classes=0,
                class_token=False,
                global_pool="map",
                act_layer="gelu_tanh",
                weight_init="skip",
            )
            self.vit.load_state_dict(_in_timms_names(theirs, depth, self.width), assign=True)
        except (KeyError, RuntimeError) as error:
            raise RoadsceneError(f"{file} is not a SigLIP of the base or large size; use another teacher") from error
        self.float().eval().requires_grad_(False)

    def forward(self, frames: Tensor) -> Tensor:
        pixels = frames.flip(-1).permute(0, 3, 1, 2) / 127.5 - 1  # [batch, RGB, size, size]
        return nn.functional.normalize(self.vit(pixels).float(), dim=1)


def _in_timms_names(theirs: dict[str, Tensor], depth: int, width: int) -> dict[str, Tensor]:
    ours = {"pos_embed": theirs["embeddings.position_embedding.weight"][None], "attn_pool.latent": theirs["head.probe"]}
    for kind in ("weight", "bias"):
        ours |= {f"{name}.{kind}": theirs[f"{source}.{kind}"] for name, source in _OUTSIDE_BLOCKS.items()}
        query, key_and_value = theirs[f"head.attention.in_proj_{kind}"].split([width, 2 * width])
        ours |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": key_and_value}
        for block in range(depth):
            layer = f"encoder.layers.{block}"
            for name, source in _IN_BLOCKS.items():
                ours[f"blocks.{block}.{name}.{kind}"] = theirs[f"{layer}.{source}.{kind}"]
            parts = [theirs[f"{layer}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
            ours[f"blocks.{block}.attn.qkv.{kind}"] = torch.cat(parts)
    return ours
