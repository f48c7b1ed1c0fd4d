"""Probes: averaged trunk features that stand for the training data, with no image and no label in them."""

import numpy as np
import torch

from ..models.network import SceneNet
from . import machine
from .inputs import InMemory, Inputs
from .loop import predict

PROBES = 192
MEMBERS = 8
PER_CLASS = 2
_MOST_IMAGES = 2000


def make_probes(
    network: SceneNet, inputs: Inputs, labels: np.ndarray, inherited: np.ndarray | None = None
) -> np.ndarray:
    """Each averages the images nearest to a cluster's centre. Every class gets some, however rare it is.

    `inherited` probes, of an earlier model on the same trunk, keep their share, so its knowledge stays guarded.
    """
    from sklearn.cluster import KMeans

    random = np.random.default_rng(0)
    order = random.permutation(len(inputs))
    classes = [order[column[order] == c] for column in labels.T for c in np.unique(column[column >= 0])]
    rows = np.unique(np.concatenate([order[:_MOST_IMAGES], *(members[: 2 * MEMBERS] for members in classes)]))
    loaded = [inputs.load(int(row), None) for row in rows]
    embeddings = predict(network, InMemory(loaded)).embeddings.numpy()

    def clusters(among: np.ndarray, count: int) -> list[np.ndarray]:
        count = max(1, min(count, len(np.unique(embeddings[among], axis=0)) // 2))
        distances = KMeans(count, random_state=0).fit_transform(embeddings[among])
        return list(among[distances.argsort(0)[:MEMBERS].T])

    room = PROBES if inherited is None else min(PROBES, max(PROBES - len(inherited), len(inputs) // 32))
    groups = [group for members in classes for group in clusters(np.flatnonzero(np.isin(rows, members)), PER_CLASS)]
    groups += clusters(np.arange(len(rows)), room - len(groups))
    probes = np.stack([_mean_features(network, np.stack([loaded[i] for i in group])) for group in groups])
    if inherited is None:
        return probes
    return np.concatenate([probes, random.permutation(inherited)[: max(PROBES - len(probes), 0)]])


def _mean_features(network: SceneNet, members: np.ndarray) -> np.ndarray:
    batch = torch.from_numpy(members).to(machine.device())
    if not batch.is_floating_point():
        with torch.inference_mode(), machine.mixed_precision():
            batch = network.trunk(batch)[0]
    return batch.float().mean(0).cpu().numpy()
