"""Labelled images from a table, from folders, or from BDD100K's JSON."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from ..core.errors import RoadsceneError, refuse_if_any
from ..models.schema import CANNOT_TELL, Schema, canonical
from .images import images_in, read_image
from .tables import read_table, read_text

UNDEFINED = "undefined"
MAX_JSON_BYTES = 2 << 30
MAX_CLASSES = 200
_FEWEST_FOR_A_NEW_CLASS = 3

_NO_LABEL = {"", "-1", "-1.0", "-1,0", "\N{MINUS SIGN}1"}
CAPTURE_COLUMNS = ("captured_at", "captured_camera")  # which `buffer export` writes
_NOT_ATTRIBUTES = {"path", "split", "group", "origin", *CAPTURE_COLUMNS}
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

    @property
    def named_group(self) -> str | None:
        """None for an image that was given no group, and so is a group by itself."""
        return None if self.group == str(self.path) else self.group


class _BddFrame(msgspec.Struct):
    name: str
    attributes: dict[str, str] = {}


def read_examples(data: Path, *, keep_undefined: bool = False) -> list[Example]:
    if not data.exists():
        raise RoadsceneError(f"{data} does not exist; give a CSV table, a folder of classes or BDD100K's JSON")
    reader = _from_folders if data.is_dir() else _from_bdd if data.suffix.lower() == ".json" else _from_table
    examples = list(reader(data))
    if not examples:
        raise RoadsceneError(f"{data} lists no images")
    if not keep_undefined:
        examples = without_undefined(examples, Schema({}))
    examples = merged(examples)
    _refuse_shared_groups(examples)
    return examples


def read_unlabelled(data: Path) -> list[Example]:
    """A pool or its targets: any folder of images, or any DATA. Never a test split, and no labels."""
    examples = read_examples(data) if not data.is_dir() else list(_from_folders(data, labelled=False))
    return [replace(example, labels={}) for example in examples if example.split != "test"]


def read_for(schema: Schema, data: Path) -> list[Example]:
    """DATA as a model sees it: `undefined` is a class only where the model has it."""
    return without_undefined(read_examples(data, keep_undefined=True), schema)


def without_undefined(examples: Iterable[Example], schema: Schema) -> list[Example]:
    def known(attribute: str, label: str) -> bool:
        return label != UNDEFINED or UNDEFINED in schema.attributes.get(attribute, ())

    return [replace(e, labels={a: label for a, label in e.labels.items() if known(a, label)}) for e in examples]


def merged(examples: Iterable[Example]) -> list[Example]:
    """One example an image, with the labels of all its rows."""
    by_path: dict[Path, Example] = {}
    problems = []
    for example in examples:
        first = by_path.setdefault(example.path, example)
        if first is example:
            continue
        if first.split and example.split and first.split != example.split:
            problems.append(f"{example.where}: this image is in {example.split} and in {first.split} ({first.where})")
        for name, label in example.labels.items():
            if first.labels.get(name, label) != label:
                problems.append(f"{example.where}: {name} is {label}, but {first.labels[name]} at {first.where}")
        by_path[example.path] = replace(first, labels=first.labels | example.labels, split=first.split or example.split)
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
    """The checked examples that can score a model. Attributes that it lacks are passed over."""
    known = (replace(e, labels={a: c for a, c in e.labels.items() if a in schema.attributes}) for e in examples)
    usable = [example for example in known if example.labels]
    if not usable:
        raise RoadsceneError(f"{data} has no label for any of the model's attributes: {', '.join(schema.attributes)}")
    check_examples(usable, schema)
    return usable


def classes_in(examples: Iterable[Example], known: Schema) -> dict[str, list[str]]:
    """The classes that the labels bring. A likely slip of the keyboard is left out, and so reported as unknown."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        for attribute, label in example.labels.items():
            found[attribute][label] += 1
    if crowded := [attribute for attribute, counts in found.items() if len(counts) > MAX_CLASSES]:
        raise RoadsceneError(f"{crowded[0]!r} has over {MAX_CLASSES} classes; remove it if it is not an attribute")

    def is_slip(attribute: str, label: str) -> bool:
        rare = found[attribute][label] < _FEWEST_FOR_A_NEW_CLASS
        if attribute in known.attributes:
            return rare or bool(get_close_matches(label, known.attributes[attribute], cutoff=0.85))
        common = [other for other, count in found[attribute].items() if count >= _FEWEST_FOR_A_NEW_CLASS]
        return rare and bool(get_close_matches(label, common, cutoff=0.8))

    return {name: sorted(label for label in counts if not is_slip(name, label)) for name, counts in found.items()}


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
    attributes = [name for name in cells if name not in _NOT_ATTRIBUTES]
    empty = tuple(name for name in attributes if cells[name] in _NO_LABEL)
    cannot_tell = tuple(name for name in attributes if cells[name] == CANNOT_TELL)
    labels = {name: canonical(cells[name]) for name in attributes if name not in empty + cannot_tell}
    if nameless := [name for name, label in labels.items() if not label]:
        raise RoadsceneError(f"{where}: {cells[nameless[0]]!r} is no {nameless[0]} class; leave it empty for no label")
    path = Path(os.path.abspath(path))  # noqa: PTH100 - `resolve` would read the disk for each row
    split = _split_name(cells["split"], where) if cells.get("split") else None
    return Example(path, labels, split, cells.get("group", "").casefold() or str(path), where, cannot_tell, empty)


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


