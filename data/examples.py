"""Labelled images from a table, from folders, or from BDD100K's JSON."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from ..core.errors import RoadsceneError, refuse_if_any
from ..models.schema import CANNOT_TELL, Schema, canonical
from .bdd100k import read_bdd
from .images import files_in, images_in, read_image
from .tables import TEACHER, read_table

log = logging.getLogger(__name__)

UNDEFINED = "undefined"
MAX_CLASSES = 200
_FEWEST_FOR_A_NEW_CLASS = 3

NO_LABEL_CELLS = {"", "-1", "-1.0", "-1,0", "\N{MINUS SIGN}1"}
CAPTURE_COLUMNS = ("captured_at", "captured_camera")  # which `buffer export` writes
SUGGESTION_COLUMN = "teacher_says"  # which `teach` writes
_NOTES = {"annotator", "labeler", "labeller", "reviewer", "comment", "comments", "note", "notes", "remark", "remarks"}
NOT_ATTRIBUTES = {"path", "split", "group", "origin", SUGGESTION_COLUMN, *CAPTURE_COLUMNS, *_NOTES}
_BDD_IMAGE_LISTING = re.compile(r"[0-9a-f]{8}-[0-9a-f]{8}\.json")
_SPLITS = {"train": "train", "training": "train", "trn": "train", "test": "test", "testing": "test", "tst": "test"}
_SPLITS |= dict.fromkeys(["val", "valid", "validation", "vld"], "val")


class Example(msgspec.Struct, frozen=True):
    path: Path
    labels: dict[str, str]
    split: str | None
    group: str
    where: str  # for error messages: the table and its row
    cannot_tell: tuple[str, ...] = ()  # attributes whose cell says so
    empty: tuple[str, ...] = ()  # attributes that have a column, and no label in it
    model_labelled: tuple[str, ...] = ()  # attributes whose label is the teacher's

    @property
    def real_labels(self) -> dict[str, str]:
        return {name: label for name, label in self.labels.items() if name not in self.model_labelled}

    @property
    def named_group(self) -> str | None:
        """None for an image that was given no group, and so is a group by itself."""
        return None if self.group == str(self.path) else self.group


def read_examples(data: Path, *, keep_undefined: bool = False, ignore: Collection[str] = ()) -> list[Example]:
    """`ignore` names columns that are no attributes."""
    if not data.exists():
        raise RoadsceneError(f"{data} does not exist; give a CSV table, a folder of classes or BDD100K's JSON")
    if data.is_dir():
        examples = list(_from_any_folder(data))
    else:
        examples = list(_from_bdd([data]) if data.suffix.lower() == ".json" else _from_table(data))
    if not examples:
        raise RoadsceneError(f"{data} lists no images")
    examples = without_attributes(examples, {canonical(name) for name in ignore})
    if not keep_undefined:
        examples = without_undefined(examples, Schema({}))
    examples = merged(examples)
    _refuse_shared_groups(examples)
    return examples


def read_unlabelled(data: Path) -> list[Example]:
    """A pool or its targets: any folder of images, or any DATA. Never a test split, and no labels."""
    examples = [unlabelled_image(path, data) for path in images_in(data)] if data.is_dir() else read_examples(data)
    return [replace(example, labels={}, model_labelled=()) for example in examples if example.split != "test"]


def unlabelled_image(path: Path, root: Path) -> Example:
    """`root` is the folder that was given, or the image itself. A first folder such as `test` names the split."""
    folders = path.relative_to(root).parts[:-1]
    cells = {"split": folders[0]} if folders and canonical(folders[0]) in _SPLITS else {}
    return _example(root.resolve() / path.relative_to(root), cells, str(path))


def read_for(schema: Schema, data: Path) -> list[Example]:
    """DATA as a model sees it: only its attributes, and `undefined` is a class only where it has that."""
    examples = without_undefined(read_examples(data, keep_undefined=True), schema)
    others = {attribute for example in examples for attribute in example.labels} - schema.attributes.keys()
    if others and any(example.labels.keys() - others for example in examples):
        log.info("%s: passing over what the model has no attribute for: %s", data, ", ".join(sorted(others)))
    return without_attributes(examples, others)


def without_attributes(examples: list[Example], unwanted: Collection[str]) -> list[Example]:
    if not unwanted:
        return examples
    return [replace(e, labels={a: label for a, label in e.labels.items() if a not in unwanted}) for e in examples]


def without_undefined(examples: Iterable[Example], schema: Schema) -> list[Example]:
    def known(attribute: str, label: str) -> bool:
        return label != UNDEFINED or UNDEFINED in schema.attributes.get(attribute, ())

    return [replace(e, labels={a: label for a, label in e.labels.items() if known(a, label)}) for e in examples]


def merged(examples: Iterable[Example]) -> list[Example]:
    """One example an image, with the labels of all its rows. Any other label outranks the teacher's."""
    by_path: dict[Path, Example] = {}
    problems = []
    for example in examples:
        first = by_path.setdefault(example.path, example)
        if first is example:
            continue
        if first.split and example.split and first.split != example.split:
            problems.append(f"{example.where}: this image is in {example.split} and in {first.split} ({first.where})")
        for name, label in example.real_labels.items():
            if first.real_labels.get(name, label) != label:
                problems.append(f"{example.where}: {name} is {label}, but {first.labels[name]} at {first.where}")
        real = first.real_labels | example.real_labels
        labels = first.labels | example.labels | real
        by_path[example.path] = replace(
            first,
            labels=labels,
            split=first.split or example.split,
            model_labelled=tuple(name for name in labels if name not in real),
        )
    refuse_if_any(problems)
    return list(by_path.values())


