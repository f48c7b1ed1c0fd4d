"""`roadscene refine`: fine-tuning, and rounds of select, label and fine-tune.

The round tables are the only state. Every round starts again from the first model with all labels so far, so a
table can be finished or corrected at any time.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..core.errors import RoadsceneError
from ..data.examples import Example, check_examples, read_examples, read_unlabelled
from ..data.guesses import write_guesses
from ..data.splits import Splits, carved
from ..data.tables import write_table
from ..models.network import SceneNet
from ..models.schema import Schema
from . import machine
from .cal import Learned, select
from .inputs import InMemory
from .job import Job
from .loop import predict, seed_for
from .multitask import fine_tune
from .selection import MAX_TARGETS
from .settings import TrainSettings

log = logging.getLogger(__name__)


class Acquisition(NamedTuple):
    pool: Path
    targets: Path
    oracle: Path | None = None  # labelled DATA that stands in for the person


def refine(
    start: str, data: Sequence[Path], out: Path, settings: TrainSettings, acquisition: Acquisition | None = None
) -> None:
    machine.refuse_several_processes("refine")
    job = Job("refine", start, [*data, *([acquisition.pool] if acquisition else [])], out, settings, frozen_trunk=True)
    splits = job.splits(data)
    if acquisition:
        picks = _acquire(job, splits, acquisition)
        if picks is None:
            return
        splits = _with_picks(splits, picks)
    if not splits.train:
        raise RoadsceneError("give labelled DATA, or a --pool to choose images from")
    _fit(job, splits, out)
    job.finish()


def _fit(job: Job, splits: Splits, logs: Path) -> tuple[SceneNet, Learned]:
    network = job.network(job.schema_for(splits.train + splits.val))
    job.claim_folder()
    if not splits.train:
        return network.to(machine.device()), Learned(InMemory([]), np.zeros(0))
    train, val = job.labelled(network, splits.train, training=True), job.labelled(network, splits.val)
    journal = job.journal(network, splits.train, logs)
    losses = fine_tune(network, train, job.settings, known=job.known.attributes, val=val, journal=journal)
    job.save(network, train, val, journal, "epoch")
    return network, Learned(train.inputs, losses)


def _acquire(job: Job, splits: Splits, acquisition: Acquisition) -> list[Example] | None:
    """Every round's labels, or None while a table waits for a person."""
    settings, keep = job.settings.refine, job.settings.keep_undefined
    pool, targets = _candidates(acquisition.pool), _candidates(acquisition.targets)
    oracle = read_examples(acquisition.oracle, keep_undefined=keep) if acquisition.oracle else []
    answers = {example.path: example.labels for example in oracle}
    picks: list[Example] = []
    for number in range(1, settings.rounds + 1):
        table = job.out / f"round-{number}.csv"
        if not table.exists():
            so_far = _with_picks(splits, picks)
            network, learned = _fit(job, so_far, job.out / f"before-round-{number}")
            remaining = _worth_asking(pool, so_far, picks, network.schema)
            if not remaining:
                log.info("the pool has no more images to label")
                break
            chosen = _choose(job, network, learned, remaining, targets, number)
            logits = predict(network, job.features([example.path for example in chosen])).logits
            _write_round(table, chosen, network.schema, answers, network.tip.probabilities(logits).tolist())
        job.work.mkdir(exist_ok=True)
        labelled = read_examples(table, keep_undefined=keep, ignore=job.settings.ignore)
        if not any(example.labels for example in labelled):
            log.info("round %d: fill in %s, or label it with `roadscene console --round %s`", number, table, table)
            log.info("leave empty what you cannot tell, then run this command again")
            return None
        picks += labelled
    return picks


def _candidates(data: Path) -> list[Example]:
    examples = read_unlabelled(data)
    if not examples:
        raise RoadsceneError(f"{data} has no images outside its test split")
    check_examples(examples, Schema({}))
    return examples


def _worth_asking(pool: list[Example], so_far: Splits, picks: list[Example], schema: Schema) -> list[Example]:
    complete = [example for example in so_far.train if len(example.labels) == len(schema.attributes)]
    closed = {example.path for example in (*picks, *complete, *so_far.val, *so_far.test)}
    held_groups = {example.group for example in so_far.val if example.split == "val"}
    held_groups |= {example.group for example in so_far.test}
    return [example for example in pool if example.path not in closed and example.group not in held_groups]


def _choose(
    job: Job, network: SceneNet, learned: Learned, pool: list[Example], targets: list[Example], number: int
) -> list[Example]:
    settings, seed = job.settings.refine, seed_for(job.settings.seed, number)
    sample = [targets[row].path for row in np.random.default_rng(seed).permutation(len(targets))[:MAX_TARGETS]]
    candidates = job.features([example.path for example in pool])
    rows = select(settings.selector, network, candidates, job.features(sample), learned, settings.budget, seed)
    return [pool[row] for row in rows]


def _write_round(
    table: Path, chosen: list[Example], schema: Schema, answers: dict[Path, dict[str, str]], probs: list[list[float]]
) -> None:
    """`answers` are the oracle's. Without one, the table is left for a person, beside the model's guesses."""
    answered = [attribute for example in chosen for attribute in answers.get(example.path, {})]
    columns = list(dict.fromkeys([*schema.attributes, *answered]))
    paths = [os.path.relpath(example.path, table.resolve().parent) for example in chosen]
    rows = []
    for path, example in zip(paths, chosen):
        labels = answers.get(example.path, {})
        rows.append([path, example.named_group or "", *(labels.get(attribute, "") for attribute in columns)])
    if not answers:
        write_guesses(table, {path: schema.named(guess) for path, guess in zip(paths, probs)})
        for attribute, classes in schema.attributes.items():
            log.info("classes of %s: %s", attribute, ", ".join(classes))
    write_table(table, ["path", "group", *columns], rows)


def _with_picks(splits: Splits, picks: list[Example]) -> Splits:
    """Adds the newly labelled images to the training split, where they overrule older labels.

    If they bring a new attribute, some of their groups go to validation.
    """
    picks = [example for example in picks if example.labels]
    older_labels = {example.path: example.labels for example in splits.train}

    def with_older_labels(examples: list[Example]) -> list[Example]:
        return [replace(example, labels=older_labels.get(example.path, {}) | example.labels) for example in examples]

    validated = {attribute for example in splits.val for attribute in example.labels}
    brings_an_attribute = any(example.labels.keys() - validated for example in picks)
    picked = carved(picks) if brings_an_attribute else Splits(picks, [], [])

    picked_paths = {example.path for example in picks}
    held_out_groups = {example.group for example in picked.val}
    others = [example for example in splits.train if example.path not in picked_paths]
    staying = [example for example in others if example.group not in held_out_groups]
    moving = [example for example in others if example.group in held_out_groups]
    return Splits(
        train=staying + with_older_labels(picked.train),
        val=splits.val + with_older_labels(picked.val) + moving,
        test=splits.test,
    )
