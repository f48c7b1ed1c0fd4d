"""A model with the tip that one vehicle, or a merge of many, has made from it."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save

from ..models import manifest as files
from ..models.averages import MOST, Averages, remembered_by
from ..models.checkpoint import Extras, load_network, load_probes, save_checkpoint
from ..models.familiarity import Familiarity
from ..models.manifest import ModelFolder, Step
from ..models.network import Tip
from .bundle import CARRIED_OVER


def with_tip(
    model: ModelFolder, tip: Tip, familiarity: Familiarity | None, averages: Averages | None, step: Step, out: Path
) -> ModelFolder:
    """As a checkpoint. No camera's alignment is in it, since that would not fit another camera."""
    network, extras = load_network(model), Extras.of(model)
    network.tip = tip.cpu()
    extras.steps = [*extras.steps, step]
    extras.contents |= {name: model.file(name).read_bytes() for name in CARRIED_OVER if model.has(name)}
    if familiarity:
        extras.contents[files.FAMILIARITY] = familiarity.as_file()
    if averages:
        earlier, summaries = remembered_by(model), averages.sample(MOST).summaries
        summaries = summaries if earlier is None else np.concatenate([earlier[-MOST:], summaries])
        extras.contents[files.REMEMBERED] = save({"summaries": summaries})
    return save_checkpoint(network, load_probes(model), out, extras)
