"""The teacher's embeddings of pictures and of sentences. Each is computed once, and kept in the user's cache."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from ...core.errors import RoadsceneError
from ...core.progress import track
from ...core.storage import fingerprint, sha256_of
from ...engines.cache import cache_folder
from ...models.siglip import ImageTower, weights_file
from .. import machine
from ..inputs import IMAGE_BATCH, ImageFiles, Inputs, batches, in_batches

TEMPLATES = ("a dashcam photo of {}.", "a photo taken from a car, of {}.")
_SENTENCE_TOKENS = 64  # SigLIP was trained on sentences padded to this length
_SENTENCES_TOGETHER = 16

Embed = Callable[[list[int]], Iterator[np.ndarray]]  # from some rows, to the embedding of each in turn


class Teacher:
    """`name` is a SigLIP's name on the hub, or a folder of its files."""

    def __init__(self, name: str) -> None:
        self.name, self.weights = name, weights_file(name)
        if not self.weights.is_file():
            raise RoadsceneError(f"the teacher's folder {name} holds no {self.weights.name}")
        identity = fingerprint(self.weights.resolve(), self.weights.stat().st_size)
        self._cache = cache_folder() / "teacher" / identity[:16]

    def see(self, paths: Sequence[Path]) -> np.ndarray:
        """Embeddings of image files, [images, width]."""

        def embed(rows: list[int]) -> Iterator[np.ndarray]:
            return embed_frames(self._tower, ImageFiles([paths[row] for row in rows], self._tower.size))

        return self._cached([sha256_of(path) for path in paths], embed)

    def read(self, descriptions: Sequence[Sequence[str]]) -> np.ndarray:
        """One embedding for each list of descriptions: the mean over them, each in every template."""
        sentences = [template.format(text) for texts in descriptions for text in texts for template in TEMPLATES]

        def embed(rows: list[int]) -> Iterator[np.ndarray]:
            return self._embed_sentences([sentences[row] for row in rows])

        embeddings = self._cached([fingerprint(sentence) for sentence in sentences], embed)
        ends = np.cumsum([len(texts) * len(TEMPLATES) for texts in descriptions])
        means = np.stack([part.mean(0) for part in np.split(embeddings, ends[:-1])])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    @cached_property
    def _tower(self) -> ImageTower:
        return ImageTower(self.weights)

    def _embed_sentences(self, sentences: list[str]) -> Iterator[np.ndarray]:
        import transformers

        transformers.logging.set_verbosity_error()  # it would list every weight of the image half as unused
        transformers.logging.disable_progress_bar()
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
            model = transformers.SiglipTextModel.from_pretrained(self.name, use_kernels=False)
        except (OSError, ValueError) as error:
            raise RoadsceneError(
                f"cannot load the teacher {self.name}: {' '.join(str(error).split())[:200]}"
            ) from error
        for start in range(0, len(sentences), _SENTENCES_TOGETHER):
            some = sentences[start : start + _SENTENCES_TOGETHER]
            tokens = tokenizer(some, padding="max_length", max_length=_SENTENCE_TOKENS, truncation=True)["input_ids"]
            with torch.no_grad():
                embeddings = model(input_ids=torch.tensor(tokens)).pooler_output
            yield from torch.nn.functional.normalize(embeddings, dim=1).numpy()

    def _cached(self, keys: list[str], embed: Embed) -> np.ndarray:
        self._cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        found = {key: self._recall(key) for key in keys}
        missing = list({key: row for row, key in enumerate(keys) if found[key] is None}.values())
        for row, embedding in zip(missing, embed(missing) if missing else ()):
            found[keys[row]] = rounded = embedding.astype(np.float16)
            rounded.tofile(self._cache / keys[row])
        return np.array([found[key] for key in keys], np.float32)

    def _recall(self, key: str) -> np.ndarray | None:
        """Every embedding has length one, so a file that was cut short or zeroed shows."""
        if not (self._cache / key).is_file():
            return None
        embedding = np.fromfile(self._cache / key, np.float16)
        return embedding if abs(np.linalg.norm(embedding.astype(np.float32)) - 1) < 0.002 else None


def embed_frames(tower: ImageTower, frames: Inputs) -> Iterator[np.ndarray]:
    plan = in_batches(np.arange(len(frames)), IMAGE_BATCH[machine.device().type])
    tower.to(machine.device())
    for _, batch in track(batches(frames, plan, None), len(plan), "the teacher looks"):
        with torch.no_grad(), machine.mixed_precision():
            embeddings = tower(batch)
        yield from embeddings.cpu().numpy()
