"""`roadscene fleet merge`: one tip from many vehicles' learning, behind the gate of an update.

The reports are read one at a time, twice: once to screen them, and once to learn from those that are left.
"""

import copy
import hashlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ..core.errors import RoadsceneError
from ..core.progress import track
from ..core.text import shown
from ..data.metrics import accuracies
from ..data.trials import Change, Trial
from ..export.command import export
from ..export.learned import with_tip
from ..export.release import Release
from ..models.averages import Averages
from ..models.familiarity import Familiarity
from ..models.manifest import ModelFolder, Step
from ..models.network import Tip
from ..runtime.settings import UpdateSettings
from ..train import familiar
from ..train.adaptation.factory import FactoryKnowledge, LabelledFeatures
from ..train.adaptation.gate import losses_in_points, probe_shift
from ..train.adaptation.search import Progress, UpdateData, chosen_trial, cost_in_words, gains_in_words, search
from ..train.adaptation.summaries import probabilities
from .disputes import Claim, claims_of, why_outvoted
from .distilling import changed_by, made_up_frames
from .learning import Learning, last_layers
from .report_file import LEARNED, Kept, PassedOver, Report, newest_of_each_vehicle, read_member

log = logging.getLogger(__name__)

MOST_AVERAGES, MOST_MADE_UP = 4096, 16_000  # over all vehicles, however many they are
MADE_UP_A_VEHICLE = 2000
MOST_WITNESSES = 100  # vehicles
HARM_FROM = 2.5  # times the gate's limit, which the vehicle's own gate has already held it to


class Merged(msgspec.Struct):
    """What came of a merge. A model is made only when it is `promoted`."""

    outcome: str
    reason: str
    merged: list[str]  # the files
    left_out: list[PassedOver]
    trials: list[Trial] = []


class MergedTip(NamedTuple):
    tip: Tip
    familiarity: Familiarity | None
    averages: Averages  # a sample of those that it learned from


class _Lesson(NamedTuple):
    file: str
    made_up: LabelledFeatures
    averages: Averages


def merge_into(
    out: Path, paths: Sequence[Path], model: ModelFolder, settings: UpdateSettings, release: Release
) -> Merged:
    result, merged = Merge(model, settings).run(paths)
    if merged:
        step = Step("fleet merge", model.identity, [Path(file).name for file in result.merged], {})
        with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
            export(with_tip(model, *merged, step, Path(folder)), out, release=release)
    return result


