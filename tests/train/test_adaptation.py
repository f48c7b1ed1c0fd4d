"""The parts of an update that need no daemon: its statistics, its doubts, its familiarity and its alignment."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_table

from roadscene.data.examples import label_matrix, read_examples
from roadscene.export.command import export
from roadscene.models import manifest as files
from roadscene.models.checkpoint import load_network
from roadscene.models.features import PackedFeatures
from roadscene.models.manifest import ModelFolder
from roadscene.models.schema import Schema
from roadscene.runtime.settings import UpdateSettings
from roadscene.train import familiar
from roadscene.train.adaptation import cross_check, lfl, search
from roadscene.train.adaptation.alignment import fit_camera, scene_explained_away
from roadscene.train.adaptation.doubts import Opinion, Statement, find_doubts
from roadscene.train.adaptation.factory import FactoryKnowledge, LabelledFeatures, replayed_rows
from roadscene.train.adaptation.gate import EvaluationSet, net_gains
from roadscene.train.adaptation.significance import allowed_chance, chance_of_gain
from roadscene.train.inputs import FeatureCache


@given(st.lists(st.integers(-6, 6), max_size=9))
def test_the_chance_of_a_gain_is_that_of_trying_every_sign(gains):
    totals = [np.dot(signs, gains) for signs in itertools.product((1, -1), repeat=len(gains))]
    assert chance_of_gain(gains) == pytest.approx(np.mean(np.array(totals) >= sum(gains)))


def share_promoted(skill, vehicles=400, tries=12):
    """Each try has a new candidate, and five more stretches whose frames mostly go right or wrong together."""
    random, promoted = np.random.default_rng(0), 0
    for _ in range(vehicles):
        for earlier in range(tries):
            groups = 5 * (earlier + 2)
            frames = random.integers(3, 15, groups)
            before, after = (random.binomial(frames, random.beta(0.7 + extra, 0.3, groups)) for extra in (0, skill))
            if chance_of_gain((after - before).tolist()) <= allowed_chance(earlier):
                promoted += 1
                break
    return promoted / vehicles


def test_a_useless_candidate_is_seldom_promoted_however_often_it_is_tried_and_a_good_one_is():
    assert sum(allowed_chance(tries) + allowed_chance(tries, cross_checked=True) for tries in range(10_000)) <= 0.05
    assert share_promoted(skill=0) <= 0.05
    assert share_promoted(skill=5, vehicles=50) >= 0.9


def share_promoted_with_cross_checks(signal, vehicles, tries=3):
    """A "tip" is a direction that parts two classes. Siblings share frames, so their gains are not independent."""
    random, promoted, schema = np.random.default_rng(0), 0, Schema.of({"a": "xy"})

    def learn(summaries, labels):
        return SimpleNamespace(schema=schema, direction=(2 * labels[:, 0] - 1) @ summaries)

    for _ in range(vehicles):
        summaries = random.normal(size=(60 * tries, 4))
        labels = (signal * summaries[:, :1] + random.normal(size=(len(summaries), 1)) > 0).astype(int)
        current = SimpleNamespace(schema=schema, direction=np.eye(4)[1])
        for earlier in range(tries):
            rows = np.arange(60 * (earlier + 1))
            train, new = (
                LabelledFeatures(summaries[part], labels[part], tuple(map(str, part)))
                for part in (rows[rows % 4 > 0], rows[::4])
            )
            before, after = (sides(tip, new.features) for tip in (current, learn(train.features, train.labels)))
            gains = net_gains(schema, EvaluationSet(new.labels, before, new.groups), after)
            is_sure = chance_of_gain(gains) <= allowed_chance(earlier)
            if not is_sure and chance_of_gain(gains) <= search.HOPELESS_CHANCE:
                gains += cross_check.crossed_gains(current, train, len(train.labels), new, learn)
                is_sure = chance_of_gain(gains) <= allowed_chance(earlier, cross_checked=True)
            if is_sure:
                promoted += 1
                break
    return promoted / vehicles


def sides(tip, summaries):
    return np.outer(summaries @ tip.direction, [-1, 1])


def test_the_cross_check_keeps_false_promotions_within_the_same_limit(monkeypatch):
    monkeypatch.setattr(cross_check, "probabilities", sides)
    assert share_promoted_with_cross_checks(signal=0, vehicles=1000) <= 0.05
    assert share_promoted_with_cross_checks(signal=2, vehicles=50) >= 0.9


def retention_of(bundle):
    return PackedFeatures.load(ModelFolder(bundle).file(files.RETENTION))


def test_a_retention_set_can_grow_and_what_the_model_trained_on_is_never_scored(bundle, table, tmp_path, caplog):
    same_images = make_table(tmp_path / "same", 300, seed=1)
    export(ModelFolder(bundle), tmp_path / "grown", retention=[table, same_images])
    before, after = retention_of(bundle), retention_of(tmp_path / "grown")
    assert np.array_equal(replayed_rows(before), replayed_rows(after)[300:]) and 90 < replayed_rows(before).sum() < 150
    trained_on = np.arange(300) // 2 % 6 < 4
    assert replayed_rows(after)[:300][trained_on].all() and not replayed_rows(after)[:300][~trained_on].all()
    assert "trained on 200 of the 600" in caplog.text


def test_a_search_that_was_cut_off_goes_on_to_the_same_result(bundle, tmp_path, monkeypatch):
    model, retention = ModelFolder(bundle), retention_of(bundle)
    features, labels = list(retention.unpack()), retention.labels
    new = LabelledFeatures(features[200:], labels[200:], tuple(map(str, range(100))))
    data = search.UpdateData(LabelledFeatures(features[:200], labels[:200]), new, LabelledFeatures([], labels[:0]))
    given = FactoryKnowledge.of(model), load_network(model).tip, data, UpdateSettings()
    whole, _ = search.search(*given, search.Progress(tmp_path / "whole"))

    passes, run = [], lfl.Trainer.run

    def run_until_the_power_goes(*arguments):
        passes.append(arguments[2].span)
        if len(passes) == 3:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(search, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(lfl.Trainer, "run", run_until_the_power_goes)
    with pytest.raises(KeyboardInterrupt):
        search.search(*given, search.Progress(tmp_path / "cut"))
    assert search.search(*given, search.Progress(tmp_path / "cut"))[0] == whole
    assert passes[3] == passes[2] != passes[0]


def said(name, frames, batch, origin="sensor"):
    return [Statement(n, f"g{n // 5}", "weather", name, batch or n // 5 + 100, origin, origin) for n in frames]


def opinions(name, is_sure=True):
    return {frame: {"weather": Opinion(name, is_sure)} for frame in range(100)}


def test_labels_are_doubted_by_who_else_disagrees():
    rainy = said("rainy", range(40), batch=1)
    (alone,) = find_doubts(rainy, rainy, opinions("clear"), None)
    assert alone.is_suspect and not alone.witnesses and "from sensor contradict the model on 100%" in str(alone)
    assert not find_doubts(rainy, rainy, opinions("clear", is_sure=False), None)[0].is_suspect
    assert find_doubts(rainy, rainy, opinions("rainy"), None) == []
    assert find_doubts(rainy[:15], rainy, opinions("clear"), None) == []  # the model may be wrong about one scene

    assert find_doubts(rainy, rainy, opinions("clear"), lambda _: opinions("rainy")) == []
    assert find_doubts(rainy, rainy, opinions("clear"), lambda _: opinions("clear"))[0].witnesses == ["the teacher"]
    everything = rainy + said("clear", range(10), batch=2, origin="console")
    assert find_doubts(rainy, everything, opinions("clear"), None)[0].witnesses == ["other origins"]


def test_a_stuck_sensor_is_found_in_its_many_small_batches():
    stuck, right = said("rainy", range(40), batch=None), said("clear", range(40, 100), batch=None)
    (doubt,) = find_doubts(stuck + right, stuck + right, opinions("clear"), None)
    assert doubt.batches == list(range(100, 108))


@pytest.fixture(scope="module")
def world():
    """Pooled features of four kinds of scene, and a model's familiarity with them."""
    random = np.random.default_rng(0)
    kinds = random.normal(0, 3, (4, 64))

    def scenes(count, only=None):
        chosen = random.integers(4, size=count) if only is None else [only] * count
        return (kinds[chosen] + random.normal(size=(count, 64))).astype(np.float32)

    return scenes, familiar.fit(scenes(2000), scenes(1000)), random.normal(0, 1.5, 64).astype(np.float32)


