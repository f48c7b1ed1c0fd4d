"""What a network is fed: frames from image files, or trunk features cached from them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..core.progress import track
from ..core.storage import fingerprint
from ..data.images import read_image
from ..models.checkpoint import weights_digest
from ..models.network import SceneNet
from ..models.prepare import prepare
from . import machine

MAX_ROTATION_DEGREES = 8
SMALLEST_CROP = 0.75  # of each side
IMAGE_BATCH = {"cpu": 8, "cuda": 64}


class Inputs(Protocol):
    def __len__(self) -> int: ...

    def load(self, row: int, seed: int | None) -> np.ndarray:
        """A seed asks for an augmented view."""
        ...


def augmented(image: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """A crop and a rotation. Colour is left alone: it is what tells the time of day and the weather."""
    sides = np.array(image.shape[:2])
    height, width = np.maximum(sides * random.uniform(SMALLEST_CROP, 1, 2), 1).astype(int)
    top, left = random.integers(sides - (height, width) + 1)
    frame = prepare(image[top : top + height, left : left + width], size)
    turn = cv2.getRotationMatrix2D((size / 2, size / 2), random.uniform(-1, 1) * MAX_ROTATION_DEGREES, 1)
    return cv2.warpAffine(frame, turn, (size, size), borderMode=cv2.BORDER_REFLECT)


class ImageFiles:
    def __init__(self, paths: Sequence[Path], size: int, augment: bool = False) -> None:
        self.paths, self.size, self.augment = paths, size, augment

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, row: int, seed: int | None) -> np.ndarray:
        path = self.paths[row]
        if seed is None or not self.augment:
            return prepare(read_image(path), self.size)
        return augmented(read_image(path), self.size, np.random.default_rng([seed, *os.fsencode(path.name)]))


class FeatureFiles:
    def __init__(self, files: Sequence[Sequence[Path]], shape: tuple[int, int]) -> None:
        self.files, self.shape = files, shape  # by row, then by view; view 0 is not augmented

    def __len__(self) -> int:
        return len(self.files)

    def load(self, row: int, seed: int | None) -> np.ndarray:
        views = self.files[row]
        return np.fromfile(views[0 if seed is None else (seed + row) % len(views)], np.float16).reshape(self.shape)


class InMemory:
    def __init__(self, arrays: Sequence[np.ndarray] | np.ndarray) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.arrays)

    def load(self, row: int, seed: int | None) -> np.ndarray:
        return self.arrays[row]


class FeatureCache:
    """Runs a frozen trunk once for each image and view, and keeps the result in a folder."""

    def __init__(self, network: SceneNet, folder: Path) -> None:
        self.network = network
        self.folder = folder / weights_digest(network.trunk)[:16]
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)

    def __call__(self, paths: Sequence[Path], views: int = 0) -> FeatureFiles:
        shape = self.network.architecture.feature_shape
        files = [[self._file(path, view) for view in range(views + 1)] for path in paths]
        for view in range(views + 1):
            missing = [row for row, file in enumerate(files) if not self._whole(file[view], shape)]
            machine.wait_for_all()  # so that all see the same files missing
            frames = ImageFiles(paths, self.network.architecture.size, augment=True)
            plan = in_batches(missing[machine.rank() :: machine.processes()], IMAGE_BATCH[machine.device().type])
            for rows, batch in track(batches(frames, plan, view or None), len(plan), "trunk features"):
                with torch.inference_mode(), machine.mixed_precision():
                    features = self.network.trunk.eval().to(batch.device)(batch)[0]
                for row, array in zip(rows, features.half().cpu().numpy()):
                    array.tofile(files[row][view])
            machine.wait_for_all()
        return FeatureFiles(files, shape)

    def _file(self, path: Path, view: int) -> Path:
        stat = path.stat()
        return self.folder / fingerprint(path, stat.st_size, stat.st_mtime_ns, view)

    @staticmethod
    def _whole(file: Path, shape: tuple[int, int]) -> bool:
        return file.exists() and file.stat().st_size == 2 * shape[0] * shape[1]


def in_batches(rows: Sequence[int] | np.ndarray, size: int) -> list[np.ndarray]:
    """Near-equal batches, so that none is tiny."""
    return np.array_split(np.asarray(rows), -(-len(rows) // size)) if len(rows) else []


class _Planned(Dataset[Tensor]):
    def __init__(self, inputs: Inputs, plan: Sequence[np.ndarray], seed: int | None) -> None:
        self.inputs, self.plan, self.seed = inputs, plan, seed

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(np.stack([self.inputs.load(int(row), self.seed) for row in self.plan[index]]))


def batches(inputs: Inputs, plan: Sequence[np.ndarray], seed: int | None) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each batch's rows, and its inputs on the device. Workers load ahead only where a GPU would wait."""
    on_gpu = machine.device().type == "cuda"
    workers = min(8, os.cpu_count() or 1, len(plan)) if on_gpu and not isinstance(inputs, InMemory) else 0
    loader = DataLoader(
        _Planned(inputs, plan, seed),
        batch_size=None,
        num_workers=workers,
        pin_memory=on_gpu,
        multiprocessing_context="fork" if workers else None,  # with Python 3.14's default, each would import torch anew
    )
    for rows, batch in zip(plan, loader):
        yield rows, batch.to(machine.device(), non_blocking=True)
