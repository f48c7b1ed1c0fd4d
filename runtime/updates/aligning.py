"""The first step of an update: fitting each camera whose pictures are unfamiliar."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ...models import manifest as files
from ...models.familiarity import pooled
from ...models.features import PackedFeatures
from ...train.adaptation.alignment import FEWEST_FRAMES, MOST_FRAMES, fit_camera, scene_explained_away
from .view import ModelsView

NEWEST_CONSIDERED = 3000  # of each camera's frames


class Aligned(NamedTuple):
    cameras: list[str]
    notes: list[str]  # what was done or left, in sentences


def align_cameras(view: ModelsView, left_alone: Collection[str]) -> Aligned:
    """Changes the view's alignment, so that the steps after it see the frames as the new version will."""
    aligned, familiarity = Aligned([], []), view.tip.familiarity
    for camera in sorted({camera for camera in view.cameras.values() if camera and camera not in left_alone}):
        own = [frame for frame, its_camera in view.cameras.items() if its_camera == camera][-NEWEST_CONSIDERED:]
        if familiarity is None or len(own) < FEWEST_FRAMES:
            continue
        sample = [own[row] for row in np.unique(np.linspace(0, len(own) - 1, MOST_FRAMES).astype(int))]
        features, present = np.array(list(view.unaligned(sample).values())), view.tip.shift_of(camera)
        fit = fit_camera(familiarity, pooled(features), present) if len(features) else None
        if fit is None:
            continue
        probes = PackedFeatures.load(view.factory.file(files.PROBES)).unpack()
        usual, before, after = (view.probabilities(part) for part in (probes, features - present, features - fit.shift))
        if scene := scene_explained_away(view.factory.schema, usual, before, after):
            aligned.notes.append(f"camera {camera} is left as it is, since its frames may be unfamiliar for {scene}")
            continue
        view.tip.alignment[camera] = fit.shift
        aligned.cameras.append(camera)
        aligned.notes.append(
            f"camera {camera} is aligned from {len(features)} frames with no labels, which takes its distance from "
            f"familiar scenes from {fit.distance_before:.2f} to {fit.distance_after:.2f}"
        )
    return aligned
