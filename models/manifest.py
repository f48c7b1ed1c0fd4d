"""The folder format of checkpoints and bundles. A bundle is a checkpoint with its ONNX graphs beside it."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ..core.errors import RoadsceneError
from ..core.storage import DamagedError, fingerprint, read_record, sha256_of, write_record
from ..core.text import MAX_NAME_LENGTH
from .schema import Schema, canonical

FORMAT = 2
MANIFEST = "model.json"
STARTERS = {"starter": Path(__file__).with_name("starter"), "starter-b": Path(__file__).with_name("starter_b")}

TRUNK_WEIGHTS = "trunk.safetensors"
TIP_WEIGHTS = "tip.safetensors"
PROJECTOR_WEIGHTS = "projectors.safetensors"
CHANGE = "change.safetensors"
PROBES = "probes.safetensors"
RANGES = "ranges.safetensors"
RETENTION = "retention.safetensors"
TEACHER_HEADS = "teacher_heads.safetensors"
TEACHER = "teacher.safetensors"
FAMILIARITY = "familiarity.safetensors"
ALIGNMENT = "alignment.safetensors"
AVERAGES = "averages.safetensors"
REMEMBERED = "remembered.safetensors"
TRAINED_ON = "trained_on.safetensors"
REFERENCE = "reference.safetensors"
TRUNK_GRAPH = "trunk.onnx"
TRUNK_INT8_GRAPH = "trunk.int8.onnx"
TIP_GRAPH = "tip.onnx"

_FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.]*\Z")]
_Size = Annotated[int, msgspec.Meta(ge=1, le=8192)]


class Architecture(msgspec.Struct, frozen=True):
    name: str
    size: Annotated[int, msgspec.Meta(ge=32, le=1024)]  # of the square input, in pixels
    window: _Size
    width: _Size  # of stage I
    depths: tuple[_Size, _Size, _Size, _Size]
    heads: tuple[_Size, _Size, _Size, _Size]
    projector_width: _Size | None = None  # None is the paper's: twice each stage's width

    def __post_init__(self) -> None:
        sides = [self.size // 4 >> stage for stage in range(4)]
        tiled = self.size % 32 == 0 and all(side % min(self.window, side) == 0 for side in sides)
        if not tiled or any((self.width << stage) % heads for stage, heads in enumerate(self.heads)):
            raise ValueError("its size, window, width and heads do not make a Swin")

    @property
    def feature_shape(self) -> tuple[int, int]:
        """Tokens and channels between trunk and tip."""
        return (self.size // 32) ** 2, 8 * self.width

    @property
    def feature_bytes(self) -> int:
        """Of one frame's features, in FP16."""
        tokens, channels = self.feature_shape
        return 2 * tokens * channels


class Step(msgspec.Struct, frozen=True):
    """One run of a trainer, in the making of a model."""

    command: str
    start: str  # the backbone's name, or the identity of the model that it went on from
    data: list[str]  # the names of the tables and folders, without their paths
    labels: dict[str, int]  # how many real labels each attribute had
    model_labelled: dict[str, int] = {}  # and how many of the teacher's


class Taught(msgspec.Struct, frozen=True):
    """With the teacher's heads, all that it needs to label for this model again."""

    teacher: str
    words: dict[str, dict[str, list[str]]]  # descriptions by attribute and class
    schema: Schema  # of its heads: the attributes that it can label


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["checkpoint", "bundle", "tip"]
    architecture: Architecture
    schema: Schema
    files: dict[_FileName, str] = {}  # SHA-256 by name
    backbone_digest: str | None = None  # set where the weights are a change to the named backbone
    int8_loss: dict[str, float] = {}  # by check: most points of accuracy lost on any attribute
    origin: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{8,}\Z")] | None = None  # identity of its checkpoint
    terms: list[str] = []  # of the data that it, and the models that it came from, learned from
    steps: list[Step] = []  # oldest first
    taught: Taught | None = None
    settling_s: dict[str, Annotated[float, msgspec.Meta(ge=0, le=3600)]] = {}  # for attributes that change slowly
    release: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] | None = None  # a name for people

    def __post_init__(self) -> None:
        has_classes = min(self.schema.sizes, default=0) >= 1
        has_plain_names = all(name and name == canonical(name) for name in self.schema.attributes)
        if not (has_classes and has_plain_names):
            raise ValueError("its schema needs attributes with plain names, and classes")


class ModelFolder:
    """A checkpoint, a bundle or an updated tip on disk. Each file is checked as it is asked for."""

    def __init__(self, path: Path) -> None:
        if not (path / MANIFEST).is_file():
            raise DamagedError(f"{path} has no {MANIFEST}; give `starter`, a checkpoint folder or a bundle folder")
        self.path = path
        self.manifest = read_record(path / MANIFEST, Manifest, FORMAT)
        self.schema = self.manifest.schema
        self.architecture = self.manifest.architecture
        self._verified: set[str] = set()

    @classmethod
    def named(cls, model: str | Path) -> "ModelFolder":
        return cls(STARTERS.get(model, Path(model)) if isinstance(model, str) else model)

    @classmethod
    def seal(cls, path: Path, manifest: Manifest, names: list[str]) -> "ModelFolder":
        """Writes the manifest, last, over files that are already in place."""
        files = manifest.files | {name: sha256_of(path / name) for name in names}
        write_record(path / MANIFEST, msgspec.structs.replace(manifest, files=files))
        return cls(path)

    @property
    def identity(self) -> str:
        """The same for a checkpoint and every bundle made from it, wherever they lie."""
        weights = [self.manifest.files.get(name) for name in (TRUNK_WEIGHTS, TIP_WEIGHTS, CHANGE)]
        return self.manifest.origin or fingerprint(weights, self.schema)

    @property
    def starter_name(self) -> str | None:
        return next((name for name, path in STARTERS.items() if path == self.path), None)

    def has(self, name: str) -> bool:
        return name in self.manifest.files

    def file(self, name: str) -> Path:
        path = self.path / name
        if name not in self._verified:
            if not self.has(name):
                raise DamagedError(f"{self.path / MANIFEST} lists no {name}; export the model again")
            if path.is_symlink():
                raise DamagedError(f"{path} is a link, which could lead outside the model; copy the file in its place")
            if not path.is_file() or sha256_of(path) != self.manifest.files[name]:
                raise DamagedError(f"{path} is missing or fails its checksum; restore it or export the model again")
            self._verified.add(name)
        return path

    def verified(self) -> "ModelFolder":
        for name in self.manifest.files:
            self.file(name)
        return self


def refuse_occupied(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise RoadsceneError(f"{out} already holds files; choose another --out, or remove it first")
