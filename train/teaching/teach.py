"""`roadscene teach`: words and unlabelled images in, a model with new attributes out."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from ...core.errors import RoadsceneError
from ...data.examples import Example, check_examples, classes_in, label_matrix, merged, read_examples
from ...data.splits import VALIDATION_SHARE, Splits, hold_out
from ...models import manifest as files
from ...models.manifest import Taught
from ...models.network import SceneNet
from ...models.schema import NO_LABEL, Schema, canonical
from .. import machine
from ..calibration import fit_temperature
from ..job import Job
from ..loop import predict
from ..settings import TrainSettings
from . import student
from .check_table import write_check_table, write_teachers_labels
from .heads import Heads, fit_head, head_from_words, heads_as_file, heads_of, probabilities
from .pool import gather
from .shortlist import shortlist
from .teacher import Teacher
from .thresholds import DEFAULT_POINTS, shift_for_rare_classes
from .words import Words

log = logging.getLogger(__name__)

CHECK_TABLE, TEACHERS_LABELS, FRAMES = "check.csv", "teacher-labels.csv", "frames"
FEWEST_TO_HOLD_OUT = 100  # real labels of an attribute; with fewer, all are needed for learning
ENOUGH_HELD_OUT = 400  # images
REAL_LABEL_WEIGHT = 2.0  # where the teacher's has 1
TEACHERS_SHARE = 0.45  # of a noisy label's target, so that the tip does not learn a labeller's slips by heart
RATE_SHARE_FOR_A_TRAINED_TIP = 0.3


def teach(
    words: Words,
    images: Sequence[Path],
    out: Path,
    start: str,
    labelled: Sequence[Path],
    settings: TrainSettings,
    topics: Collection[str] = (),
) -> None:
    machine.refuse_several_processes("teach")
    job = Job("teach", start, [*images, *labelled], out, settings, frozen_trunk=True)
    described = Schema.of(words)
    table = out / CHECK_TABLE
    is_checked = table.exists() and any(example.labels for example in read_examples(table))
    splits = job.splits([*labelled, *([table] if is_checked else [])], known=described.attributes)
    if splits.train:
        _refuse_unknown_labels(job, described, splits)
    teacher = Teacher(settings.teach.teacher)
    job.claim_folder()
    pool = gather(images, out / FRAMES, settings.teach, topics)
    if not splits.train:
        _ask(teacher, words, pool, table, settings.teach.checks_per_class)
        return

    schema = job.known.extended(_classes_with_examples(job, described, splits.train + splits.val))
    Teaching(job, teacher, words, schema, _with_pool(splits, pool)).run(shortlisted=not labelled)
    job.finish()


def _ask(teacher: Teacher, words: Words, pool: list[Example], table: Path, per_class: int) -> None:
    embeddings = teacher.see([example.path for example in pool])
    heads = {name: head_from_words(embeddings, teacher.read(list(texts.values()))) for name, texts in words.items()}
    rows = shortlist(embeddings, [example.group for example in pool], heads.values(), per_class)
    write_check_table(table, [pool[row] for row in rows], Schema.of(words), probabilities(heads, embeddings[rows]))
    log.info("check %d images: fill in %s, or use `roadscene console --round %s`", len(rows), table, table)
    log.info("leave empty what you cannot tell, then run this command again")


def _refuse_unknown_labels(job: Job, described: Schema, splits: Splits) -> None:
    """Before the slow part. WORDS or the model says which classes there are. Any other attribute takes the data's."""
    examples, known = splits.train + splits.val, job.known.extended(described.attributes)
    others = {
        name: classes for name, classes in classes_in(examples, known).items() if name not in described.attributes
    }
    check_examples(examples, known.extended(others), mend="; or describe it in WORDS, or --ignore its column")
    shown = {pair for example in examples for pair in example.real_labels.items()}
    for attribute in described.attributes:
        if lost := [name for name in job.known.attributes.get(attribute, ()) if (attribute, name) not in shown]:
            raise RoadsceneError(
                f"the model knows {attribute}={lost[0]}, and would forget it, since no label shows it; label a few "
                f"images of it, or take {attribute} out of WORDS"
            )
    labelled = {attribute for attribute, _ in shown}
    if unchecked := [name for name in described.attributes if name not in labelled]:
        raise RoadsceneError(
            f"no image has a label for {', '.join(unchecked)}, and words alone put the thresholds anywhere; "
            "label a few images of each class, or leave out --labelled to be given a short table to check"
        )


