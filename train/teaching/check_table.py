"""The short table that a person checks, and the long one of the teacher's own labels."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.examples import SUGGESTION_COLUMN, Example
from ...data.guesses import write_guesses
from ...data.tables import TEACHER, write_table
from ...models.schema import Schema

log = logging.getLogger(__name__)


def write_check_table(table: Path, chosen: Sequence[Example], schema: Schema, probs: np.ndarray) -> None:
    """The classes' cells stay empty. Filled in with the teacher's guesses, they would pass for checked ones."""
    paths = _relative_paths(chosen, table)
    guesses = [schema.named(row) for row in probs.tolist()]
    rows = []
    for path, example, guess in zip(paths, chosen, guesses):
        says = " ".join(f"{name}={max(classes, key=classes.__getitem__)}" for name, classes in guess.items())
        rows.append([path, example.named_group or "", *[""] * len(guess), says])
    write_guesses(table, dict(zip(paths, guesses)))
    write_table(table, ["path", "group", *schema.attributes, SUGGESTION_COLUMN], rows)
    for attribute, classes in schema.attributes.items():
        log.info("classes of %s: %s", attribute, ", ".join(classes))


def write_teachers_labels(table: Path, examples: Sequence[Example], attributes: Sequence[str]) -> None:
    """Only what is model-labelled, with the origin that marks it so."""
    labelled = [example for example in examples if example.model_labelled]
    rows = []
    for path, example in zip(_relative_paths(labelled, table), labelled):
        cells = [example.labels[name] if name in example.model_labelled else "" for name in attributes]
        rows.append([path, example.named_group or "", TEACHER, *cells])
    write_table(table, ["path", "group", "origin", *attributes], rows)


def _relative_paths(examples: Sequence[Example], table: Path) -> list[str]:
    folder = table.resolve().parent
    return [os.path.relpath(example.path, folder) for example in examples]
