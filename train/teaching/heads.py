"""The teacher's heads: a linear layer on its embeddings, which starts from the words and is moved by real labels.

Words rank pictures well and put the threshold anywhere. So labels alone set each class's bias, and the more of them
there are, the more they also turn its direction.
"""

from typing import NamedTuple

import numpy as np
import torch
from safetensors.numpy import load, save
from torch import Tensor
from torch.nn import functional

from ...models import manifest as files
from ...models.manifest import ModelFolder
from ...models.schema import NO_LABEL, Schema
from ..loop import minimise

WORD_SCALE, WORD_SCALE_SPREAD = 100.0, 30.0  # logits for each unit of cosine, before any label
WEIGHT_SPREADS = (3.0, 6.0, 12.0)  # of the prior on each weight's move away from the words
MANY_LABELS = 200  # enough to choose among those
BIAS_SPREAD = 10.0
_SHARE_ROUNDS = 30


class Head(NamedTuple):
    weight: np.ndarray  # [width, classes]
    bias: np.ndarray
    shares: np.ndarray  # of the classes, among the pictures that it was fitted for

    def probabilities(self, embeddings: np.ndarray) -> np.ndarray:
        logits = embeddings @ self.weight + self.bias
        shares = np.exp(logits - logits.max(1, keepdims=True))
        return shares / shares.sum(1, keepdims=True)


Heads = dict[str, Head]  # by attribute


def head_from_words(pool: np.ndarray, descriptions: np.ndarray) -> Head:
    """With no label, it can only take every class to be as near to the pool's mean picture as any other."""
    weight = WORD_SCALE * descriptions.T
    return Head(weight, -pool.mean(0) @ weight, np.full(len(descriptions), 1 / len(descriptions)))


def fit_head(pool: np.ndarray, labels: np.ndarray, descriptions: np.ndarray, shortlisted: bool = False) -> Head:
    """`labels` has an entry for each embedding of the pool. `descriptions` is [classes, width], zero without words."""
    is_labelled, centre = labels != NO_LABEL, pool.mean(0)
    x, truth = torch.from_numpy(pool[is_labelled] - centre), torch.from_numpy(labels[is_labelled])
    words = torch.from_numpy(descriptions.T.astype(np.float32))

    def surprise_when_held_out(spread: float) -> float:
        is_held_out = torch.arange(len(x)) % 4 == 0
        weight, bias = _most_likely(x[~is_held_out], truth[~is_held_out], words, spread)
        return float(functional.cross_entropy(x[is_held_out] @ weight + bias, truth[is_held_out]))

    spread = min(WEIGHT_SPREADS, key=surprise_when_held_out) if len(x) >= MANY_LABELS else WEIGHT_SPREADS[1]
    weight, bias = (part.numpy() for part in _most_likely(x, truth, words, spread))
    counts = np.bincount(labels[is_labelled], minlength=len(descriptions)) + 0.5
    head = Head(weight, bias - centre @ weight, counts / counts.sum())
    if not shortlisted:
        # A few images that a user picked for each class make the rare ones look common, which raises false alarms.
        # A large set is seldom picked so strictly. The teacher's picks go by the picture alone, and need nothing.
        correction = with_shares_of(head, pool[~is_labelled], counts).bias - head.bias
        head = head._replace(bias=head.bias + correction * (0.5 if len(x) >= MANY_LABELS else 1))
    return head._replace(shares=head.probabilities(pool).mean(0))


def _most_likely(x: Tensor, truth: Tensor, words: Tensor, spread: float) -> tuple[Tensor, Tensor]:
    """The weight and the bias. Each unknown is in units of its prior's spread."""
    scale, move, shift = (torch.zeros(shape, requires_grad=True) for shape in ((), words.shape, words.shape[1]))

    def weight() -> Tensor:
        return (WORD_SCALE + WORD_SCALE_SPREAD * scale) * words + spread * move

    def loss() -> Tensor:
        surprise = functional.cross_entropy(x @ weight() + BIAS_SPREAD * shift, truth, reduction="sum")
        return surprise + (scale.square() + move.square().sum() + shift.square().sum()) / 2

    minimise(loss, [scale, move, shift])
    return weight().detach(), BIAS_SPREAD * shift.detach()


def with_shares_of(head: Head, unlabelled: np.ndarray, known_counts: np.ndarray | float = 0.5) -> Head:
    """For pictures among which the classes have other shares, found by expectation-maximisation (Saerens et al.)."""
    probs, shares = head.probabilities(unlabelled), head.shares
    for _ in range(_SHARE_ROUNDS):
        weighted = probs * (shares / head.shares)
        expected = known_counts + (weighted / weighted.sum(1, keepdims=True)).sum(0)
        shares = expected / expected.sum()
    return Head(head.weight, (head.bias + np.log(shares / head.shares)).astype(np.float32), shares)


def probabilities(heads: Heads, embeddings: np.ndarray) -> np.ndarray:
    return np.hstack([head.probabilities(embeddings) for head in heads.values()])


def heads_as_file(heads: Heads) -> bytes:
    return save({name: np.ascontiguousarray(np.vstack(head), np.float32) for name, head in heads.items()})


def heads_of(model: ModelFolder) -> tuple[Schema, Heads]:
    """Empty for a model that was never taught."""
    if model.manifest.taught is None:
        return Schema({}), {}
    stored = load(model.file(files.TEACHER_HEADS).read_bytes())
    schema = model.manifest.taught.schema
    return schema, {name: Head(stored[name][:-2], *stored[name][-2:]) for name in schema.attributes}
