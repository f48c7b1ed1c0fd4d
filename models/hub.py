"""A backbone's files: from the Hugging Face hub, or from a folder on a machine that cannot reach it."""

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

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, name), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # The hub's client lets the errors of whichever HTTP library it uses through.
        raise RoadsceneError(
            f"cannot download {repository} ({type(error).__name__}); check the name, or fetch {name} from "
            f"https://huggingface.co/{repository} elsewhere, and set {FOLDER_VARIABLE} to the folder that holds it"
        ) from error
