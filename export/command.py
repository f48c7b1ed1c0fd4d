"""`roadscene export`: a bundle, qualified and timed on this machine's back ends."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ..core.errors import RoadsceneError
from ..core.storage import atomic
from ..data.examples import Example, label_matrix, labelled_for, merged, read_for
from ..engines.batches import run_on_images
from ..engines.choice import open_backend
from ..engines.timing import rank_backends
from ..models import manifest as files
from ..models.checkpoint import Extras
from ..models.features import PackedFeatures
from ..models.manifest import ModelFolder
from ..models.trained_on import image_keys, trained_on
from .bundle import write_bundle
from .int8_check import qualify_int8
from .release import Release

log = logging.getLogger(__name__)

MAX_RETENTION_IMAGES = 10_000


def export(
    model: ModelFolder,
    out: Path,
    retention: Sequence[Path] = (),
    check: Sequence[Path] = (),
    add_teacher: Callable[[list[Example]], Extras] | None = None,
    release: Release | None = None,
) -> None:
    """`add_teacher` is given the retention set."""
    kept, checks = _every_row(model, retention), _every_row(model, check)
    if len(kept) > MAX_RETENTION_IMAGES:
        raise RoadsceneError(f"a retention set holds at most {MAX_RETENTION_IMAGES} images; give a sample")
    extras = add_teacher(kept) if add_teacher else None
    with atomic(out.resolve()) as partial:
        bundle = write_bundle(model, partial, extras)
        if checks:
            bundle = qualify_int8(bundle, checks)
        if kept:
            _add_retention(bundle, kept)
        rank_backends(bundle)
        if release:
            release.stamp(bundle.path)
    log.info("wrote the bundle %s", out)
    for terms in model.manifest.terms:
        log.info("its terms: %s", terms)


def _every_row(model: ModelFolder, data: Sequence[Path]) -> list[Example]:
    examples = []
    for path in data:
        examples += labelled_for(model.schema, read_for(model.schema, path), path)
    return merged(examples)


def _add_retention(bundle: ModelFolder, examples: list[Example]) -> None:
    backend, _ = open_backend("auto", bundle)

    def features_of(frames: np.ndarray) -> np.ndarray:
        return backend.trunk(frames).astype(np.float16)

    paths = [example.path for example in examples]
    features = run_on_images(features_of, paths, bundle.architecture.size, "retention set")
    keys = image_keys(paths)
    was_trained_on = np.isin(keys, trained_on(bundle))
    if was_trained_on.any():
        log.warning(
            "the model trained on %d of the %d retention images. Those would hide what an update forgets, so they will "
            "be rehearsed and never scored; give images that it has not seen",
            was_trained_on.sum(),
            len(keys),
        )
    packed = PackedFeatures.pack(features, label_matrix(examples, bundle.schema))
    packed._replace(keys=np.where(was_trained_on, -1, keys)).save(bundle.path / files.RETENTION)
    ModelFolder.seal(bundle.path, bundle.manifest, [files.RETENTION])