def take_split(examples: list[Example], split: str | None, data: Path) -> list[Example]:
    """The named split. With none named: `test` where there are splits, and otherwise everything."""
    present = sorted({example.split for example in examples if example.split})
    if split is None and not present:
        return examples
    wanted = _split_name(split or "test", str(data))
    if wanted not in present:
        raise RoadsceneError(f"{data} has no {wanted} split; it has: {', '.join(present) or 'no splits'}")
    return [example for example in examples if example.split == wanted]


def labelled_for(schema: Schema, examples: Sequence[Example], data: Path) -> list[Example]:
    """Of the examples that `read_for` gave, those that can score the model, checked."""
    usable = [example for example in examples if example.labels]
    if not usable:
        raise RoadsceneError(f"{data} has no label for any of the model's attributes: {', '.join(schema.attributes)}")
    check_examples(usable, schema)
    return usable


def classes_in(examples: Iterable[Example], known: Schema) -> dict[str, list[str]]:
    """The classes that the labels bring. A likely slip of the keyboard is left out, and so reported as unknown."""
    found = _counts(examples)
    if crowded := [attribute for attribute, counts in found.items() if len(counts) > MAX_CLASSES]:
        raise RoadsceneError(f"{crowded[0]!r} has over {MAX_CLASSES} classes; if it is no attribute, --ignore it")

    def is_slip(attribute: str, label: str) -> bool:
        if not canonical(label):
            return True
        rare = found[attribute][label] < _FEWEST_FOR_A_NEW_CLASS
        if attribute in known.attributes:
            return rare or bool(get_close_matches(label, known.attributes[attribute], cutoff=0.85))
        common = [other for other, count in found[attribute].items() if count >= _FEWEST_FOR_A_NEW_CLASS]
        return rare and bool(get_close_matches(label, common, cutoff=0.8))

    return {name: sorted(label for label in counts if not is_slip(name, label)) for name, counts in found.items()}


def free_text_in(examples: Iterable[Example]) -> list[str]:
    """The columns that hold no classes: most of their values come only once, as with remarks or serial numbers."""
    return [
        name
        for name, counts in _counts(examples).items()
        if len(counts) > _FEWEST_FOR_A_NEW_CLASS and sum(count == 1 for count in counts.values()) > 0.8 * len(counts)
    ]


