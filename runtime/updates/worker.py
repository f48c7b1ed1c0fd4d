"""The child process of an update. It prints a verdict, and leaves a promoted tip on disk as the line's candidate.

It aligns the cameras, lets the teacher label, sets aside labels that everything contradicts, and learns the rest.
torch takes seconds to import, so that waits until a step needs it.
"""

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ...core.errors import RoadsceneError
from ...core.processes import die_with_parent
from ...core.storage import atomic, fingerprint, write_atomic
from ...models import manifest as files
from ...models.familiarity import Familiarity, pooled
from ...train.adaptation.alignment import FEWEST_FRAMES
from ...train.adaptation.doubts import SOME, Doubt, find_doubts
from ...train.adaptation.verdict import Verdict
from ..buffer.labels import LabelledFrame
from ..buffer.origins import TEACHER_ORIGIN
from ..messages import SetAside
from ..state import State
from .aligning import Aligned, align_cameras
from .division import Division, divide
from .view import ModelsView
from .workbench import Assignment, Workbench

if TYPE_CHECKING:
    from ...models.network import Tip
    from .teaching import Teaching

NICENESS = 10  # beside a daemon; about a tenth of a core that others want in full


class Update:
    def __init__(self, task: Assignment) -> None:
        self.task, self.state = task, State(task.state)
        self.line, self.buffer, self.settings = self.state.line(), self.state.buffer(), self.state.settings().update
        self.bench, self.ledger = Workbench(self.line), self.line.ledger()
        self.newest_label = task.newest_label
        self.set_aside: list[SetAside] = []

    def run(self) -> Verdict:
        aligned, teacher_labels = self._align(), self._teach()
        verdict, tip, familiarity = self._learn()
        if tip or aligned.cameras:
            try:
                self._write_candidate(tip, familiarity or self.view.tip.familiarity)
            except RoadsceneError as error:
                return Verdict("rejected", str(error), None, verdict.trials)

        sentences = [verdict.reason]
        if aligned.cameras and not tip:
            sentences = [f"nothing is learned from labels, since {verdict.reason}"] if verdict.trials else []
        if teacher_labels:
            sentences.append(f"the teacher labelled {teacher_labels} frames")
        for entry in {entry.reason: entry for entry in reversed(self.set_aside)}.values():
            sentences.append(
                f"set aside: {entry.reason}; if they are right, run `roadscene label --put-back {entry.batch}`"
            )
        first, *rest = [*aligned.notes, *sentences] if aligned.cameras else [*sentences, *aligned.notes]
        return Verdict(
            outcome="promoted" if aligned.cameras else verdict.outcome,
            reason=". ".join([first, *(sentence[0].upper() + sentence[1:] for sentence in rest)]),
            strength=verdict.strength,
            trials=verdict.trials,
            aligned=aligned.cameras,
            teacher_labels=teacher_labels,
            newest_label=self.newest_label,
            set_aside=[(entry.batch, entry.source, entry.reason) for entry in self.set_aside],
        )

    @cached_property
    def view(self) -> ModelsView:
        return ModelsView(self.state, self.task)

    @cached_property
    def teaching(self) -> "Teaching | None":
        if not self.line.factory.has(files.TEACHER):
            return None
        from ...train.machine import cap_gpu_memory
        from .teaching import Teaching

        cap_gpu_memory(self.settings.memory_mb)
        return Teaching(self.view, self.bench.path, self.bench.tell_stage)

    def _align(self) -> Aligned:
        is_possible = self.line.factory.has(files.FAMILIARITY) and self.buffer.frames.count_seen() >= FEWEST_FRAMES
        if not (self.settings.align and is_possible):
            return Aligned([], [])
        self.bench.tell_stage("aligning the cameras")
        return align_cameras(self.view, self.ledger.cameras_rolled_back if self.task.scheduled else ())

    def _teach(self) -> int:
        """Once for each update, however often that is cut off."""
        done = self.bench.path / "taught.json"
        if not done.exists() and self.task.may_teach and self.settings.teacher_frames and self.teaching:
            self.bench.tell_stage("choosing frames for the teacher")
            count = self.teaching.label(self.settings.teacher_frames)
            write_atomic(done, msgspec.json.encode([count, self.buffer.labels.newest()]))
        count, self.newest_label = msgspec.json.decode(done.read_bytes()) if done.exists() else (0, self.newest_label)
        return count

    def _learn(self) -> "tuple[Verdict, Tip | None, Familiarity | None]":
        """Labels that only the model contradicts may be what it needs. They are set aside if it cannot learn them."""
        frames = self._divide()
        if shortfall := frames.shortfall(self.ledger.tries):
            return Verdict("skipped", shortfall), None, None
        self.bench.tell_stage("checking the labels")
        doubts = self._doubts()
        self._set_aside([doubt for doubt in doubts if doubt.witnesses])
        while True:
            doubts = [doubt for doubt in doubts if not self._passed_over.issuperset(doubt.batches)]
            frames = self._divide()
            if shortfall := frames.shortfall(self.ledger.tries):
                if self.set_aside:
                    return Verdict("rejected", "too few labels are left to learn from"), None, None
                return Verdict("skipped", shortfall), None, None
            # A model that cannot tell an unfamiliar picture is often sure and wrong.
            suspects = [doubt for doubt in doubts if doubt.is_suspect and self.view.tip.familiarity]
            verdict, tip, familiarity = self._search(frames, suspects)
            refuted = {batch for trial in verdict.trials for batch in trial.refuted}
            if not refuted:
                break
            self._set_aside([doubt for doubt in suspects if doubt.batches[0] in refuted])
        if tip is None and (worst := next((doubt for doubt in doubts if doubt.sure_share >= SOME), None)):
            command = f"`roadscene label --withdraw-batch {worst.batches[0]}`"
            verdict.reason += f". Note that {worst}; if they are wrong, run {command}"
        return verdict, tip, familiarity

    @property
    def _passed_over(self) -> set[int]:
        return {entry.batch for entry in (*self.ledger.batches_set_aside, *self.set_aside)}

    @property
    def _unused_labels(self) -> list[tuple[int, int]]:
        return [*self.task.set_aside, (self.newest_label, sys.maxsize)]

    def _divide(self) -> Division:
        learned_through = self.ledger.labels_through(self.task.parent)

        def is_new(frame: LabelledFrame) -> bool:
            return frame.newest_label > learned_through or not frame.batches.isdisjoint(self.ledger.batches_put_back)

        labelled = self.buffer.labels.labelled_frames(self._unused_labels, self._passed_over)
        return divide(self.buffer, self.line.factory.schema, list(labelled.values()), is_new, self.ledger.tries)

    def _doubts(self) -> list[Doubt]:
        """The teacher's own labels are chosen to differ from the model's. As a witness it is asked afresh."""
        known, learned_through = self.line.factory.schema.attributes, self.ledger.labels_through(self.task.parent)
        said = self.buffer.labels.statements(self._unused_labels, self._passed_over)
        said = [(label, s) for label, s in said if s.origin != TEACHER_ORIGIN and s.name in known.get(s.attribute, ())]
        new = [s for label, s in said if label > learned_through and s.batch not in self.ledger.batches_put_back]
        opinions = self.view.opinions(sorted({statement.frame for statement in new}))
        return find_doubts(new, [s for _, s in said], opinions, self.teaching.opinions if self.teaching else None)

    def _set_aside(self, doubts: list[Doubt]) -> None:
        for doubt in doubts:
            self.set_aside += [
                SetAside(b, doubt.source, str(doubt)) for b in doubt.batches if b not in self._passed_over
            ]

    def _search(self, frames: Division, doubts: list[Doubt]) -> "tuple[Verdict, Tip | None, Familiarity | None]":
        from ...models.checkpoint import load_tip
        from ...train import familiar
        from ...train.adaptation.factory import FactoryKnowledge, LabelledFeatures
        from ...train.adaptation.search import Progress, Suspect, UpdateData, search
        from ...train.machine import cap_gpu_memory

        view, schema = self.view, self.line.factory.schema
        cap_gpu_memory(self.settings.memory_mb)

        found: set[int] = set()

        def loaded(chosen: list[LabelledFrame]) -> LabelledFeatures:
            features = view.aligned(frame.id for frame in chosen)
            found.update(features)
            present = [frame for frame in chosen if frame.id in features]
            labels = np.array([schema.indices(frame.labels) for frame in present], np.int64)
            groups = tuple(frame.group for frame in present)
            return LabelledFeatures(list(features.values()), labels.reshape(-1, len(schema.attributes)), groups)

        train = loaded(frames.new_train + frames.earlier_train)
        data = UpdateData(train, loaded(frames.new_held_out), loaded(frames.earlier_held_out), self.ledger.tries)
        if not data.train.features or not data.new.features:
            return Verdict("skipped", "the labelled frames left the buffer"), None, None
        lesson = fingerprint([[(frame.id, frame.labels) for frame in part] for part in frames], self.settings)
        held_out = [frame for frame in frames.new_held_out if frame.id in found]
        suspects = [
            Suspect(
                doubt.batches[0],
                doubt.attribute,
                [row for row, f in enumerate(held_out) if f.batches & {*doubt.batches}],
            )
            for doubt in doubts
        ]
        progress = Progress(self.bench.path / lesson, self.bench.tell_stage)
        knowledge = FactoryKnowledge.of(view.factory)
        verdict, tip = search(knowledge, load_tip(view.parent), data, self.settings, progress, suspects)
        if tip is None or view.tip.familiarity is None:
            return verdict, tip, None
        learned = np.stack([pooled(features) for features in (*train.features, *data.new.features)])
        return verdict, tip, familiar.widened(view.tip.familiarity, learned)

    def _write_candidate(self, tip: "Tip | None", familiarity: Familiarity | None) -> None:
        from ...export.bundle import write_tip
        from ...models.checkpoint import load_tip

        view = self.view
        self.bench.tell_stage("checking the new version on the back end")
        with atomic(self.line.candidate_path) as partial:
            written = write_tip(tip or load_tip(view.parent), view.factory, partial, familiarity, view.tip.alignment)
            view.backend.load_tip(written)  # which compares it with its reference


def _step_back(state: State) -> None:
    """Gives way to a daemon, and goes first if memory runs out."""
    if state.claimed:
        for thread in Path("/proc/self/task").iterdir():
            os.setpriority(os.PRIO_PROCESS, int(thread.name), max(os.nice(0), NICENESS))
    Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    die_with_parent()
    assignment = msgspec.json.decode(sys.argv[2], type=Assignment)
    _step_back(State(assignment.state))
    print(msgspec.json.encode(Update(assignment).run()).decode())
