"""What each head has learned, beside what it would score by always giving the commonest class."""

import math
from typing import NamedTuple

import numpy as np

from ..data.metrics import by_attribute
from ..models.schema import Schema


class HeadScore(NamedTuple):
    attribute: str
    images: int
    accuracy: float
    commonest_class: str
    commonest_share: float
    classes: int  # that the labels hold
    mean_recall: float
    recall_error: float  # its standard error

    @property
    def has_learned(self) -> bool:
        """Any guess that ignores the picture has a mean recall of one over the number of classes."""
        return self.mean_recall - self.recall_error > 1 / self.classes

    def __str__(self) -> str:
        if self.classes < 2:
            return f"{self.attribute} cannot be judged: all {self.images} validation images are {self.commonest_class}"
        figures = (
            f"mean recall {self.mean_recall:.1%} and accuracy {self.accuracy:.1%} on {self.images} images; always "
            f"saying {self.commonest_class} scores {1 / self.classes:.1%} and {self.commonest_share:.1%}"
        )
        if self.has_learned:
            return f"{self.attribute}: {figures}"
        return (
            f"{self.attribute} has learned nothing that these images can show: it is no better than the commonest "
            f"class ({figures}). Label more images of its rare classes."
        )


def head_scores(schema: Schema, probs: np.ndarray, labels: np.ndarray) -> list[HeadScore]:
    scores = []
    for attribute, own_probs, truth in by_attribute(schema, probs, labels):
        is_right = own_probs.argmax(1) == truth
        present, counts = np.unique(truth, return_counts=True)
        found = np.array([is_right[truth == index].sum() for index in present])
        tempered = (found + 0.5) / (counts + 1)  # so that one image, right or wrong, leaves doubt
        scores.append(
            HeadScore(
                attribute=attribute,
                images=len(truth),
                accuracy=float(is_right.mean()),
                commonest_class=schema.attributes[attribute][present[counts.argmax()]],
                commonest_share=float(counts.max() / len(truth)),
                classes=len(present),
                mean_recall=float(np.mean(found / counts)),
                recall_error=math.sqrt(np.sum(tempered * (1 - tempered) / counts)) / len(present),
            )
        )
    return scores
