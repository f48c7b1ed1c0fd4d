"""What `train` and `refine` share: a starting network, checked data, an output folder and the finishing steps."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from ..core.errors import RoadsceneError
from ..core.storage import fingerprint, remove
from ..data.examples import Example, check_examples, classes_in, label_matrix
from ..data.metrics import accuracies
from ..models.backbone import new_network
from ..models.checkpoint import load_network, load_probes, save_checkpoint, weights_digest
from ..models.manifest import MANIFEST, ModelFolder, refuse_occupied
from ..models.network import SceneNet
from ..models.schema import Schema
from ..models.transformers_swin import is_transformers_swin
from . import machine
from .calibration import calibrate
from .inputs import FeatureCache, ImageFiles, Inputs
from .journal import Journal, plot_curves
from .loop import predict
from .probes import make_probes
from .settings import TrainSettings

log = logging.getLogger(__name__)

WORK = "unfinished"


class Labelled(NamedTuple):
    inputs: Inputs
    labels: np.ndarray  # [images, attributes]


def validate(network: SceneNet, val: Labelled) -> dict[str, float]:
    if not len(val.inputs):
        return {}
    scores = accuracies(network.schema, predict(network, val.inputs).logits.numpy(), val.labels)
    return {f"validation_accuracy/{name}": value for name, value in scores.items()}


class Job:
    """`start` is a MODEL, or the name of an architecture."""

    def __init__(self, start: str, out: Path, settings: TrainSettings, *, frozen_trunk: bool) -> None:
        self.start, self.out, self.settings, self.frozen_trunk = start, out, settings, frozen_trunk
        is_model = start == "starter" or (Path(start).exists() and not is_transformers_swin(start))
        self.parent = ModelFolder.named(start) if is_model else None
        self.work = out / WORK
        if self.parent and self.parent.path.resolve() == out.resolve():
            raise RoadsceneError(f"--out would overwrite the model {start}; choose another folder")

    def claim_folder(self) -> None:
        """An unfinished run keeps its work folder, and is the only thing that may be in the way."""
        if machine.rank() == 0 and not self.work.is_dir():
            refuse_occupied(self.out)
            self.work.mkdir(parents=True)
        machine.wait_for_all()

    def schema_for(self, examples: Sequence[Example]) -> Schema:
        """The starting model's, extended by the config's, or else by whatever the data holds."""
        known = self.parent.schema if self.parent else Schema({})
        schema = known.extended(self.settings.schema or classes_in(examples, known))
        if not schema.attributes:
            raise RoadsceneError("there are no attributes to learn; give labelled DATA, or a [schema] in --config")
        check_examples(examples, schema, mend="; or list it under [schema] in --config")
        for name, classes in schema.attributes.items():
            if len(classes) < 2:
                raise RoadsceneError(
                    f"{name} has fewer than two classes ({', '.join(classes)}); label another, or drop it"
                )
            if self.parent and (added := [c for c in classes if c not in known.attributes.get(name, ())]):
                log.info("adding to %s: %s", name, ", ".join(added))
        return schema

    def network(self, schema: Schema) -> SceneNet:
        settings = self.settings
        torch.manual_seed(settings.seed)
        if self.parent:
            network = load_network(self.parent)
            network.tip.extend(schema)
        else:
            pretrained = not settings.random_weights
            network = new_network(self.start, schema, pretrained=pretrained, projector_width=settings.projector_width)
        if self.frozen_trunk:
            network.requires_grad_(False).tip.requires_grad_(True)
        self._first_network = network
        return network

    @cached_property
    def features(self) -> FeatureCache:
        return FeatureCache(self._first_network, Path(self.settings.feature_cache or self.work / "features"))

    def labelled(self, network: SceneNet, examples: Sequence[Example], *, training: bool = False) -> Labelled:
        paths = [example.path for example in examples]
        augment = training and self.settings.augment
        if self.frozen_trunk:
            inputs = self.features(paths, self.settings.cached_views if augment else 0)
        else:
            inputs = ImageFiles(paths, network.architecture.size, augment)
        return Labelled(inputs, label_matrix(examples, network.schema))

    def journal(self, network: SceneNet, examples: Sequence[Example], logs: Path | None = None) -> Journal:
        settings = msgspec.structs.replace(self.settings, save_every_s=0, feature_cache=None)
        run = fingerprint(settings, weights_digest(network.tip), [(e.path, e.labels) for e in examples])
        return Journal(logs or self.out, self.work / "resume.safetensors", run, self.settings.save_every_s)

    def save(self, network: SceneNet, train: Labelled, val: Labelled, journal: Journal, unit: str) -> dict[str, float]:
        """Calibrates, adds probes and writes the checkpoint. Returns its accuracy on the validation split."""
        scores = {}
        if len(val.inputs):
            logits = predict(network, val.inputs).logits
            calibrate(network.tip, logits, val.labels)
            scores = accuracies(network.schema, logits.numpy(), val.labels)
        inherited = load_probes(self.parent) if self.parent and self.frozen_trunk else None
        probes = make_probes(network, train.inputs, train.labels, inherited)
        (self.out / MANIFEST).unlink(missing_ok=True)
        save_checkpoint(network, probes, self.out)
        journal.state.unlink(missing_ok=True)
        if journal.curves:
            journal.curves[-1] |= {f"validation_accuracy/{name}": value for name, value in scores.items()}
            plot_curves(journal.curves, unit, journal.out / "curves.png")
        summary = ", ".join(f"{name} {value:.1%}" for name, value in scores.items()) or "no validation images"
        log.info("saved %s; validation accuracy: %s", self.out, summary)
        return scores

    def finish(self) -> None:
        remove(self.work)
