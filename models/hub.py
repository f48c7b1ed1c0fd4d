"""A pretrained model's files: from the Hugging Face hub, or from a folder on a machine that cannot reach it."""

import os
from pathlib import Path

from ..core.errors import RoadsceneError

FOLDER_VARIABLE = "ROADSCENE_BACKBONE_DIR"
WEIGHTS = "model.safetensors"


def backbone_file(repository: str, name: str) -> Path:
    if folder := os.environ.get(FOLDER_VARIABLE):
        if not (Path(folder) / name).is_file():
            raise RoadsceneError(f"{FOLDER_VARIABLE} names {folder}, which holds no {name}; put {repository}'s there")
        return Path(folder) / name
    return download(repository, name, f"fetch {name} elsewhere, and set {FOLDER_VARIABLE} to the folder that holds it")


def download(repository: str, name: str, other_way: str) -> Path:
    """`other_way` tells a user what to do on a machine that cannot reach the hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    except Exception as error:  # The hub's client lets the errors of whichever HTTP library it uses through.
        raise RoadsceneError(
            f"cannot download https://huggingface.co/{repository} ({type(error).__name__}); check the name, or "
            f"{other_way}"
        ) from error
