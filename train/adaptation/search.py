"""One update's learning, from labelled features to the one candidate that is put to the test."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from safetensors.torch import load_file

from ...core.storage import remove, write_atomic
from ...data.metrics import hits
from ...data.trials import Trial
from ...models.checkpoint import save_weights
from ...models.network import Tip
from ...models.schema import Schema
from ..journal import Journal
from .cross_check import crossed_gains
from .factory import FactoryKnowledge, LabelledFeatures
from .gate import NOT_SURE, EvaluationSet, Gate, Predictions, cost_in_points
from .lfl import LflTrainer
from .summaries import Frames, probabilities, summarised
from .verdict import Verdict

SLIGHT_COST_POINTS = 1.0
HOPELESS_CHANCE = 0.25  # a candidate whose gain is this likely to be chance will not be saved by a stronger penalty
SAVE_EVERY_S = 20.0


class SearchSettings(Protocol):
    """The part of the daemon's `[update]` settings that the search reads."""

    @property
    def strengths(self) -> tuple[float, ...]: ...

    @property
    def epochs(self) -> int: ...

    @property
    def max_loss_points(self) -> float: ...


class UpdateData(NamedTuple):
    train: LabelledFeatures
    new: LabelledFeatures  # held out, and labelled since the version in use was made
    earlier: LabelledFeatures  # held out, from before
    factorys_earlier: Frames = ()  # the same frames, for the factory model
    earlier_tries: int = 0  # that have been put to the test since the last promotion
    is_merge: bool = False
    new_in_train: int = 0  # its first so many frames are new, and can serve a cross-check


class Suspect(NamedTuple):
    """Labels that the model is sure are wrong, and that nobody else has a view of."""

    batch: int
    attribute: str
    rows: list[int]  # of the held-out new frames


class Progress:
    """The candidates so far, kept in a folder, so that an update goes on where the power cut it off."""

    def __init__(self, folder: Path, tell_stage: Callable[[str], None] = lambda _: None) -> None:
        self.folder, self.tell_stage = folder, tell_stage
        self._trials = folder / "trials.json"

    def trials(self) -> list[Trial]:
        return msgspec.json.decode(self._trials.read_bytes(), type=list[Trial]) if self._trials.exists() else []

    def journal(self, strength: float) -> Journal:
        return Journal(None, self._file(strength, "training"), self.folder.name, SAVE_EVERY_S)

    def add(self, trial: Trial, candidate: Tip) -> None:
        if not trial.harmed:
            save_weights(candidate, self._file(trial.strength, "tip"))
        write_atomic(self._trials, msgspec.json.encode([*self.trials(), trial]))
        remove(self._file(trial.strength, "training"))

    def candidate(self, trial: Trial, like: Tip) -> Tip:
        tip = copy.deepcopy(like)
        tip.load_state_dict(load_file(self._file(trial.strength, "tip")))
        return tip

    def _file(self, strength: float, kind: str) -> Path:
        return self.folder / f"{kind}-{strength:g}.safetensors"