def test_widening_takes_in_what_was_learned_and_drops_nothing(world):
    scenes, before, shift = world
    usual, strange = scenes(1000), scenes(200) + shift
    after = familiar.widened(before, strange)
    assert np.mean(before.distances(usual) <= 1) > 0.97 and np.mean(before.distances(strange) <= 1) < 0.05
    assert (
        np.mean(after.distances(strange) <= 1) >= 0.97 and np.mean(after.distances(usual - 5 * shift[::-1]) <= 1) == 0
    )
    assert (after.distances(usual) <= before.distances(usual) + 1e-4).all()
    assert familiar.widened(before, usual[before.distances(usual) <= 1]) is before


def test_alignment_finds_a_cameras_shift_and_leaves_a_run_of_one_scene_alone(world):
    scenes, familiarity, shift = world
    fit = fit_camera(familiarity, scenes(300) + shift, 0 * shift)
    assert np.linalg.norm(fit.shift - shift) < 0.25 * np.linalg.norm(shift)
    assert fit_camera(familiarity, scenes(300) + shift, fit.shift) is None
    assert fit_camera(familiarity, scenes(300, only=2), 0 * shift) is None
    assert np.linalg.norm(fit_camera(familiarity, scenes(300), fit.shift).shift) < 0.1 * np.linalg.norm(shift)


