"""Smoothing, sampling, eviction and the schedule: pure code, given the time."""

from collections import Counter
from datetime import datetime
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roadscene.core.errors import RoadsceneError
from roadscene.runtime.buffer.eviction import commonest_first
from roadscene.runtime.buffer.sampling import Sampler
from roadscene.runtime.publish.smoothing import Smoother
from roadscene.runtime.settings import SmoothingSettings, UpdateSettings
from roadscene.runtime.updates.schedule import Schedule

DAY, YEAR, NOW = 86400, 365 * 86400, 1.8e9


def smoothed(chances, fps):
    smoother = Smoother(SmoothingSettings())
    return [smoother.update({"a": p, "b": 1 - p}, int(n * 1e9 / fps)) for n, p in enumerate(chances)]


@given(st.integers(5, 60), st.floats(0.75, 1))
def test_a_real_change_is_followed_within_a_second_at_any_rate(fps, sure):
    readings = smoothed([sure] * fps + [1 - sure] * 2 * fps, fps)
    assert readings[fps].label == "a" and readings[2 * fps].label == "b"
    assert 1e9 < readings[-1].since_ns <= 2e9 and readings[fps].since_ns == 0


@given(st.integers(0, 99))
def test_noise_and_a_glitch_do_not_make_the_label_flicker(seed):
    chances = np.random.default_rng(seed).uniform(0.3, 0.75, 250)
    chances[:10], chances[100:104] = 0.9, 0
    assert sum(a.label != b.label for a, b in pairwise(smoothed(chances, 25))) <= np.diff(chances > 0.5).sum() / 20
    assert {reading.label for reading in smoothed([0.95] * 50 + [0] * 6 + [0.95] * 50, 25)} == {"a"}


def test_an_unsure_label_is_null():
    reading = Smoother(SmoothingSettings()).update({"a": 0.35, "b": 0.33, "c": 0.32}, 0)
    assert (reading.label, reading.confidence) == (None, 0.35)


def test_the_sampler_knows_a_duplicate_and_prefers_the_novel_and_the_unsure():
    def grey(level):
        return np.full((64, 64, 3), level, np.uint8)

    usual, unusual = np.array([[1, 0]], np.float32), np.array([[1, 1]], np.float32)
    sampler = Sampler(1.0)
    sampler.remember(7, grey(100), usual)
    assert (sampler.lookalike_of(grey(101)), sampler.lookalike_of(grey(110))) == (7, None)
    assert sampler.take_if_due(0, uncertainty=0) and not sampler.take_if_due(10**8, uncertainty=1)
    sampler.remember(8, grey(110), usual)
    assert [sampler.take_if_due(s * 10**9, uncertainty=0) for s in (1, 2, 3)] == [False, False, True]
    assert sampler.take_if_due(4 * 10**9, uncertainty=1)
    sampler.remember(9, grey(120), unusual)
    assert sampler.take_if_due(5 * 10**9, uncertainty=0)


@given(st.lists(st.sampled_from("aaaabbc"), min_size=1))
def test_the_commonest_class_always_gives_up_its_oldest_frame(classes):
    left = dict(enumerate(classes))
    for frame in commonest_first({frame: {"w": label} for frame, label in left.items()}):
        counts = Counter(left.values())
        assert counts[left[frame]] == max(counts.values())
        assert frame == min(other for other in left if left[other] == left[frame])
        del left[frame]
    assert not left


def test_an_interval_needs_its_time_its_labels_and_if_asked_a_parked_vehicle():
    daily, parked = Schedule(UpdateSettings()), Schedule(UpdateSettings(only_parked=True))
    assert daily.is_due(NOW, NOW + DAY, 60, 100, False)  # it was switched off for most of the day
    assert not daily.is_due(NOW, NOW + DAY - 1, 60, 100, False)
    assert not daily.is_due(NOW, NOW + DAY, 60, 99, False)
    assert [parked.is_due(NOW, NOW + DAY, 60, 100, value) for value in (False, True)] == [False, True]
    assert not Schedule(UpdateSettings(every="never")).is_due(NOW, NOW + YEAR, YEAR, 10**6, True)


def test_a_cron_run_that_was_missed_happens_at_the_next_chance():
    schedule, evening = Schedule(UpdateSettings(cron="0 3 * * *")), datetime(2027, 3, 1, 18).timestamp()
    assert [schedule.is_due(evening, evening + 3600 * hours, 0, 100, False) for hours in (8, 9, 14)] == [0, 1, 1]


@pytest.mark.parametrize("settings", [UpdateSettings(), UpdateSettings(cron="0 3 * * *")])
@pytest.mark.parametrize(("attempt", "now"), [(NOW, 5), (NOW + 30 * YEAR, NOW), (5, 5)])
def test_a_clock_that_went_back_or_stands_still_holds_up_no_update(settings, attempt, now):
    assert not Schedule(settings).is_due(attempt, now, 1, 100, False)
    assert Schedule(settings).is_due(attempt, now, DAY + 3600, 100, False)


@pytest.mark.parametrize("wrong", [{"every": "soon"}, {"every": "0s"}, {"cron": "at 3"}, {"cron": "0 0 30 2 *"}])
def test_a_bad_schedule_is_refused(wrong):
    with pytest.raises(RoadsceneError, match="write it like"):
        Schedule(UpdateSettings(**wrong))
