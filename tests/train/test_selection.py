import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from roadscene.train import selection


def line(*places):
    return np.array(places, np.float32)[:, None]


def test_20_to_23_the_closest_pairs_come_first():
    assert selection.nearest_to_targets(line(0, 10, 20, 30), line(12, 29.5, 1), 2).tolist() == [3, 0]


def test_a_shared_neighbour_is_picked_once_and_a_big_budget_goes_on_to_the_next_nearest():
    assert selection.nearest_to_targets(line(0, 3, 50, 9, 60), line(0.1, -0.2, 52), 5).tolist() == [0, 2, 1, 4, 3]


@given(st.integers(0, 99), st.integers(1, 200), st.integers(1, 20), st.integers(1, 250))
def test_every_selector_fills_its_budget_with_distinct_images(seed, size, targets, budget):
    random = np.random.default_rng(seed)
    pool, wanted = (random.integers(0, 3, (n, 2)).astype(np.float16) for n in (size, targets))  # full of ties
    for rows in (
        selection.nearest_to_targets(pool, wanted, budget),
        selection.core_set(pool, wanted[: seed % 2], budget),
        selection.near_and_unsure(pool, random.random(size).round().take, wanted, wanted[: seed % 2], budget),
    ):
        assert len(set(rows.tolist())) == len(rows) == min(budget, size)


def test_chunks_change_no_pick(monkeypatch):
    monkeypatch.setattr(selection, "_CHUNK", 64)
    random = np.random.default_rng(0)
    pool, others = random.normal(size=(900, 6)), random.normal(size=(12, 6))
    gaps, expected = cdist(pool, others).min(1), []
    for _ in range(80):
        expected.append(gaps.argmax())
        gaps = np.minimum(gaps, cdist(pool, pool[expected[-1:]])[:, 0])
    assert selection.core_set(pool, others, 80).tolist() == expected
    distances = cdist(others, pool)
    expected = distances.argmin(1)[distances.min(1).argsort()]
    assert selection.nearest_to_targets(pool, others, 12).tolist() == expected.tolist()


def test_mixed_takes_the_unsure_among_the_near():
    pool, doubt = line(*range(20)), np.full(20, 0.1)
    doubt[[5, 19]] = 0.9, 1.0
    assert selection.near_and_unsure(pool, doubt.take, line(0), line(), 1).tolist() == [5]
