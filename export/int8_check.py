"""`export --check`: how much accuracy a model loses in each kind of INT8 that this processor uses."""

import logging
from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from ..data.examples import Example, label_matrix
from ..data.images import read_image
from ..data.metrics import accuracies
from ..engines.backend import CPU_NAMES, Backend, LoadedTip
from ..engines.batches import run_on_images
from ..engines.cpu import lacks_vnni
from ..engines.qualification import FUSED_CPU_PAIRS, MAX_INT8_LOSS
from ..engines.timing import runnable
from ..models.manifest import ModelFolder
from ..models.prepare import prepare
from .bundle import measure_ranges, with_int8

log = logging.getLogger(__name__)

FEWEST_CHECK_LABELS = 100  # for each attribute
_RANGE_IMAGES = 64


def qualify_int8(bundle: ModelFolder, examples: list[Example]) -> ModelFolder:
    counts = (label_matrix(examples, bundle.schema) >= 0).sum(0)
    if thin := [name for name, count in zip(bundle.schema.attributes, counts) if count < FEWEST_CHECK_LABELS]:
        log.warning("INT8 was not checked: --check has under %d labels for %s", FEWEST_CHECK_LABELS, ", ".join(thin))
        return bundle
    fitting = [example for example in examples if example.split != "test"] or examples
    rows = np.random.default_rng(0).permutation(len(fitting))[:_RANGE_IMAGES]
    sample = (prepare(read_image(fitting[row].path), bundle.architecture.size) for row in rows)
    return with_missing_checks(with_int8(bundle, measure_ranges(bundle, sample), {}), examples)


def with_missing_checks(bundle: ModelFolder, examples: list[Example]) -> ModelFolder:
    """For a bundle that has its ranges. A check that it has had stands."""
    paths, labels = [example.path for example in examples], label_matrix(examples, bundle.schema)

    def accuracy(backend: Backend, tip: LoadedTip) -> np.ndarray:
        probs = run_on_images(tip.probabilities, paths, bundle.architecture.size, str(backend))
        return np.array(list(accuracies(bundle.schema, probs, labels).values()))

    exact = accuracy(*next(runnable(_as_if_passed(bundle, []), CPU_NAMES)))
    losses = dict(bundle.manifest.int8_loss)
    backends_by_check = {name: name for name in CPU_NAMES} | ({FUSED_CPU_PAIRS: "fused_cpu"} if lacks_vnni() else {})
    for check, name in backends_by_check.items():
        if check in losses:
            continue
        for backend, tip in runnable(_as_if_passed(bundle, {check, name}), [name]):
            if backend.precision == "int8":  # or else this processor has no use for it, and cannot qualify it
                losses[check] = round(100 * float((exact - accuracy(backend, tip)).max(initial=0)), 3)
                _report(check, losses[check], len(paths))
    return _with_losses(bundle, losses)


def _as_if_passed(bundle: ModelFolder, checks: Collection[str]) -> ModelFolder:
    """Those alone, so that a back end on trial does not go by another's check."""
    return _with_losses(bundle, dict.fromkeys(checks, 0.0))


def _with_losses(bundle: ModelFolder, losses: dict[str, float]) -> ModelFolder:
    return ModelFolder.seal(bundle.path, replace(bundle.manifest, int8_loss=losses), [])


def _report(check: str, loss: float, images: int) -> None:
    verdict = "qualified" if loss <= MAX_INT8_LOSS else f"over the limit of {MAX_INT8_LOSS}, so it is not used"
    log.info("INT8 on %s loses at most %.2f points on %d images: %s", check, loss, images, verdict)