def _counts(examples: Iterable[Example]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        for attribute, label in example.labels.items():
            counts[attribute][label] += 1
    return counts


def check_examples(examples: Sequence[Example], schema: Schema, mend: str = "") -> None:
    """Reports every unknown class and every missing or damaged image, with its row."""

    def problem(example: Example) -> str | None:
        try:
            schema.checked(example.labels)
        except RoadsceneError as error:
            return f"{example.where}: {error}{mend}"
        try:
            read_image(example.path)
        except RoadsceneError as error:
            return f"{example.where}: {error}"
        return None

    with ThreadPoolExecutor() as pool:
        refuse_if_any([found for found in pool.map(problem, examples) if found])


def label_matrix(examples: Sequence[Example], schema: Schema) -> np.ndarray:
    return np.array([schema.indices(e.labels) for e in examples], np.int64).reshape(-1, len(schema.attributes))


def _example(path: Path, cells: dict[str, str], where: str) -> Example:
    attributes = [name for name in cells if name not in NOT_ATTRIBUTES]
    empty = tuple(name for name in attributes if cells[name] in NO_LABEL_CELLS)
    cannot_tell = tuple(name for name in attributes if cells[name] == CANNOT_TELL)
    # A cell such as `-` has no name. It stays as it is, and is refused only if its column is used.
    labels = {name: canonical(cells[name]) or cells[name] for name in attributes if name not in empty + cannot_tell}
    model_labelled = tuple(labels) if cells.get("origin") == TEACHER else ()
    path = Path(os.path.abspath(path))  # noqa: PTH100 - `resolve` would read the disk for each row
    split = _split_name(cells["split"], where) if cells.get("split") else None
    group = cells.get("group", "").casefold() or str(path)
    return Example(path, labels, split, group, where, cannot_tell, empty, model_labelled)


def _split_name(name: str, where: str) -> str:
    if canonical(name) not in _SPLITS:
        raise RoadsceneError(f"{where}: unknown split {name!r}; use train, val or test")
    return _SPLITS[canonical(name)]


def _from_table(table: Path) -> Iterator[Example]:
    folder = table.resolve().parent
    for line, cells in read_table(table):
        where = f"{table} row {line}"
        if not cells["path"] or "\0" in cells["path"]:
            raise RoadsceneError(f"{where}: no usable path")
        yield _example(folder / cells["path"].replace("\\", "/"), cells, where)


def _from_folders(root: Path) -> Iterator[Example]:
    for path in images_in(root):
        folders = list(path.relative_to(root).parts[:-1])
        cells = {"split": folders.pop(0)} if folders and canonical(folders[0]) in _SPLITS else {}
        if len(folders) != 2:
            raise RoadsceneError(f"{path} is not at [SPLIT/]ATTRIBUTE/CLASS/IMAGE below {root}")
        cells[canonical(folders[0])] = folders[1]
        yield _example(root.resolve() / path.relative_to(root), cells, str(path))


def _from_bdd(listings: Iterable[Path]) -> Iterator[Example]:
    return (_example(*image) for listing in listings for image in read_bdd(listing))


def _from_any_folder(root: Path) -> Iterator[Example]:
    """Folders of classes, unless it holds BDD100K's files of one image each."""
    listings = [file for file in files_in(root) if _BDD_IMAGE_LISTING.fullmatch(file.name)]
    return _from_bdd(listings) if listings else _from_folders(root)


def _refuse_shared_groups(examples: Iterable[Example]) -> None:
    first: dict[str, Example] = {}
    problems = {}
    for example in examples:
        other = first.setdefault(example.group, example)
        if (other.split or "train") != (example.split or "train"):
            both = f"{example.split or 'train'} and in {other.split or 'train'} ({other.where})"
            problems.setdefault(example.group, f"{example.where}: group {example.group!r} is in {both}; keep it in one")
    refuse_if_any(list(problems.values()))
