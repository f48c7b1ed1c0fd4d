"""What the trainers share: a starting network, checked data, an output folder and the finishing steps."""

import logging
from collections.abc import Collection, Sequence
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
from ..data.splits import Splits, training_splits
from ..models import manifest as files
from ..models.backbone import new_network
from ..models.checkpoint import Extras, load_network, load_probes, save_checkpoint, weights_digest
from ..models.familiarity import Familiarity
from ..models.manifest import MANIFEST, STARTERS, ModelFolder, Step, refuse_occupied
from ..models.network import SceneNet
from ..models.schema import NO_LABEL, Schema
from ..models.trained_on import image_keys, keys_as_file, trained_on
from ..models.transformers_swin import is_transformers_swin
from . import familiar, machine
from .calibration import calibrate
from .head_report import head_scores
from .inputs import FeatureCache, ImageFiles, Inputs
from .journal import Journal, plot_curves
from .loop import predict
from .probes import make_probes, pooled_features
from .settings import TrainSettings

log = logging.getLogger(__name__)

WORK = "unfinished"


class Labelled(NamedTuple):
    inputs: Inputs
    labels: np.ndarray  # [images, attributes]
    by_teacher: np.ndarray | None = None  # which of those are model-labelled
    paths: Sequence[Path] = ()


def validate(network: SceneNet, val: Labelled) -> dict[str, float]:
    if not len(val.inputs):
        return {}
    scores = accuracies(network.schema, predict(network, val.inputs).logits.numpy(), val.labels)
    return {f"validation_accuracy/{name}": value for name, value in scores.items()}


