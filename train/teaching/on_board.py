"""The teacher in a bundle: getting it ready at export, and asking it on the vehicle."""

import logging
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from safetensors.torch import save

from ...core.errors import RoadsceneError
from ...data.examples import Example, label_matrix
from ...models import manifest as files
from ...models.checkpoint import Extras
from ...models.manifest import ModelFolder, Taught
from ...models.prepare import prepare
from ...models.schema import NO_LABEL, Schema
from ...models.siglip import ImageTower, image_weights
from ..inputs import InMemory
from .heads import fit_head, heads_as_file, heads_of, with_shares_of
from .teacher import Teacher, embed_frames

log = logging.getLogger(__name__)

FEWEST_LABELS = 50  # of an attribute that the model was not taught, for the teacher to learn it from
MOST_IMAGES = 2000
FEWEST_FOR_SHARES = 50  # frames


def with_teacher(model: ModelFolder, retention: Sequence[Example], default_teacher: str) -> Extras:
    """An attribute that was not taught from words gets a head from its classes' names and the retention set."""
    extras, (schema, heads) = Extras.of(model), heads_of(model)
    teacher = Teacher(extras.taught.teacher if extras.taught else default_teacher)
    words, classes = dict(extras.taught.words) if extras.taught else {}, dict(schema.attributes)
    examples = retention[:: len(retention) // MOST_IMAGES + 1]
    for (attribute, names), labels in zip(model.schema.attributes.items(), label_matrix(examples, model.schema).T):
        if classes.get(attribute) == names:
            continue
        if np.sum(labels != NO_LABEL) < FEWEST_LABELS:
            log.warning(
                "the teacher will not label %s: --retention has under %d labels of it", attribute, FEWEST_LABELS
            )
            heads.pop(attribute, None)
            continue
        words[attribute] = {name: [f"{name} {attribute}".replace("_", " ")] for name in names}
        embeddings = teacher.see([example.path for example in examples])
        heads[attribute] = fit_head(embeddings, labels, teacher.read(list(words[attribute].values())))
    if not heads:
        raise RoadsceneError("the teacher knows none of this model's attributes; give --retention for it to learn from")
    extras.taught = Taught(teacher.name, words, Schema({name: model.schema.attributes[name] for name in heads}))
    extras.contents[files.TEACHER_HEADS] = heads_as_file(heads)
    extras.contents[files.TEACHER] = save(
        {name: value.half() for name, value in image_weights(teacher.weights).items()}
    )
    return extras


class TeacherOnBoard:
    def __init__(self, bundle: ModelFolder) -> None:
        self._bundle = bundle
        self.schema, self._heads = heads_of(bundle)

    def see(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        frames = InMemory([prepare(picture, self._tower.size) for picture in pictures])
        return np.stack(list(embed_frames(self._tower, frames)))

    def probabilities(self, embeddings: np.ndarray) -> dict[str, np.ndarray]:
        """By attribute. Given enough frames, it allows for classes being commoner here than where it learned them."""
        heads = self._heads
        if len(embeddings) >= FEWEST_FOR_SHARES:
            heads = {name: with_shares_of(head, embeddings) for name, head in heads.items()}
        return {name: head.probabilities(embeddings) for name, head in heads.items()}

    @cached_property
    def _tower(self) -> ImageTower:
        return ImageTower(self._bundle.file(files.TEACHER))
