"""The KAA-CAL network on timm's Swin, split into the trunk and the tip."""

from typing import Any, NamedTuple

import torch
from timm.models.swin_transformer import SwinTransformer
from torch import Tensor, nn

from .manifest import Architecture
from .prepare import PIXEL_MEAN, PIXEL_STD
from .schema import Schema


class Output(NamedTuple):
    logits: Tensor  # [batch, all classes], before calibration
    embeddings: list[Tensor]  # one per stage that ran; the last enters the heads


def _xavier(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _projector(channels: int, width: int | None) -> nn.Sequential:
    """The MLP of equation 6."""
    width = width or 2 * channels
    return nn.Sequential(_xavier(channels, width), nn.GELU(), _xavier(width, width), nn.GELU(), _xavier(width, width))


def empty_swin(architecture: Architecture) -> SwinTransformer:
    return SwinTransformer(
        img_size=architecture.size,
        window_size=architecture.window,
        embed_dim=architecture.width,
        depths=architecture.depths,
        num_heads=architecture.heads,
        num_classes=0,
        weight_init="skip",
    )


class Trunk(nn.Module):
    """Stages I to III and stage IV's patch merging."""

    mean: Tensor
    std: Tensor

    def __init__(self, swin: Any) -> None:
        super().__init__()
        self.patch_embed = swin.patch_embed
        self.stages = nn.ModuleList(swin.layers[:3])
        self.merge = swin.layers[3].downsample
        self.register_buffer("mean", torch.tensor(PIXEL_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(PIXEL_STD), persistent=False)

    def forward(self, frames: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Prepared frames to features, and each stage's pooled map."""
        x = (frames.flip(-1).float() - self.mean) / self.std  # [batch, size, size, RGB]
        x = self.patch_embed(x.permute(0, 3, 1, 2))
        pooled = []
        for stage in self.stages:
            x = stage(x)  # [batch, side, side, channels]
            pooled.append(x.mean((1, 2)))
        return self.merge(x).flatten(1, 2), pooled  # [batch, tokens, channels]


class Tip(nn.Module):
    """Stage IV's blocks, the norm, the last projector and one head per attribute."""

    temperature: Tensor

    def __init__(self, architecture: Architecture, schema: Schema, swin: Any = None) -> None:
        super().__init__()
        swin = swin or empty_swin(architecture)
        channels = architecture.feature_shape[1]
        self.side = architecture.size // 32
        self.width = architecture.projector_width or 2 * channels
        self.schema = schema
        self.blocks = swin.layers[3].blocks
        self.norm = swin.norm
        self.projector = _projector(channels, self.width)
        self.heads = nn.ModuleList(_xavier(self.width, size) for size in schema.sizes)
        self.register_buffer("temperature", torch.ones(len(schema.sizes)))

    def summarise(self, features: Tensor) -> Tensor:
        """A frame's summary is the one vector that enters the projector."""
        x = self.blocks(features.float().unflatten(1, (self.side, self.side)))
        return self.norm(x).mean((1, 2)).float()  # [batch, channels]

    def forward(self, features: Tensor) -> Output:
        """Takes trunk features, or summaries that were made from them."""
        embedding = self.projector(features if features.dim() == 2 else self.summarise(features)).float()
        with torch.autocast(features.device.type, enabled=False):
            return Output(torch.cat([head(embedding) for head in self.heads], 1), [embedding])

    def probabilities(self, logits: Tensor) -> Tensor:
        parts = logits.split(self.schema.sizes, 1)
        return torch.cat([(part / t).softmax(1) for part, t in zip(parts, self.temperature.to(logits.device))], 1)

    @torch.no_grad()
    def extend(self, schema: Schema) -> None:
        """Adds the attributes and classes that `schema` appends, and keeps what the heads know."""
        heads = [_xavier(self.width, size).to(self.temperature.device) for size in schema.sizes]
        for new, old in zip(heads, self.heads):
            for grown, kept in zip(new.parameters(), old.parameters()):
                grown.zero_()[: len(kept)] = kept
        self.temperature = nn.functional.pad(self.temperature, (0, len(heads) - len(self.heads)), value=1.0)
        self.heads = nn.ModuleList(heads)
        self.schema = schema


class SceneNet(nn.Module):
    def __init__(self, architecture: Architecture, schema: Schema, swin: SwinTransformer | None = None) -> None:
        super().__init__()
        swin = swin or empty_swin(architecture)
        self.architecture = architecture
        self.trunk = Trunk(swin)
        self.tip = Tip(architecture, schema, swin)
        widths = [architecture.width << stage for stage in range(3)]
        self.projectors = nn.ModuleList(_projector(width, architecture.projector_width) for width in widths)

    @property
    def schema(self) -> Schema:
        return self.tip.schema

    def forward(self, inputs: Tensor) -> Output:
        """Takes prepared frames, or trunk features that were cached from them."""
        if inputs.is_floating_point():
            return self.tip(inputs)
        features, pooled = self.trunk(inputs)
        logits, last = self.tip(features)
        return Output(logits, [project(x).float() for project, x in zip(self.projectors, pooled)] + last)
