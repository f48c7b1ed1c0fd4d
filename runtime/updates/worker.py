"""The child process of an update. It prints a verdict, and leaves a promoted tip on disk as the line's candidate.

It aligns the cameras, lets the teacher label, sets aside labels that everything contradicts, and learns the rest.
torch takes seconds to import, so that waits until a step needs it.
"""

import sys
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ...core.errors import RoadsceneError
from ...core.processes import die_with_parent, step_back
from ...core.storage import atomic, fingerprint, write_atomic
from ...models import manifest as files
from ...models.averages import Averages
from ...models.familiarity import Familiarity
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


MOST_AT_FAULT = 5


class Learned(NamedTuple):
    tip: "Tip"
    familiarity: Familiarity | None
    averages: Averages | None


class Update:
    def __init__(self, task: Assignment) -> None:
        self.task, self.state = task, State(task.state)
        self.line, self.buffer, self.settings = (
            self.state.line(task.line),
            self.state.buffer(),
            self.state.settings().update,
        )
        self.bench, self.ledger = Workbench(self.line), self.line.ledger()
        self.newest_label = task.newest_label
        self.set_aside: list[SetAside] = []

    def run(self) -> Verdict:
        aligned, teacher_labels = self._align(), self._teach()
        verdict, learned = self._learn()
        if learned or aligned.cameras:
            try:
                self._write_candidate(learned)
            except RoadsceneError as error:
                return Verdict("rejected", str(error), None, verdict.trials)

        sentences = [verdict.reason]
        if aligned.cameras and not learned:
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
            at_fault=verdict.at_fault,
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

    def _learn(self) -> tuple[Verdict, Learned | None]:
        """Labels that only the model contradicts may be what it needs. They are set aside if it cannot learn them."""
        frames = self._divide()
        if shortfall := frames.shortfall(self.ledger.tries):
            return Verdict("skipped", shortfall), None
        self.bench.tell_stage("checking the labels")
        doubts = self._doubts()
        self._set_aside([doubt for doubt in doubts if doubt.witnesses])
        while True:
            doubts = [doubt for doubt in doubts if not self._passed_over.issuperset(doubt.batches)]
            frames = self._divide()
            if shortfall := frames.shortfall(self.ledger.tries):
                if self.set_aside:
                    return Verdict("rejected", "too few labels are left to learn from"), None
                return Verdict("skipped", shortfall), None
            # A model that cannot tell an unfamiliar picture is often sure and wrong.
            suspects = [doubt for doubt in doubts if doubt.is_suspect and self.view.tip.familiarity]
            verdict, learned = self._search(frames, suspects)
            refuted = {batch for trial in verdict.trials for batch in trial.refuted}
            if not refuted:
                break
            self._set_aside([doubt for doubt in suspects if doubt.batches[0] in refuted])
        if learned is None and (worst := next((doubt for doubt in doubts if doubt.sure_share >= SOME), None)):
            command = f"`roadscene label --withdraw-batch {worst.batches[0]}`"
            verdict.reason += f". Note that {worst}; if they are wrong, run {command}"
            verdict.at_fault = worst.batches[:MOST_AT_FAULT]
        elif learned is None and verdict.trials and (harmed := verdict.trials[-1].harmed):
            new = [frame for frame in frames.new_train if not frame.labels.keys().isdisjoint(harmed)]
            by_size = Counter(batch for frame in new or frames.new_train for batch in frame.batches)
            verdict.at_fault = [batch for batch, _ in by_size.most_common(MOST_AT_FAULT)]
        return verdict, learned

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

    def _search(self, frames: Division, doubts: list[Doubt]) -> tuple[Verdict, Learned | None]:
        from ...models.checkpoint import load_tip
        from ...train import familiar
        from ...train.adaptation.factory import FactoryKnowledge
        from ...train.adaptation.search import Progress, Suspect, UpdateData, search
        from ...train.machine import cap_gpu_memory
        from .lesson import Lesson

        cap_gpu_memory(self.settings.memory_mb)
        self.bench.tell_stage("reading the frames")
        view = self.view
        parent = load_tip(view.parent)
        knowledge = FactoryKnowledge.of(view.factory, parent)
        new_train, held_out, earlier_train, earlier = (Lesson.of(view, part, parent, knowledge.tip) for part in frames)
        if not new_train.frames or not held_out.frames:
            return Verdict(
                "skipped", "the labelled frames left the buffer, or have only another trunk's features"
            ), None

        train = new_train.joined(earlier_train)
        data = UpdateData(
            train.labelled,
            held_out.labelled,
            earlier.labelled,
            earlier.factorys_summaries,
            self.ledger.tries,
            new_in_train=len(new_train.frames),
        )
        suspects = []
        for doubt in doubts:
            rows = [row for row, frame in enumerate(held_out.frames) if not frame.batches.isdisjoint(doubt.batches)]
            suspects.append(Suspect(doubt.batches[0], doubt.attribute, rows))
        name = fingerprint([[(frame.id, frame.labels) for frame in part] for part in frames], self.settings)
        progress = Progress(self.bench.path / name, self.bench.tell_stage)
        verdict, tip = search(knowledge, parent, data, self.settings, progress, suspects)
        if tip is None:
            return verdict, None
        familiarity = view.tip.familiarity and familiar.widened(view.tip.familiarity, train.joined(held_out).pooled)
        averages = new_train.joined(held_out).averages()
        return verdict, Learned(tip, familiarity, averages and averages.after(Averages.of(view.parent)))

    def _write_candidate(self, learned: Learned | None) -> None:
        """Without `learned`, only the alignment is new."""
        from ...export.bundle import write_tip
        from ...models.checkpoint import load_tip

        view = self.view
        self.bench.tell_stage("checking the new version on the back end")
        tip, familiarity, averages = learned or (load_tip(view.parent), view.tip.familiarity, Averages.of(view.parent))
        with atomic(self.line.candidate_path) as partial:
            written = write_tip(tip, view.factory, partial, familiarity, view.tip.alignment, averages)
            view.backend.load_tip(written)  # which compares it with its reference


if __name__ == "__main__":
    die_with_parent()
    assignment = msgspec.json.decode(sys.argv[2], type=Assignment)
    step_back(gives_way=State(assignment.state).claimed)
    print(msgspec.json.encode(Update(assignment).run()).decode())
