"""A network to a folder and back."""

import hashlib
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ..core.errors import RoadsceneError
from ..core.storage import DamagedError, write_atomic
from . import manifest as files
from .backbone import new_network
from .features import PackedFeatures
from .hub import FOLDER_VARIABLE
from .manifest import Manifest, ModelFolder, Step, Taught
from .network import SceneNet, Tip

_OF_THE_TRUNK = (files.RANGES, files.FAMILIARITY)


class Extras(msgspec.Struct):
    """What a checkpoint carries beside its weights and probes."""

    terms: list[str] = []
    steps: list[Step] = []
    taught: Taught | None = None
    int8_loss: dict[str, float] = {}
    contents: dict[str, bytes] = {}  # by file name
    settling_s: dict[str, float] = {}

    @classmethod
    def of(cls, model: ModelFolder, same_trunk: bool = True) -> "Extras":
        """For a model that is made from this one. What describes the trunk carries over only with the trunk."""
        manifest = model.manifest
        names = [files.TEACHER_HEADS, files.TRAINED_ON, *(_OF_THE_TRUNK if same_trunk else ())]
        contents = {name: model.file(name).read_bytes() for name in names if model.has(name)}
        int8_loss = manifest.int8_loss if same_trunk else {}
        return cls(manifest.terms, manifest.steps, manifest.taught, int8_loss, contents, manifest.settling_s)


def save_weights(module: nn.Module, path: Path) -> None:
    write_atomic(path, save({name: value.cpu().contiguous() for name, value in module.state_dict().items()}))


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, value in sorted(module.state_dict().items()):
        digest.update(value.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def save_checkpoint(network: SceneNet, probes: np.ndarray, out: Path, extras: Extras | None = None) -> ModelFolder:
    parts = _parts(network)
    for name, module in parts.items():
        save_weights(module, out / name)
    return _seal(network, probes, out, extras or Extras(), list(parts))


def load_network(model: ModelFolder) -> SceneNet:
    if model.has(files.CHANGE):
        return _changed_backbone(model).eval()
    _refuse_oversized(model)
    network = SceneNet(model.architecture, model.schema)
    for name, module in _parts(network).items():
        _fill(module, model, name)
    return network.eval()


def load_tip(model: ModelFolder) -> Tip:
    tip = Tip(model.architecture, model.schema)
    _fill(tip, model, files.TIP_WEIGHTS)
    return tip.eval()


def load_probes(model: ModelFolder) -> np.ndarray:
    return PackedFeatures.load(model.file(files.PROBES)).unpack()


def save_as_change(network: SceneNet, probes: np.ndarray, rank: int, out: Path, extras: Extras) -> ModelFolder:
    """A checkpoint small enough to ship: the tip's blocks as a low-rank change to the named backbone."""
    backbone = new_network(network.architecture.name, network.schema)
    digest = weights_digest(backbone.trunk)
    if digest != weights_digest(network.trunk):
        raise RoadsceneError("only a model whose trunk stayed frozen can be stored as a change to its backbone")
    before = backbone.state_dict()
    change: dict[str, Tensor] = {}
    for name, value in network.state_dict().items():
        if name.startswith("tip.blocks.") and value.dim() == 2 and min(value.shape) > 2 * rank:
            left, strength, right = torch.linalg.svd(value - before[name], full_matrices=False)
            left_step, right_step = left[:, :rank].abs().amax(0) / 127, right[:rank].abs().amax(1) / 127
            change[f"{name}:left"] = (left[:, :rank] / left_step).round().to(torch.int8)
            change[f"{name}:right"] = (right[:rank] / right_step[:, None]).round().to(torch.int8)
            change[f"{name}:scale"] = left_step * strength[:rank] * right_step
        elif not name.startswith("trunk."):
            change[name] = value.half()
    write_atomic(out / files.CHANGE, save({name: value.contiguous() for name, value in change.items()}))
    return _seal(network, probes, out, extras, [files.CHANGE], digest)


def _seal(
    network: SceneNet, probes: np.ndarray, out: Path, extras: Extras, weights: list[str], digest: str | None = None
) -> ModelFolder:
    PackedFeatures.pack(probes).save(out / files.PROBES)
    for name, content in extras.contents.items():
        write_atomic(out / name, content)
    manifest = Manifest(
        kind="checkpoint",
        architecture=network.architecture,
        schema=network.schema,
        backbone_digest=digest,
        int8_loss=extras.int8_loss,
        terms=extras.terms,
        steps=extras.steps,
        taught=extras.taught,
        settling_s=extras.settling_s,
    )
    return ModelFolder.seal(out, manifest, [*weights, files.PROBES, *extras.contents])


def _changed_backbone(model: ModelFolder) -> SceneNet:
    name = model.architecture.name
    network = new_network(name, model.schema, projector_width=model.architecture.projector_width)
    if weights_digest(network.trunk) != model.manifest.backbone_digest:
        raise RoadsceneError(f"these are not the {name} weights that the model was made from; check {FOLDER_VARIABLE}")
    change = {key: value.float() for key, value in load_file(model.file(files.CHANGE)).items()}
    for key, value in network.state_dict().items():
        if f"{key}:left" in change:
            value += (change[f"{key}:left"] * change.get(f"{key}:scale", 1)) @ change[f"{key}:right"]
        elif not key.startswith("trunk."):
            value.copy_(change[key])
    return network


def _refuse_oversized(model: ModelFolder) -> None:
    """Before anything is allocated: a manifest cannot describe more weights than its files hold."""
    shape = model.architecture
    stored_bytes = sum(model.file(name).stat().st_size for name in (files.TRUNK_WEIGHTS, files.TIP_WEIGHTS))
    in_blocks = sum(12 * depth * (shape.width << stage) ** 2 for stage, depth in enumerate(shape.depths))
    in_projector = (shape.projector_width or 0) ** 2
    if 4 * (in_blocks + in_projector) > stored_bytes:
        raise DamagedError(f"{model.path / files.MANIFEST} describes a larger model than its files hold")


def _parts(network: SceneNet) -> dict[str, nn.Module]:
    return {
        files.TRUNK_WEIGHTS: network.trunk,
        files.TIP_WEIGHTS: network.tip,
        files.PROJECTOR_WEIGHTS: network.projectors,
    }


def _fill(module: nn.Module, model: ModelFolder, name: str) -> None:
    try:
        module.load_state_dict(load_file(model.file(name)))
    except RuntimeError as error:
        raise DamagedError(f"{model.path / name} does not fit the model that {files.MANIFEST} describes") from error
