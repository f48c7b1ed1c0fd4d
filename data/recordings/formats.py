"""Telling a recording from any other file, and which container it is."""

from pathlib import Path
from typing import Literal

Container = Literal["ros1", "mcap", "sqlite", "zstd"]

_MAGIC: dict[Container, bytes] = {"ros1": b"#ROSBAG V", "mcap": b"\x89MCAP"}
_ROS2_SUFFIXES: dict[str, Container] = {".db3": "sqlite", ".db3.zstd": "zstd", ".mcap.zstd": "zstd"}
_SUFFIXES = (".bag", ".bag.active", ".mcap", *_ROS2_SUFFIXES)
_BAG_DESCRIPTION = "metadata.yaml"


def container_of(file: Path) -> Container | None:
    """By its first bytes where they can tell, since a video reader would find the JPEGs in a misnamed recording."""
    if not file.is_file():
        return None
    with file.open("rb") as opened:
        start = opened.read(16)
    by_magic: list[Container] = [name for name, magic in _MAGIC.items() if start.startswith(magic)]
    by_suffix: list[Container] = [name for end, name in _ROS2_SUFFIXES.items() if file.name.lower().endswith(end)]
    return next(iter(by_magic + by_suffix), None)


def is_recording(path: Path) -> bool:
    if path.is_dir():
        return is_bag_folder(path)
    return path.name.lower().endswith(_SUFFIXES) or container_of(path) is not None


def is_bag_folder(folder: Path) -> bool:
    """ROS 2 writes its description last, so after a power loss only the files' names show what the folder is."""
    parts = parts_of(folder)
    is_named_by_ros = all(part.name.startswith(f"{folder.resolve().name}_") for part in parts)
    return bool(parts) and (is_named_by_ros or (folder / _BAG_DESCRIPTION).is_file())


def parts_of(folder: Path) -> list[Path]:
    """The files of a ROS 2 bag, with `drive_2` before `drive_10`."""
    parts = [file for file in folder.iterdir() if file.name.endswith((".mcap", *_ROS2_SUFFIXES)) and file.is_file()]
    whole = [part for part in parts if part.suffix != ".zstd" or part.with_suffix("") not in parts]
    return sorted(whole, key=lambda part: (len(part.name.partition(".")[0]), part.name))