def _classes_with_examples(job: Job, described: Schema, examples: list[Example]) -> dict[str, list[str]]:
    """A class that no label shows is left out, and so is an attribute that then has fewer than two."""
    counts = Counter(pair for example in examples for pair in example.real_labels.items())
    wanted = described.extended(classes_in(examples, job.known.extended(described.attributes)))
    kept = {}
    for attribute, classes in wanted.attributes.items():
        known = job.known.attributes.get(attribute, [])
        shown = [name for name in classes if counts[attribute, name] or name in known]
        if absent := [name for name in classes if name not in shown]:
            log.warning("no checked image shows %s=%s, so the model will not have it", attribute, " or ".join(absent))
        if len({*known, *shown}) >= 2:
            kept[attribute] = shown
        else:
            log.warning("%s is left out, since its images show only one class", attribute)
    if not kept.keys() & described.attributes.keys():
        raise RoadsceneError("nothing can be taught; add images that show the missing classes, and label a few")
    return kept


def _with_pool(splits: Splits, pool: list[Example]) -> Splits:
    """The pool joins each labelled group on its side. Of the other groups, some are held out too."""
    counts = Counter(name for example in splits.train + splits.val for name in example.real_labels)

    def is_needed(example: Example) -> bool:
        return example.split != "val" and any(counts[name] < FEWEST_TO_HOLD_OUT for name in example.real_labels)

    needed = {example.group for example in splits.val if is_needed(example)}
    sides = {example.group: False for example in splits.train}
    sides |= {example.group: example.group not in needed for example in splits.val}
    test_paths, test_groups = {example.path for example in splits.test}, {example.group for example in splits.test}
    usable = [e for e in pool if e.path not in test_paths and e.group not in test_groups]
    labelled = [replace(e, labels=e.real_labels, model_labelled=()) for e in splits.train + splits.val]
    examples = merged([*labelled, *usable])
    share = min(VALIDATION_SHARE, ENOUGH_HELD_OUT / len(examples))
    is_held_out = hold_out(((example.group, {"any": ""}) for example in examples), share, sides)
    train, val = ([example for example in examples if is_held_out[example.group] == side] for side in (False, True))
    return Splits(train, val, splits.test)


