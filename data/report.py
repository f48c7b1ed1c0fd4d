"""One self-contained HTML page on how a model did."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.errors import RoadsceneError
from ..core.storage import write_atomic
from ..models.schema import NO_LABEL, Schema
from .examples import Example, label_matrix
from .images import read_image, to_jpeg
from .metrics import Scores

MISTAKES_SHOWN = 8
_PICTURE_WIDTH = 320
_REPORTS_START = b'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'


class Mistake(NamedTuple):
    jpeg: str  # base64
    name: str
    truth: str
    guess: str
    confidence: float


def refuse_to_overwrite(path: Path) -> None:
    """Only an earlier report may give way to a new one."""
    if path.is_dir():
        raise RoadsceneError(f"{path} is a folder; name a file, such as report.html")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(len(_REPORTS_START))
        if start and start != _REPORTS_START:
            raise RoadsceneError(f"{path} exists already, and is no report; choose another name")


def write_report(
    path: Path, title: str, schema: Schema, examples: Sequence[Example], probs: np.ndarray, scores: dict[str, Scores]
) -> None:
    from jinja2 import Environment

    mistakes: dict[str, list[Mistake]] = {}
    for (attribute, columns), truth in zip(schema.columns.items(), label_matrix(examples, schema).T):
        classes = schema.attributes[attribute]
        guess, confidence = probs[:, columns].argmax(1), probs[:, columns].max(1)
        wrong = np.flatnonzero((truth != NO_LABEL) & (guess != truth))
        most_confident = wrong[np.argsort(-confidence[wrong])[:MISTAKES_SHOWN]]
        mistakes[attribute] = []
        for row in most_confident:
            image, sureness = examples[row].path, float(confidence[row])
            mistake = Mistake(_jpeg(image), image.name, classes[truth[row]], classes[guess[row]], sureness)
            mistakes[attribute].append(mistake)
    template = Environment(autoescape=True).from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    page = template.render(title=title, classes=schema.attributes, scores=scores, mistakes=mistakes)
    write_atomic(path, page.encode(errors="replace"))


def _jpeg(path: Path) -> str:
    return base64.b64encode(to_jpeg(read_image(path), _PICTURE_WIDTH)).decode()