def search(
    factory: FactoryKnowledge,
    current: Tip,
    data: UpdateData,
    settings: SearchSettings,
    progress: Progress,
    suspects: Sequence[Suspect] = (),
    seed: int = 0,
) -> tuple[Verdict, Tip | None]:
    """Tries the strengths from weak to strong, until one forgets little.

    The choice goes by old data alone, so that just one candidate is tested on the held-out new frames. It ends at once
    if a candidate refutes one of the `suspects`.
    """
    new_summaries, earlier_summaries = (summarised(current, part.features) for part in (data.new, data.earlier))
    judged = new_summaries, earlier_summaries, factory.scored.features, factory.probes
    new = EvaluationSet(data.new.labels, probabilities(current, new_summaries), data.new.groups)
    earlier = EvaluationSet(data.earlier.labels, probabilities(factory.tip, data.factorys_earlier))
    retention = EvaluationSet(factory.scored.labels, factory.scored_probs)
    limits = settings.max_loss_points, data.earlier_tries, data.is_merge
    gate = Gate(current.schema, new, earlier, retention, factory.probe_probs, *limits)
    if lack := gate.missing_evidence():
        return Verdict("skipped", lack), None

    trainer = LflTrainer(current, data.train.features, data.train.labels, factory.rehearsal)
    strengths, trials = sorted(set(settings.strengths)), progress.trials()
    for number, strength in enumerate(strengths[len(trials) :], len(trials) + 1):
        if trials and _is_last(trials[-1]):
            break
        progress.tell_stage(f"training candidate {number} of at most {len(strengths)}")
        candidate = trainer.learn(strength, settings.epochs, seed, progress.journal(strength))
        progress.tell_stage(f"judging candidate {number}")
        predictions = Predictions(*(probabilities(candidate, summaries) for summaries in judged))
        trials.append(trial := gate.judge(strength, predictions))
        harmed_at_last = trial.harmed if number == len(strengths) else []
        trial.refuted = [
            suspect.batch
            for suspect in suspects
            if suspect.attribute in harmed_at_last or _is_unlearned(suspect, current.schema, predictions.new, new)
        ]
        progress.add(trials[-1], candidate)

    def learn_sibling(summaries: np.ndarray, labels: np.ndarray) -> Tip:
        return LflTrainer(current, summaries, labels, factory.rehearsal).learn(chosen.strength, settings.epochs, seed)

    chosen = chosen_trial(trials)
    if data.new_in_train and _lacks_only_evidence(chosen):
        progress.tell_stage("cross-checking the candidate")
        gains = crossed_gains(current, data.train, data.new_in_train, data.new, learn_sibling)
        candidate, position = progress.candidate(chosen, current), trials.index(chosen)
        predictions = Predictions(*(probabilities(candidate, summaries) for summaries in judged))
        chosen = trials[position] = gate.judge(chosen.strength, predictions, gains)
    if chosen.objections:
        return Verdict("rejected", _why_not(chosen), None, trials), None
    return Verdict("promoted", _why(chosen), chosen.strength, trials), progress.candidate(chosen, current)


def chosen_trial(trials: list[Trial]) -> Trial:
    """Of those that do no harm, the one that costs least. Where all do harm, the last."""
    return min((trial for trial in trials if not trial.harmed), key=cost_in_points, default=trials[-1])


def _is_unlearned(suspect: Suspect, schema: Schema, probs: np.ndarray, new: EvaluationSet) -> bool:
    """Right labels that the model lacked can be learned. Wrong ones fight what it knows, and either lose or harm it."""
    is_right = hits(schema, probs[suspect.rows], new.labels[suspect.rows]).get(suspect.attribute)
    return is_right is not None and bool(is_right.mean() < 0.5)


def _lacks_only_evidence(trial: Trial) -> bool:
    is_promising = trial.chance is not None and trial.chance <= HOPELESS_CHANCE and not trial.refuted
    return is_promising and len(trial.objections) == 1 and trial.objections[0].startswith(NOT_SURE)


def _is_last(trial: Trial) -> bool:
    """Giving up for want of a gain looks at the new frames, but only ever rejects, so it adds no false promotion."""
    forgets_little = not trial.harmed and cost_in_points(trial) <= SLIGHT_COST_POINTS
    is_hopeless = trial.chance is not None and trial.chance > HOPELESS_CHANCE
    return forgets_little or is_hopeless or bool(trial.refuted)


def gains_in_words(trial: Trial) -> str:
    return ", ".join(f"{name} {change.before:.0%} to {change.after:.0%}" for name, change in trial.new.items())


def cost_in_words(trial: Trial) -> str:
    cost, old_data = cost_in_points(trial), "the retention set" if trial.retention else "the probes"
    price = f"up to {cost:.1f} points" if cost >= 0.05 else "nothing"
    return f"It costs {price} on old scenes, by {old_data}"


def _why(trial: Trial) -> str:
    evidence = f"{trial.frames} held-out frames in {trial.groups} groups ({gains_in_words(trial)})"
    if trial.crossed_groups:
        evidence += f", and a cross-check on {trial.crossed_groups} more groups bears that out"
    return f"it is better on {evidence}. {cost_in_words(trial)}"


def _why_not(trial: Trial) -> str:
    if trial.harmed:
        return f"it {trial.objections[0]}"
    return f"it {trial.objections[0]}. The labels are kept; label more where the model is wrong, and they will add up"
