"""`roadscene export`: a bundle, qualified and timed on this machine's back ends."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ..core.errors import RoadsceneError
from ..core.storage import atomic
from ..data.examples import Example, label_matrix, labelled_for, merged, read_for
from ..data.images import read_image
from ..data.metrics import accuracies
from ..engines.backend import CPU_NAMES, Backend, LoadedTip
from ..engines.batches import run_on_images
from ..engines.choice import open_backend
from ..engines.qualification import MAX_INT8_LOSS
from ..engines.timing import rank_backends, runnable
from ..models import manifest as files
from ..models.checkpoint import Extras
from ..models.features import PackedFeatures
from ..models.manifest import ModelFolder
from ..models.prepare import prepare
from ..models.trained_on import image_keys, trained_on
from .bundle import measure_ranges, with_int8, write_bundle
from .release import Release

log = logging.getLogger(__name__)

FEWEST_CHECK_LABELS = 100  # for each attribute
MAX_RETENTION_IMAGES = 10_000
_RANGE_IMAGES = 64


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
            bundle = _qualify_int8(bundle, checks)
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


def _qualify_int8(bundle: ModelFolder, examples: list[Example]) -> ModelFolder:
    schema, size = bundle.schema, bundle.architecture.size
    paths, labels = [example.path for example in examples], label_matrix(examples, schema)
    if thin := [name for name, count in zip(schema.attributes, (labels >= 0).sum(0)) if count < FEWEST_CHECK_LABELS]:
        log.warning("INT8 was not checked: --check has under %d labels for %s", FEWEST_CHECK_LABELS, ", ".join(thin))
        return bundle

    def accuracy(backend: Backend, tip: LoadedTip) -> np.ndarray:
        probs = run_on_images(tip.probabilities, paths, size, str(backend))
        return np.array(list(accuracies(schema, probs, labels).values()))

    fitting = [example.path for example in examples if example.split != "test"] or paths
    rows = np.random.default_rng(0).permutation(len(fitting))[:_RANGE_IMAGES]
    sample = (prepare(read_image(fitting[row]), size) for row in rows)
    bundle = with_int8(bundle, measure_ranges(bundle, sample), {})
    exact = accuracy(*next(runnable(bundle, CPU_NAMES)))

    def on_trial() -> Iterator[tuple[Backend, LoadedTip]]:
        """Each as if it alone had qualified, so that none goes by another's check."""
        for name in CPU_NAMES:
            manifest = replace(bundle.manifest, int8_loss={name: 0.0})
            yield from runnable(ModelFolder.seal(bundle.path, manifest, []), [name])

    losses = {}
    for backend, tip in on_trial():
        if backend.precision != "int8":  # this processor has no use for it, so nothing here can qualify it
            continue
        losses[backend.name] = loss = round(100 * float((exact - accuracy(backend, tip)).max()), 3)
        verdict = "qualified" if loss <= MAX_INT8_LOSS else f"over the limit of {MAX_INT8_LOSS}, so it is not used"
        log.info("INT8 on %s loses at most %.2f points on %d images: %s", backend.name, loss, len(paths), verdict)
    return ModelFolder.seal(bundle.path, replace(bundle.manifest, int8_loss=losses), [])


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