class Job:
    """`start` is a MODEL, or the name of an architecture."""

    def __init__(
        self, command: str, start: str, data: Sequence[Path], out: Path, settings: TrainSettings, *, frozen_trunk: bool
    ) -> None:
        self.command, self.start, self.data = command, start, data
        self.out, self.settings, self.frozen_trunk = out, settings, frozen_trunk
        is_model = start in STARTERS or (Path(start).exists() and not is_transformers_swin(start))
        self.parent = ModelFolder.named(start) if is_model else None
        self.known = self.parent.schema if self.parent else Schema({})
        self.extras = Extras.of(self.parent, same_trunk=frozen_trunk) if self.parent else Extras()
        self.work = out / WORK
        if self.parent and self.parent.path.resolve() == out.resolve():
            raise RoadsceneError(f"--out would overwrite the model {start}; choose another folder")

    def claim_folder(self) -> None:
        """An unfinished run keeps its work folder, and is the only thing that may be in the way."""
        if machine.rank() == 0 and not self.work.is_dir():
            refuse_occupied(self.out)
            self.work.mkdir(parents=True)
        machine.wait_for_all()

    def splits(self, data: Sequence[Path], known: Collection[str] = ()) -> Splits:
        settings = self.settings
        known = [*known, *self.known.extended(settings.schema).attributes]
        return training_splits(data, keep_undefined=settings.keep_undefined, ignore=settings.ignore, known=known)

    def schema_for(self, examples: Sequence[Example]) -> Schema:
        """The starting model's, extended by the config's, or else by whatever the data holds."""
        known = self.known
        schema = known.extended(self.settings.schema or classes_in(examples, known))
        if not schema.attributes:
            raise RoadsceneError("there are no attributes to learn; give labelled DATA, or a [schema] in --config")
        check_examples(examples, schema, mend="; or list it under [schema] in --config, or --ignore its column")
        for name, classes in schema.attributes.items():
            if len(classes) < 2:
                raise RoadsceneError(
                    f"{name} has fewer than two classes ({', '.join(classes)}); label another, or --ignore {name}"
                )
            if name not in known.attributes:
                log.info("new attribute %s: %s (--ignore %s leaves it out)", name, ", ".join(classes), name)
            elif added := [c for c in classes if c not in known.attributes[name]]:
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
        labels = label_matrix(examples, network.schema)
        by_teacher = [[name in example.model_labelled for name in network.schema.attributes] for example in examples]
        return Labelled(inputs, labels, np.array(by_teacher, bool).reshape(labels.shape), paths)

    def journal(self, network: SceneNet, examples: Sequence[Example], logs: Path | None = None) -> Journal:
        settings = msgspec.structs.replace(self.settings, save_every_s=0, feature_cache=None)
        run = fingerprint(settings, weights_digest(network.tip), [(e.path, e.labels) for e in examples])
        return Journal(logs or self.out, self.work / "resume.safetensors", run, self.settings.save_every_s)

    def save(
        self,
        network: SceneNet,
        train: Labelled,
        val: Labelled,
        journal: Journal,
        unit: str,
        is_calibrated: bool = False,
    ) -> None:
        """Calibrates, adds probes, writes the checkpoint, and says what each head has learned."""
        schema = network.schema
        logits = predict(network, val.inputs).logits if len(val.inputs) else torch.empty(0, sum(schema.sizes))
        if not is_calibrated:
            calibrate(network.tip, logits, val.labels)
        scores = head_scores(schema, logits.numpy(), val.labels)
        inherited = load_probes(self.parent) if self.parent and self.frozen_trunk else None
        probes = make_probes(network, train.inputs, train.labels, inherited)
        self._add_familiarity(network, train, val)
        self._add_training_images(train)
        terms = list(dict.fromkeys([*self.extras.terms, *self.settings.terms]))
        extras = msgspec.structs.replace(
            self.extras, terms=terms, steps=[*self.extras.steps, self._step(schema, train)]
        )
        (self.out / MANIFEST).unlink(missing_ok=True)
        save_checkpoint(network, probes, self.out, extras)
        journal.state.unlink(missing_ok=True)
        if journal.curves and journal.out:
            journal.curves[-1] |= {f"validation_accuracy/{score.attribute}": score.accuracy for score in scores}
            plot_curves(journal.curves, unit, journal.out / "curves.png")

        log.info("saved %s%s", self.out, "; on the validation split:" if scores else "")
        for score in scores:
            log.log(logging.INFO if score.has_learned else logging.WARNING, "  %s", score)
        judged = {*self.known.attributes, *(score.attribute for score in scores)}
        if unjudged := [name for name in schema.attributes if name not in judged]:
            log.warning("no held-out label can show whether it has learned %s", ", ".join(unjudged))
        for text in terms:
            log.info("its terms: %s", text)

    def _add_familiarity(self, network: SceneNet, train: Labelled, val: Labelled) -> None:
        inherited = Familiarity.of(self.parent) if self.parent and self.frozen_trunk else None
        learned = pooled_features(network, train.inputs, familiar.MOST_IMAGES)
        if inherited:
            familiarity = familiar.widened(inherited, learned)
        else:
            familiarity = familiar.fit(learned, pooled_features(network, val.inputs, familiar.MOST_IMAGES))
        if familiarity:
            self.extras.contents[files.FAMILIARITY] = familiarity.as_file()

    def _add_training_images(self, train: Labelled) -> None:
        earlier = trained_on(self.parent) if self.parent else image_keys([])
        self.extras.contents[files.TRAINED_ON] = keys_as_file(np.union1d(earlier, image_keys(train.paths)))

    def _step(self, schema: Schema, train: Labelled) -> Step:
        def counts(is_counted: np.ndarray) -> dict[str, int]:
            return {name: int(count) for name, count in zip(schema.attributes, is_counted.sum(0)) if count}

        has_label = train.labels != NO_LABEL
        by_teacher = np.zeros_like(has_label) if train.by_teacher is None else train.by_teacher
        start = self.parent.identity if self.parent else Path(self.start).name
        names = [path.resolve().name.encode(errors="replace").decode() for path in self.data]
        return Step(self.command, start, names, counts(has_label & ~by_teacher), counts(has_label & by_teacher))

    def finish(self) -> None:
        remove(self.work)
