"""Probes: averaged trunk features that stand for the training data, with no image and no label in them."""

import numpy as np
import torch

from ..models.network import SceneNet
from ..models.schema import NO_LABEL
from . import machine
from .inputs import IMAGE_BATCH, InMemory, Inputs, batches, in_batches
from .loop import predict

PROBES = 192
MEMBERS = 8
PER_CLASS = 2
_MOST_IMAGES = 2000
_IMAGES_PER_PROBE = 32  # for a refined model's share of the probes


def make_probes(
    network: SceneNet, inputs: Inputs, labels: np.ndarray, inherited: np.ndarray | None = None
) -> np.ndarray:
    """Each averages the images nearest to a cluster's centre. Every class gets some, however rare it is.

    `inherited` probes, of an earlier model on the same trunk, keep their share, so its knowledge stays guarded.
    """
    from sklearn.cluster import KMeans

    random = np.random.default_rng(0)
    order = random.permutation(len(inputs))
    rows_by_class = []
    for column in labels.T:
        for class_index in np.unique(column[column != NO_LABEL]):
            rows_by_class.append(order[column[order] == class_index])
    some_of_each_class = [members[: 2 * MEMBERS] for members in rows_by_class]
    rows = np.unique(np.concatenate([order[:_MOST_IMAGES], *some_of_each_class]))
    loaded = [inputs.load(int(row), None) for row in rows]
    embeddings = predict(network, InMemory(loaded)).embeddings.numpy()

    def clusters(among: np.ndarray, count: int) -> list[np.ndarray]:
        """The members nearest to each centre, as indices into `loaded`."""
        distinct = len(np.unique(embeddings[among], axis=0))
        distances = KMeans(max(1, min(count, distinct // 2)), random_state=0).fit_transform(embeddings[among])
        nearest = distances.argsort(0)[:MEMBERS].T  # [clusters, members]
        return list(among[nearest])

    room = PROBES
    if inherited is not None:
        room = min(PROBES, max(PROBES - len(inherited), len(inputs) // _IMAGES_PER_PROBE))
    groups = []
    for members in rows_by_class:
        groups += clusters(np.flatnonzero(np.isin(rows, members)), PER_CLASS)
    groups += clusters(np.arange(len(rows)), room - len(groups))
    probes = np.stack([_mean_features(network, np.stack([loaded[index] for index in group])) for group in groups])
    if inherited is None:
        return probes
    return np.concatenate([probes, random.permutation(inherited)[: max(PROBES - len(probes), 0)]])


def pooled_features(network: SceneNet, inputs: Inputs, most: int) -> np.ndarray:
    """Of all the images, or of a sample."""
    rows = np.random.default_rng(0).permutation(len(inputs))[:most]
    plan = in_batches(rows, IMAGE_BATCH[machine.device().type])
    parts = [trunk_features(network, batch).mean(1).cpu().numpy() for _, batch in batches(inputs, plan, None)]
    return np.concatenate(parts) if parts else np.zeros((0, network.architecture.feature_shape[1]), np.float32)


def _mean_features(network: SceneNet, members: np.ndarray) -> np.ndarray:
    return trunk_features(network, members).mean(0).cpu().numpy()


def trunk_features(network: SceneNet, inputs: np.ndarray | torch.Tensor) -> torch.Tensor:
    """From prepared frames, or from features that were cached."""
    batch = torch.as_tensor(inputs, device=machine.device())
    if not batch.is_floating_point():
        with torch.no_grad(), machine.mixed_precision():
            batch = network.trunk.eval().to(batch.device)(batch)[0]
    return batch.float()
