"""What `find --like` and `find --words` score an index's frames by."""

from pathlib import Path

import numpy as np

from ...core.errors import RoadsceneError
from ...data.images import read_image
from ...export.on_demand import ready
from ...models.manifest import ModelFolder
from ...models.prepare import prepare
from ..classify import open_classifier
from .folder import IndexFolder
from .rows import look_of
from .search import Scorer, cosine_with


def to_picture(folder: IndexFolder, picture: Path) -> tuple[str, Scorer]:
    record, image = folder.record(), read_image(picture)
    model = ModelFolder.named(record.model)
    if model.identity != record.model_identity:
        raise RoadsceneError(f"{record.model} is no longer the model that made {folder.path}; index the drives again")
    classifier = open_classifier(ready(model), "auto")
    found = classifier.run(prepare(image, model.architecture.size)[None], [classifier.camera])
    return "look", cosine_with(look_of(classifier, found.pooled())[0].astype(np.float32), np.int8)


def to_words(folder: IndexFolder, words: str) -> tuple[str, Scorer]:
    teacher = folder.record().teacher
    if teacher is None:
        raise RoadsceneError(f"{folder.path} has no embeddings to match words with; make an index with --teacher")
    from ...train.teaching.teacher import Teacher

    return "teacher_embedding", cosine_with(Teacher(teacher).read([[words]])[0], np.float16)
