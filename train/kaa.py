"""Knowledge Acquisition and Accumulation: one model from several single-label data sets."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..models.network import Output, SceneNet
from ..models.schema import NO_LABEL
from . import equations, machine
from .job import Job, Labelled, validate
from .journal import Journal
from .loop import Pass, Trainer, seed_for, shuffled
from .settings import TrainSettings

_DISTILLED_STAGES = {"none": 0, "last": 1, "all": 4}


def train(data: Sequence[Path], out: Path, settings: TrainSettings) -> None:
    machine.join_process_group()
    job = Job("train", settings.arch, data, out, settings, frozen_trunk=settings.kaa.freeze_trunk)
    splits = job.splits(data)
    student = job.network(job.schema_for(splits.train + splits.val))
    job.claim_folder()
    train, val = job.labelled(student, splits.train, training=True), job.labelled(student, splits.val)
    journal = job.journal(student, splits.train)
    model = accumulate(student, train, val, settings, journal)
    if machine.rank() == 0:
        job.save(model, train, val, journal, "cycle")
        job.finish()
    machine.leave_process_group()


def accumulate(
    student: SceneNet, train: Labelled, val: Labelled, settings: TrainSettings, journal: Journal
) -> SceneNet:
    """Algorithm 1. Returns the teacher's encoder with the student's heads, or the student if asked for that."""
    kaa = settings.kaa
    stages = _DISTILLED_STAGES[kaa.distillation]
    student.projectors.requires_grad_(stages > 1 and not kaa.freeze_trunk)
    trainer = Trainer(student, kaa.peak_rate, settings.weight_decay)
    teacher = copy.deepcopy(student).eval()
    teacher.tip.heads = student.tip.heads
    encoder = [name for name in trainer.parameters if ".heads." not in name]
    remembered = [teacher.get_parameter(name) for name in encoder]
    estimates = torch.zeros(len(student.schema.attributes), dtype=torch.float64)
    resumable = [estimates, *remembered]
    result = teacher if kaa.averaged_teacher else student

    for cycle in range(journal.resume(trainer, resumable) + 1, kaa.cycles + 1):
        values = {}
        tasks = deal_tasks(train.labels, cycle)
        for task, name in enumerate(student.schema.attributes):
            rows = np.flatnonzero(tasks == task)
            if not len(rows):
                continue
            beta = equations.acquisition_weight(estimates[task].item()) if kaa.performance_weight else 0.5
            objective = _TaskLoss(teacher, stages, beta, student.schema.columns[name], train.labels[:, task])
            seed = seed_for(settings.seed, cycle, task)
            start = (cycle - 1 + float(np.mean(tasks < task))) / kaa.cycles  # as shares of the whole run
            end = (cycle - 1 + float(np.mean(tasks <= task))) / kaa.cycles
            part = Pass(f"cycle {cycle} {name}", shuffled(rows, settings.batch_size, seed), seed, (start, end))
            idle = (p for index, head in enumerate(student.tip.heads) if index != task for p in head.parameters())
            student.train()
            values[f"loss/{name}"] = trainer.run(train.inputs, part, objective, idle)
            values[f"training_accuracy/{name}"] = accuracy = objective.accuracy()
            values[f"beta/{name}"] = beta
            estimates[task] = equations.estimate_accuracy(estimates[task].item(), accuracy, kaa.cycles)
        learned = [trainer.parameters[name] for name in encoder]
        equations.consolidate(remembered, learned, equations.stability(cycle, kaa.cycles))
        if machine.rank() == 0 and cycle < kaa.cycles:
            values |= validate(result, val)
        journal.record(f"cycle {cycle}/{kaa.cycles}", values, trainer, resumable)
    return result


def deal_tasks(labels: np.ndarray, cycle: int) -> np.ndarray:
    """The attribute that each image teaches in this cycle. One with several labels takes them in turn."""
    known = labels != NO_LABEL
    turn = (np.arange(len(labels)) + cycle) % known.sum(1)
    return (known.cumsum(1) > turn[:, None]).argmax(1)


class _TaskLoss:
    """Equation 15 for one task, counting the student's accuracy on the way."""

    def __init__(self, teacher: SceneNet, stages: int, beta: float, columns: slice, labels: np.ndarray) -> None:
        self.teacher, self.stages, self.beta, self.columns = teacher, stages, beta, columns
        self.labels = torch.from_numpy(labels).to(machine.device())
        self.tally = torch.zeros(2, device=machine.device())  # right, seen

    def __call__(self, output: Output, inputs: Tensor, rows: np.ndarray) -> Tensor:
        logits, labels = output.logits[:, self.columns], self.labels[rows]
        self.tally[0] += (logits.argmax(1) == labels).sum()
        self.tally[1] += len(rows)
        classification = functional.cross_entropy(logits, labels)
        if not self.stages:
            return classification
        with torch.no_grad(), machine.mixed_precision():
            taught = self.teacher(inputs).embeddings
        consistency = equations.consistency_loss(output.embeddings[-self.stages :], taught[-self.stages :])
        return equations.total_loss(classification, consistency, self.beta)

    def accuracy(self) -> float:
        right, seen = machine.summed(self.tally).tolist()
        return right / seen