def test_alignment_may_not_explain_a_week_of_snow_away():
    def probs(snowy):
        return np.eye(2)[(np.arange(100) < snowy).astype(int)]

    schema = Schema.of({"weather": ["clear", "snowy"]})
    assert scene_explained_away(schema, probs(5), probs(60), probs(30)) == "weather=snowy"
    assert scene_explained_away(schema, probs(5), probs(60), probs(60)) is None
    assert scene_explained_away(schema, probs(40), probs(60), probs(30)) is None


def searched(bundle, lesson, folder, held_out, **changes):
    """The lesson's frames, each a group, with only so many of them held out."""
    model = ModelFolder(bundle)
    network, examples = load_network(model), read_examples(lesson)
    inputs = FeatureCache(network, folder / "features")([example.path for example in examples])
    frames = (
        [inputs.load(row, None) for row in range(len(examples))],
        label_matrix(examples, model.schema),
        tuple(map(str, range(len(examples)))),
    )
    new, train = (
        LabelledFeatures(*(part[rows] for part in frames)) for rows in (slice(held_out), slice(held_out, None))
    )
    data = search.UpdateData(train, new, LabelledFeatures([], new.labels[:0]), **changes)
    settings = UpdateSettings(strengths=(0.1,))
    return search.search(FactoryKnowledge.of(model), network.tip, data, settings, search.Progress(folder))[0]


def test_a_gain_on_too_few_held_out_frames_is_promoted_only_by_a_cross_check(bundle, lesson, tmp_path):
    assert "not surely better" in searched(bundle, lesson, tmp_path / "without", 4).reason
    verdict = searched(bundle, lesson, tmp_path / "with", 4, new_in_train=96)
    assert verdict.outcome == "promoted" and "cross-check on 96 more groups" in verdict.reason
