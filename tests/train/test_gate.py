"""The gate, on answers that are made by hand."""

import numpy as np

from roadscene.models.schema import Schema
from roadscene.train.adaptation.gate import EvaluationSet, Gate, Predictions, Probes

SCHEMA = Schema.of({"weather": ["clear", "rainy", "foggy"], "scene": ["city", "highway"]})
OLD = np.stack([np.repeat([0, 1, 2], [600, 390, 10]), np.arange(1000) % 2], 1)
NEW = np.stack([np.ones(40, int), np.full(40, -1)], 1)
NONE = OLD[:0]


def answers(labels, wrong=(), attribute=0, sure=0.98):
    guesses = np.maximum(labels, 0)
    guesses[list(wrong), attribute] = guesses[list(wrong), attribute] == 0
    parts = [np.eye(size)[column] * sure + (1 - sure) / size for size, column in zip(SCHEMA.sizes, guesses.T)]
    return np.hstack(parts)


def trial(retained=OLD, frames_a_group=1, tries=0, **changed):
    probes = answers(OLD[::10])
    exams = (
        EvaluationSet(NEW, answers(NEW, range(20)), np.arange(40) // frames_a_group),
        EvaluationSet(NEW, answers(NEW)),
        EvaluationSet(retained, answers(retained)),
    )
    given = Predictions(answers(NEW), answers(NEW), answers(retained), probes)._replace(**changed)
    return Gate(SCHEMA, *exams, Probes(probes, 100), 2.0, tries).judge(1, given)


def objections(*given, **changed):
    return "; ".join(trial(*given, **changed).objections)


def test_a_gain_with_a_small_loss_passes():
    assert objections(retention=answers(OLD, range(10))) == ""


def test_a_gain_that_chance_could_give_is_none():
    assert "not surely better" in objections(new=answers(NEW, range(20, 36)))
    assert trial(new=answers(NEW, range(17))).chance == 0.125  # three gained, and none lost
    assert "not surely better" in objections(new=answers(NEW, range(17)))


def test_frames_of_one_stretch_count_once_and_each_try_raises_the_bar():
    assert "better in 2 of 4 held-out groups" in objections(frames_a_group=10)
    assert objections(frames_a_group=3) == "" and "not surely" in objections(frames_a_group=3, tries=2)


def test_an_attribute_that_the_new_frames_do_not_label_is_guarded():
    assert "lose 2.1 ± 0.5 points of scene" in objections(retention=answers(OLD, range(21), attribute=1))


def test_a_rare_class_cannot_vanish_inside_the_bound():
    lost = objections(retention=answers(OLD, range(990, 1000)))
    assert lost == "would take 10 of the 10 retention images of weather=foggy for clear"


def test_macro_f1_is_guarded_where_accuracy_hardly_moves():
    labels = np.stack([np.repeat([0, 1, 2], [600, 360, 40]), np.arange(1000) % 2], 1)
    assert "of weather's macro F1" in objections(labels, retention=answers(labels, range(994, 1000)))


def test_confidence_must_stay_calibrated():
    assert "wrongly sure or unsure" in objections(retention=answers(OLD, sure=0.7))


def test_earlier_held_out_frames_add_a_check():
    assert "earlier updates held out" in objections(earlier=answers(NEW, range(8)))


def test_without_retention_labels_the_probes_judge():
    assert objections(NONE, probes=answers(OLD[::10], sure=0.97)) == ""
    assert "its answers for scene" in objections(NONE, probes=answers(OLD[::10], range(10), attribute=1))
    assert "take most weather=foggy for clear" in objections(NONE, probes=answers(OLD[::10], [99]))


def test_on_the_probes_a_rare_class_cannot_quietly_lose_ground():
    logits = np.random.default_rng(0).normal(0, 2, (200, 3)) - [0, 0, 3]

    def probes(shift):
        odds = np.exp(logits - [0, 0, shift])
        return np.hstack([odds / odds.sum(1, keepdims=True), np.full((200, 2), 0.5)])

    sets = (EvaluationSet(NEW, answers(NEW, range(20)), range(40)), *[EvaluationSet(NONE, answers(NONE))] * 2)
    judged = Gate(SCHEMA, *sets, Probes(probes(0), 200), 2.0).judge(
        1, Predictions(answers(NEW), *[answers(NONE)] * 2, probes(1))
    )
    assert judged.objections == ["would say weather=foggy less readily than before, by the probes"]


def test_answers_that_are_not_finite_never_pass():
    assert objections(NONE, probes=answers(OLD[::10]) * np.nan)


def test_with_neither_nothing_is_promoted():
    nothing = EvaluationSet(NONE, answers(NONE))
    assert "--retention" in Gate(SCHEMA, nothing, nothing, nothing, Probes(answers(NONE), 0), 2.0).missing_evidence()