class Merge:
    def __init__(self, model: ModelFolder, settings: UpdateSettings) -> None:
        self.model, self.settings = model, settings
        self.left_out: list[PassedOver] = []

    def run(self, paths: Sequence[Path]) -> tuple[Merged, MergedTip | None]:
        reports = self._reports_with_learning(paths)
        if reports:
            self.knowledge, self.factorys = FactoryKnowledge.of(self.model), last_layers(self.model)
            self._vehicles_tip = copy.deepcopy(self.knowledge.tip)
            self._factorys_accuracy = self._accuracy(self.knowledge.scored_probs)
            if lessons := self._lessons(*self._screened(reports)):
                return self._learn(lessons)
        return Merged("skipped", "no report has learning that can be used", [], self.left_out), None

    def _reports_with_learning(self, paths: Sequence[Path]) -> list[Kept[str]]:
        """Each with the checksum of its learning."""

        def its_learning(report: Report) -> tuple[str | None, str]:
            if report.model != self.model.identity:
                its_model = f"{report.release} ({report.model[:8]})" if report.release else report.model[:8]
                raise RoadsceneError(f"it is on another model, {its_model}, and not on {self.model.identity[:8]}")
            return report.learned, _why_nothing_is_learned(report)

        kept, self.left_out = newest_of_each_vehicle(paths, its_learning)
        by_checksum: dict[str, Kept[str]] = {}
        for report in sorted(kept, key=lambda report: report.value[0] or ""):  # so that the files' order has no say
            checksum, why_not = report.value
            if checksum is None:
                self._leave_out(report, why_not)
            elif checksum in by_checksum:
                self._leave_out(report, f"its learning is a repeat of that in {shown(by_checksum[checksum].file)}")
            else:
                by_checksum[checksum] = Kept(report.file, report.name, report.number, checksum)
        return list(by_checksum.values())

    def _screened(self, reports: list[Kept[str]]) -> tuple[list[Kept[str]], list[Claim]]:
        """Those that are sound by themselves, and the claims of as many of them as may be witnesses."""
        sound, witnesses = [], []
        for report in track(reports, len(reports), "screening"):
            try:
                tip, averages = self._read(report)
                self._refuse_harm(tip, averages)
            except RoadsceneError as error:
                self._leave_out(report, str(error))
                continue
            sound.append(report)
            if len(sound) <= MOST_WITNESSES:
                witnesses += self._claims(report, averages)
        return sound, witnesses

    def _lessons(self, reports: list[Kept[str]], witnesses: list[Claim]) -> list[_Lesson]:
        """Each vehicle has an equal share of a fixed number of frames."""
        lessons, rehearsal = [], self.knowledge.rehearsal
        for seed, report in enumerate(track(reports, len(reports), "reading")):
            tip, averages = self._read(report)
            if reason := why_outvoted(self._claims(report, averages), witnesses):
                self._leave_out(report, f"its labels look wrong: {reason}")
                continue
            old = rehearsal.factorys.cpu().numpy() if rehearsal else averages.factorys_summaries
            count = max(min(MADE_UP_A_VEHICLE, MOST_MADE_UP // len(reports)), 1)
            sample = averages.sample(max(MOST_AVERAGES // len(reports), 1), seed)
            lessons.append(_Lesson(shown(report.file), made_up_frames(tip, averages, old, count, seed), sample))
        return lessons

    def _read(self, report: Kept[str]) -> tuple[Tip, Averages]:
        """The tip is good until the next report is read."""
        content = read_member(report.file, LEARNED)
        change, averages = Learning.from_file(content, self.model, self.factorys)
        if hashlib.sha256(content).hexdigest() != report.value:
            raise RoadsceneError("what it learned fails its checksum")
        return changed_by(self._vehicles_tip, self.factorys, change), averages

    def _refuse_harm(self, tip: Tip, averages: Averages) -> None:
        """A tip whose blocks an update of release 0.1.0 changed cannot be tried on the factory's summaries."""
        if not np.array_equal(averages.summaries, averages.factorys_summaries):
            return
        for attribute, points in self._losses(tip).items():
            if not points <= HARM_FROM * self.settings.max_loss_points:  # NaN fails too
                raise RoadsceneError(f"its labels look wrong: alone it loses {points:.0f} points of {attribute}")

    def _losses(self, tip: Tip) -> dict[str, float]:
        """On the retention set, and for what that has no label of, on the probes."""
        scored, factorys = self.knowledge.scored, self.knowledge.probe_probs.probs
        after = self._accuracy(probabilities(tip, scored.features))
        changes = {name: Change(self._factorys_accuracy[name], after[name], len(scored.labels)) for name in after}
        on_probes, shifts = probabilities(tip, self.knowledge.probes), {}
        if len(on_probes):
            for name, columns in tip.schema.columns.items():
                shifts[name] = probe_shift(factorys[:, columns], on_probes[:, columns])
        return losses_in_points(changes, shifts)

    def _accuracy(self, probs: np.ndarray) -> dict[str, float]:
        return accuracies(self.model.schema, probs, self.knowledge.scored.labels)

    def _claims(self, report: Kept[str], averages: Averages) -> list[Claim]:
        probs, usual = probabilities(self.knowledge.tip, averages.factorys_summaries), self.knowledge.probe_probs.probs
        lifts = np.log(probs + 1e-9) - (np.log(usual.mean(0) + 1e-9) if len(usual) else 0)
        return list(claims_of(shown(report.file), self.model.schema, averages, lifts))

    def _learn(self, lessons: list[_Lesson]) -> tuple[Merged, MergedTip | None]:
        knowledge, averages = self.knowledge, Averages.joined([lesson.averages for lesson in lessons])
        summaries = [summary for lesson in lessons for summary in lesson.made_up.features]
        train = LabelledFeatures(summaries, np.concatenate([lesson.made_up.labels for lesson in lessons]))
        groups = tuple(map(str, range(len(averages.labels))))
        judged = LabelledFeatures(list(averages.factorys_summaries), averages.labels, groups)
        data = UpdateData(train, judged, LabelledFeatures([], averages.labels[:0]), is_merge=True)
        with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
            progress = Progress(Path(folder), lambda stage: log.info("%s", stage))
            verdict, tip = search(knowledge, knowledge.tip, data, self.settings, progress)

        files = [lesson.file for lesson in lessons]
        if not verdict.trials:
            return Merged(verdict.outcome, verdict.reason, [], self.left_out), None
        trial = chosen_trial(verdict.trials)
        if tip is None:
            reason = f"it {trial.objections[0]}; try fewer vehicles"
            return Merged("rejected", reason, [], self.left_out, verdict.trials), None
        reason = f"on the vehicles' averages it takes {gains_in_words(trial)}. {cost_in_words(trial)}"
        familiarity = Familiarity.of(self.model)
        familiarity = familiarity and familiar.widened_to_averages(familiarity, averages.pooled)
        return Merged("promoted", reason, files, self.left_out, verdict.trials), MergedTip(tip, familiarity, averages)

    def _leave_out(self, report: Kept, reason: str) -> None:
        self.left_out.append(PassedOver(shown(report.file), report.name, reason))


def _why_nothing_is_learned(report: Report) -> str:
    rejected = [update.reason for update in report.updates if update.outcome == "rejected" or update.set_aside]
    if rejected:
        return f"it has learned nothing to merge. Its own gate said: {rejected[-1]}"
    if any(update.strength is not None and update.version == report.version for update in report.updates):
        return "its version was made by an earlier release, which kept no averages; it can join after its next update"
    return "it has learned nothing from labels" + (", and its alignment stays with its camera" * bool(report.aligned))
