"""The name and the signature that a bundle goes out with."""

from pathlib import Path

from msgspec.structs import replace

from ..core.text import MAX_NAME_LENGTH, refuse_bad_name
from ..models.manifest import ModelFolder
from .signing import read_private_key, sign


class Release:
    """It is made before the slow work, so that a bad name or key is refused at once."""

    def __init__(self, out: Path, name: str | None = None, key_file: Path | None = None) -> None:
        refuse_bad_name("--release", name)
        self.name = name or named_after(out)
        self.key = read_private_key(key_file) if key_file else None

    def stamp(self, bundle: Path) -> None:
        ModelFolder.seal(bundle, replace(ModelFolder(bundle).manifest, release=self.name), [])
        if self.key:
            sign(bundle, self.key)


def named_after(folder: Path) -> str:
    return "".join(filter(str.isprintable, folder.resolve().name))[:MAX_NAME_LENGTH] or "unnamed"