def _from_folders(root: Path, labelled: bool = True) -> Iterator[Example]:
    for path in images_in(root):
        folders = list(path.relative_to(root).parts[:-1])
        cells = {"split": folders.pop(0)} if folders and canonical(folders[0]) in _SPLITS else {}
        if labelled:
            if len(folders) != 2:
                raise RoadsceneError(f"{path} is not at [SPLIT/]ATTRIBUTE/CLASS/IMAGE below {root}")
            cells[canonical(folders[0])] = folders[1]
        yield _example(root.resolve() / path.relative_to(root), cells, str(path))


def _from_bdd(listing: Path) -> Iterator[Example]:
    """Images lie beside the file, or in the data set's own `images/100k/SPLIT` folder above it."""
    try:
        frames = msgspec.json.decode(read_text(listing, MAX_JSON_BYTES), type=list[_BddFrame])
    except (msgspec.DecodeError, RecursionError) as error:
        raise RoadsceneError(f"{listing} is not BDD100K's label JSON: {error}") from error
    split = _SPLITS.get(canonical(listing.stem).rpartition("_")[2], "")
    folder = _bdd_image_folder(listing.resolve(), split, [frame.name for frame in frames[:20]])
    for number, frame in enumerate(frames, 1):
        cells = {"time_of_day" if name == "timeofday" else canonical(name): v for name, v in frame.attributes.items()}
        ride = frame.name.partition("-")[0]
        yield _example(folder / frame.name, cells | {"group": ride}, f"{listing} entry {number}")


def _bdd_image_folder(listing: Path, split: str, some_names: list[str]) -> Path:
    places = [listing.parent, listing.parent / "images"]
    places += [parent / "images" / "100k" / split for parent in list(listing.parents)[:3]]
    for place in places:
        if any((place / name).is_file() for name in some_names):
            return place
    return listing.parent


def _refuse_shared_groups(examples: Iterable[Example]) -> None:
    first: dict[str, Example] = {}
    problems = {}
    for example in examples:
        other = first.setdefault(example.group, example)
        if (other.split or "train") != (example.split or "train"):
            both = f"{example.split or 'train'} and in {other.split or 'train'} ({other.where})"
            problems.setdefault(example.group, f"{example.where}: group {example.group!r} is in {both}; keep it in one")
    refuse_if_any(list(problems.values()))
