"""The gate, on answers that are made by hand."""

import numpy as np

from roadscene.models.schema import Schema
from roadscene.train.adaptation.gate import EvaluationSet, Gate, Predictions, is_final

SCHEMA = Schema.of({"weather": ["clear", "rainy", "foggy"], "scene": ["city", "highway"]})
OLD = np.stack([np.repeat([0, 1, 2], [600, 390, 10]), np.arange(1000) % 2], 1)
NEW = np.stack([np.ones(40, int), np.full(40, -1)], 1)
NONE = OLD[:0]


def answers(labels, wrong=(), attribute=0, sure=0.98):
    guesses = np.maximum(labels, 0)
    guesses[list(wrong), attribute] = guesses[list(wrong), attribute] == 0
    parts = [np.eye(size)[column] * sure + (1 - sure) / size for size, column in zip(SCHEMA.sizes, guesses.T)]
    return np.hstack(parts)


def trial(retained=OLD, **changed):
    probes = answers(OLD[::10])
    exams = (
        EvaluationSet(NEW, answers(NEW, range(20))),
        EvaluationSet(NEW, answers(NEW)),
        EvaluationSet(retained, answers(retained)),
    )
    given = Predictions(answers(NEW), answers(NEW), answers(retained), probes)._replace(**changed)
    return Gate(SCHEMA, *exams, probes, 2.0).judge(1, given)


def objections(*given, **changed):
    return "; ".join(trial(*given, **changed).objections)


def test_a_stronger_penalty_is_tried_after_an_unsure_gain_or_a_loss_of_memory():
    assert not is_final(trial(new=answers(NEW, range(20, 36))))
    assert not is_final(trial(retention=answers(OLD, range(10))))
    assert is_final(trial(new=answers(NEW, range(20, 40)))) and is_final(trial())


def test_a_gain_with_a_small_loss_passes():
    assert objections(retention=answers(OLD, range(10))) == ""


def test_a_gain_that_chance_could_give_is_none():
    assert "no better" in objections(new=answers(NEW, range(19)))
    assert "no better" in objections(new=answers(NEW, range(20, 36)))


def test_an_attribute_that_the_new_frames_do_not_label_is_guarded():
    assert "scene loses 2.1" in objections(retention=answers(OLD, range(21), attribute=1))


def test_a_rare_class_cannot_vanish_inside_the_bound():
    assert objections(retention=answers(OLD, range(990, 1000))) == "weather=foggy loses 10 of its 10 retention images"


def test_confidence_must_stay_calibrated():
    assert "calibration error grows" in objections(retention=answers(OLD, sure=0.7))


def test_earlier_held_out_frames_add_a_check():
    assert "earlier held-out" in objections(earlier=answers(NEW, range(8)))


def test_without_retention_labels_the_probes_judge():
    assert objections(NONE, probes=answers(OLD[::10], sure=0.95)) == ""
    assert "scene shifts" in objections(NONE, probes=answers(OLD[::10], range(10), attribute=1))
    assert "weather=foggy loses" in objections(NONE, probes=answers(OLD[::10], [99]))


def test_answers_that_are_not_finite_never_pass():
    assert objections(NONE, probes=answers(OLD[::10]) * np.nan)


def test_with_neither_nothing_is_promoted():
    nothing = EvaluationSet(NONE, answers(NONE))
    assert "--retention" in Gate(SCHEMA, nothing, nothing, nothing, answers(NONE), 2.0).missing_evidence()
