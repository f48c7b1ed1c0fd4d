"""WORDS: the TOML file that describes each attribute's classes."""

from pathlib import Path

from ...core.errors import RoadsceneError
from ...core.settings import read_toml
from ...data.examples import MAX_CLASSES, NOT_ATTRIBUTES
from ...models.schema import canonical

MAX_DESCRIPTIONS = 1000  # in one file
MAX_DESCRIPTION_LENGTH = 250  # characters; the teacher reads about fifty words
_EXAMPLE = 'write it like: [road_condition] and under it dry = "a dry road"'

Words = dict[str, dict[str, list[str]]]  # descriptions by attribute and class


def read_words(path: Path) -> Words:
    words: Words = {}
    for given_name, table in read_toml(path).items():
        attribute = _new_name(given_name, words, f"{path}: the attribute")
        if attribute in NOT_ATTRIBUTES:
            raise RoadsceneError(f"{path}: a table's {attribute} column has another use; rename that attribute")
        if not isinstance(table, dict) or not 2 <= len(table) <= MAX_CLASSES:
            raise RoadsceneError(f"{path}: {given_name} must be a table of 2 to {MAX_CLASSES} classes; {_EXAMPLE}")
        classes = words[attribute] = {}
        for given_class, value in table.items():
            name = _new_name(given_class, classes, f"{path}: {attribute}'s class")
            classes[name] = _descriptions(value, f"{path}: {attribute}.{name}")
    if not words:
        raise RoadsceneError(f"{path} describes no attribute; {_EXAMPLE}")
    if sum(len(texts) for classes in words.values() for texts in classes.values()) > MAX_DESCRIPTIONS:
        raise RoadsceneError(f"{path} is over the limit of {MAX_DESCRIPTIONS} descriptions")
    return words


def _new_name(given: str, taken: dict, what: str) -> str:
    name = canonical(given)
    if not name:
        raise RoadsceneError(f"{what} {given!r} needs a letter or a digit in its name")
    if name in taken:
        raise RoadsceneError(f"{what} {name} is there twice; give it all its descriptions in one list")
    return name


def _descriptions(value: object, where: str) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise RoadsceneError(f"{where} needs a description in quotes, or a list of them")
    descriptions = [" ".join(str(text).split()) for text in texts]
    if max(map(len, descriptions)) > MAX_DESCRIPTION_LENGTH:
        raise RoadsceneError(f"{where} is over {MAX_DESCRIPTION_LENGTH} characters; split it into a list")
    return descriptions
