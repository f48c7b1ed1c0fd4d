"""Which images of a pool to have labelled. Each selector reads the pool in chunks and returns distinct rows."""

import heapq
import math
from collections.abc import Callable, Iterator

import numpy as np

MAX_TARGETS = 512
SHORTLIST = 8  # budgets' worth of near images that `mixed` chooses among
_CHUNK = 8192
_NEIGHBOURS = 32
_TAKEN = -1  # the gap of an image that has been picked


def stratified(classes: list[np.ndarray], count: int, seed: int) -> np.ndarray:
    """Equation 18: about `count` rows, as many of each class of each attribute as of any other.

    Targets have no labels, so `classes` are the model's guesses, an array for each attribute.
    """
    order = np.random.default_rng(seed).permutation(len(classes[0]))
    strata = [order[own[order] == index] for own in classes for index in np.unique(own)]
    taken: dict[int, None] = {}
    for members in sorted(strata, key=len):
        free = [row for row in members.tolist() if row not in taken]
        taken |= dict.fromkeys(free[: math.ceil(count / len(strata))])
    return np.array(list(taken), int)


def nearest_to_targets(pool: np.ndarray, targets: np.ndarray, budget: int) -> np.ndarray:
    """CAL, equations 20 to 23: closest pairs first.

    A target whose neighbour is taken goes on to its next nearest, and none gets a second image before all have one.
    """
    budget = min(budget, len(pool))
    picked: dict[int, None] = {}
    count = _NEIGHBOURS + 2 * budget // len(targets)
    while len(picked) < budget:
        distances, rows = _neighbours(pool, targets, min(count, len(pool) - len(picked)), list(picked))
        queue = [(0, distances[target, 0], target, 0) for target in range(len(targets))]
        heapq.heapify(queue)
        while queue and len(picked) < budget:
            served, _, target, rank = heapq.heappop(queue)  # the least served target, then the closest pair
            neighbour = int(rows[target, rank])
            if neighbour not in picked:
                picked[neighbour] = None
                served += 1
            if rank + 1 < rows.shape[1]:
                heapq.heappush(queue, (served, distances[target, rank + 1], target, rank + 1))
        count *= 4
    return np.array(list(picked), int)


def core_set(pool: np.ndarray, labelled: np.ndarray, budget: int, weights: np.ndarray | None = None) -> np.ndarray:
    """Greedy k-centre: again and again, the image farthest from all that are labelled or picked.

    Distances only shrink, so the farthest few thousand give exact picks until one falls behind the rest.
    """
    weights = np.ones(len(pool), np.float32) if weights is None else weights
    gaps = np.full(len(pool), np.inf, np.float32)  # from each image to its nearest centre, weighted
    picked = [] if len(labelled) else [int(weights.argmax())]
    new_centres = labelled if len(labelled) else pool[picked]
    while len(picked) < min(budget, len(pool)):
        for rows, distances in _distances(pool, new_centres):
            gaps[rows] = np.minimum(gaps[rows], np.sqrt(distances.min(0)) * weights[rows])
        gaps[picked] = _TAKEN
        shortlist = np.argsort(-gaps, kind="stable")[: _CHUNK + 1]
        largest_gap_outside = float(gaps[shortlist[-1]]) if len(pool) > _CHUNK else 0.0
        chosen = _greedy_centres(
            pool[shortlist], gaps[shortlist], weights[shortlist], budget - len(picked), largest_gap_outside
        )
        picked += shortlist[chosen].tolist()
        new_centres = pool[shortlist[chosen]]
    return np.array(picked, int)


def _greedy_centres(
    points: np.ndarray, gaps: np.ndarray, weights: np.ndarray, most: int, least_gap: float
) -> list[int]:
    points = points.astype(np.float32)
    squared_norms = np.einsum("ij,ij->i", points, points)
    chosen: list[int] = []
    while len(chosen) < most and gaps.max() >= least_gap:
        farthest = int(gaps.argmax())
        chosen.append(farthest)
        squared_distances = squared_norms + squared_norms[farthest] - 2 * (points @ points[farthest])
        gaps = np.minimum(gaps, np.sqrt(np.maximum(squared_distances, 0)) * weights)
        gaps[farthest] = _TAKEN
    return chosen


def near_and_unsure(
    pool: np.ndarray,
    doubt_of: Callable[[np.ndarray], np.ndarray],
    targets: np.ndarray,
    labelled: np.ndarray,
    budget: int,
) -> np.ndarray:
    """Of the images near the targets, those that the model is least sure of and that differ from each other.

    `doubt_of` is asked only about the rows that are near.
    """
    near = nearest_to_targets(pool, targets, max(SHORTLIST * budget, 2 * len(targets)))  # no target goes unserved
    return near[core_set(pool[near], labelled, budget, doubt_of(near) + 1e-6)]


def _distances(pool: np.ndarray, points: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Squared distances [points, chunk], a chunk of the pool at a time."""
    points = points.astype(np.float32)
    norms, doubled = np.einsum("ij,ij->i", points, points)[:, None], -2 * points
    step = max(64, min(_CHUNK, 2048 * _CHUNK // len(points)))
    for start in range(0, len(pool), step):
        chunk = pool[start : start + step].astype(np.float32, copy=False)
        distances = doubled @ chunk.T
        distances += norms
        distances += np.einsum("ij,ij->i", chunk, chunk)
        yield slice(start, start + len(chunk)), np.maximum(distances, 0, out=distances)


def _neighbours(pool: np.ndarray, targets: np.ndarray, count: int, taken: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each target's `count` nearest rows outside `taken`, nearest first, with their squared distances."""
    free = np.ones(len(pool), bool)
    free[taken] = False
    best = np.full((len(targets), count), np.inf, np.float32)
    where = np.zeros(best.shape, int)
    for rows, distances in _distances(pool, targets):
        beats_a_neighbour = (distances < best.max(1, keepdims=True)).any(0)
        useful = np.flatnonzero(beats_a_neighbour & free[rows])
        best = np.concatenate([best, distances[:, useful]], 1)
        where = np.concatenate([where, np.broadcast_to(rows.start + useful, (len(targets), len(useful)))], 1)
        keep = np.argpartition(best, count - 1, 1)[:, :count]
        best, where = np.take_along_axis(best, keep, 1), np.take_along_axis(where, keep, 1)
    order = np.lexsort((where, best), axis=1)
    return np.take_along_axis(best, order, 1), np.take_along_axis(where, order, 1)