class Teaching:
    """Rows are the training images, and then the held-out ones."""

    def __init__(self, job: Job, teacher: Teacher, words: Words, schema: Schema, splits: Splits) -> None:
        self.job, self.teacher, self.words, self.schema, self.splits = job, teacher, words, schema, splits
        self.examples = splits.train + splits.val
        self.train, self.val = slice(len(splits.train)), slice(len(splits.train), None)
        self.real = label_matrix(self.examples, schema)
        self.taught = [name for name in schema.attributes if name in words or name not in job.known.attributes]

    def run(self, shortlisted: bool) -> None:
        """`shortlisted` says that the teacher chose the images that have real labels."""
        job = self.job
        embeddings = self.teacher.see([example.path for example in self.examples])
        heads = self._fit_heads(embeddings, shortlisted)
        network = job.network(self.schema)
        targets, weights = self._targets(network, heads, embeddings)
        labelled = self._with_teachers_labels(targets)
        write_teachers_labels(job.out / TEACHERS_LABELS, labelled, self.taught)

        train, val = job.labelled(network, labelled[self.train], training=True), job.labelled(network, self.splits.val)
        lesson = student.Lesson(train.inputs, targets[self.train], weights[self.train], embeddings[self.train])
        rate = job.settings.refine.peak_rate * (RATE_SHARE_FOR_A_TRAINED_TIP if job.parent else 1)
        journal = job.journal(network, labelled)
        student.learn(network.tip, lesson, rate, job.settings, journal)
        if self.splits.val:
            self._settle_heads(network, predict(network, val.inputs).logits, targets)
        self._keep_teacher(heads)
        job.save(network, train, val, journal, "epoch", is_calibrated=True)

    def _fit_heads(self, embeddings: np.ndarray, shortlisted: bool) -> Heads:
        heads = {}
        for (attribute, classes), labels in zip(self.schema.attributes.items(), self.real.T):
            if attribute not in self.taught:
                continue
            descriptions = np.zeros((len(classes), embeddings.shape[1]), np.float32)
            described = self.words.get(attribute, {})
            if rows := [index for index, name in enumerate(classes) if name in described]:
                descriptions[rows] = self.teacher.read([described[classes[index]] for index in rows])
            heads[attribute] = fit_head(embeddings[self.train], labels[self.train], descriptions, shortlisted)
        return heads

    def _targets(self, network: SceneNet, heads: Heads, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A real label where there is one. Otherwise the teacher's, or for an attribute that is kept, the model's."""
        targets = np.zeros((len(self.examples), sum(self.schema.sizes)), np.float32)
        weights = np.ones(self.real.shape, np.float32)
        noisy = [canonical(name) for name in self.job.settings.teach.noisy]
        if len(heads) < len(self.schema.attributes):
            present = predict(network, self.job.features([example.path for example in self.examples])).logits
            targets = torch.cat([part.softmax(1) for part in present.split(self.schema.sizes, 1)], 1).numpy()
        for index, (attribute, columns) in enumerate(self.schema.columns.items()):
            if attribute in heads:
                targets[:, columns] = heads[attribute].probabilities(embeddings)
            else:
                weights[:, index] = student.HOLD_WEIGHT
            rows = np.flatnonzero(self.real[:, index] != NO_LABEL)
            real = np.eye(columns.stop - columns.start)[self.real[rows, index]]
            is_softened = (rows < len(self.splits.train))[:, None] & (attribute in heads and attribute in noisy)
            targets[rows, columns] = real + TEACHERS_SHARE * is_softened * (targets[rows, columns] - real)
            weights[rows, index] = REAL_LABEL_WEIGHT
        return targets, weights

    def _with_teachers_labels(self, targets: np.ndarray) -> list[Example]:
        columns, labelled = self.schema.columns, []
        for example, probs in zip(self.examples, targets):
            missing = tuple(name for name in self.taught if name not in example.labels)
            guesses = {name: self.schema.attributes[name][probs[columns[name]].argmax()] for name in missing}
            labelled.append(replace(example, labels=example.labels | guesses, model_labelled=missing))
        for name in self.taught:
            counts = Counter(example.labels[name] for example in labelled)
            log.info("%s: %s", name, ", ".join(f"{counts[c]} {c}" for c in self.schema.attributes[name]))
        return labelled

    @torch.no_grad()
    def _settle_heads(self, network: SceneNet, logits: torch.Tensor, targets: np.ndarray) -> None:
        """Sets each taught head's thresholds and temperature on the held-out images."""
        for index, (attribute, columns) in enumerate(self.schema.columns.items()):
            if attribute not in self.taught:
                continue
            own, truth = logits[:, columns], torch.from_numpy(targets[self.val, columns])
            points = self.job.settings.teach.points_for_recall.get(attribute, DEFAULT_POINTS)
            shift = shift_for_rare_classes(own.numpy(), truth.numpy(), targets[:, columns].mean(0), points)
            bias = network.tip.heads[index].get_parameter("bias")
            bias += torch.from_numpy(shift).to(bias)
            network.tip.temperature[index] = fit_temperature(own + torch.from_numpy(shift).float(), truth)
            agreement = ((own.numpy() + shift).argmax(1) == truth.numpy().argmax(1)).mean()
            log.info("%s agrees with its labels on %.1f%% of %d held-out images", attribute, 100 * agreement, len(own))

    def _keep_teacher(self, heads: Heads) -> None:
        """What an earlier lesson taught stays, if it came from the same teacher."""
        extras, earlier = self.job.extras, self.job.extras.taught
        words, classes = self.words, {name: self.schema.attributes[name] for name in heads}
        if self.job.parent and earlier and earlier.teacher == self.teacher.name:
            heads = heads_of(self.job.parent)[1] | heads
            words, classes = earlier.words | words, earlier.schema.attributes | classes
        extras.taught = Taught(self.teacher.name, words, Schema(classes))
        extras.contents[files.TEACHER_HEADS] = heads_as_file(heads)
