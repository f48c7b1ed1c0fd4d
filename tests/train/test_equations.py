"""Each equation of the papers, against a value worked out by hand or by another library."""

import math

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score
from support import TINY

from roadscene.data.metrics import calibration_error, score
from roadscene.models.manifest import Architecture
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema
from roadscene.train import equations
from roadscene.train.calibration import fit_temperature
from roadscene.train.kaa import deal_tasks

approx = pytest.approx
SCHEMA = Schema.of({"a": "xyz", "b": "pq"})


def test_3_and_4_a_cycle_visits_each_single_label_set_and_deals_multi_label_images_in_turn():
    labels = np.array([[0, -1, -1], [-1, 2, -1], [-1, -1, 1], [1, -1, 0], [0, 0, 0]])
    dealt = np.stack([deal_tasks(labels, cycle) for cycle in range(1, 7)], 1)
    assert dealt[:3].tolist() == [[0] * 6, [1] * 6, [2] * 6]
    assert sorted(dealt[3]) == [0, 0, 0, 2, 2, 2] and sorted(dealt[4]) == [0, 0, 1, 1, 2, 2]


def test_5_trunk_and_tip_together_are_timms_swin():
    torch.manual_seed(0)
    geometry = {"embed_dim": 16, "depths": TINY.depths, "num_heads": TINY.heads, "window_size": 4, "img_size": 64}
    swin = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0, **geometry).eval()
    network = SceneNet(TINY, SCHEMA, swin).eval()
    frames = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)
    rgb = (frames.flip(-1) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = network.tip.projector(swin(rgb.permute(0, 3, 1, 2)))
    torch.testing.assert_close(network(frames).embeddings[-1], expected, atol=1e-5, rtol=1e-4)


def test_6_swin_b_has_the_papers_embeddings():
    network = SceneNet(Architecture("b", 224, 7, 128, (1, 1, 1, 1), (4, 8, 16, 32)), SCHEMA)
    projectors = [*network.projectors, network.tip.projector]
    layers = [[tuple(layer.weight.shape) for layer in projector[::2]] for projector in projectors]
    assert layers == [[(2 * c, c), (2 * c, 2 * c), (2 * c, 2 * c)] for c in (128, 256, 512, 1024)]


def test_7_each_head_has_its_own_softmax():
    probs = SceneNet(TINY, SCHEMA).tip.probabilities(torch.tensor([[1.0, 2, 5, 1, 3]]).log())
    assert probs[0].tolist() == approx([0.125, 0.25, 0.625, 0.25, 0.75])


def test_8_and_26_cross_entropy_and_focal_loss_with_masked_labels():
    logits = torch.tensor([[0.2, 0.3, 0.5, 0.9, 0.1]] * 3).log()
    labels = torch.tensor([[2, 1], [0, -1], [-1, -1]])
    assert equations.focal_loss(logits, labels, [3, 2], 0).tolist() == approx([2.995732, 1.609438, 0])
    assert equations.focal_loss(logits, labels, [3, 2], 1).tolist() == approx([0.346574 + 2.072327, 1.287550, 0])


def test_11_the_teacher_is_a_moving_average():
    teacher = [torch.tensor([10.0, 0])]
    equations.consolidate(teacher, [torch.tensor([0.0, 20])], 0.9)
    assert teacher[0].tolist() == approx([9, 2])


def test_12_stability_is_the_papers_at_100_cycles():
    assert [equations.stability(t, 100) for t in (1, 25, 50, 100)] == approx([0.9000247, 0.9146447, 0.95, 1])


@given(st.integers(1, 300))
def test_the_teacher_lets_go_of_its_first_weights_in_a_run_of_any_length(cycles):
    assert 0.005 < math.prod(equations.stability(t, cycles) for t in range(1, cycles + 1)) < 0.007


def test_13_to_15_consistency_and_the_total_loss():
    student = [torch.tensor([[1.0, 3]]), torch.tensor([[2.0, 2, 2, 2]])]
    consistency = equations.consistency_loss(student, [torch.zeros(1, 2), torch.ones(1, 4)])
    assert consistency.item() == approx(5 + 1)
    assert equations.total_loss(torch.tensor(2.0), consistency, 0.75).item() == approx(3)


def test_16_and_17_the_performance_based_weight():
    assert [equations.acquisition_weight(p) for p in (0, 0.5, 0.9, 1)] == approx([1, 0.983995, 0.765787, 0], abs=1e-6)
    assert equations.estimate_accuracy(0.5, 0.8, 100) == approx(0.53)


def test_the_learning_rate_is_the_papers():
    rates = [equations.learning_rate(cycle / 100, 5e-4) for cycle in (0, 5, 10, 55, 100)]
    assert rates == approx([1e-6, 2.505e-4, 5e-4, 2.55e-4, 1e-5])
    assert equations.trunk_rate_share(70_000) == equations.refine_rate_share(700) == 1


def test_lfls_penalty_is_half_the_unsquared_norm_and_has_a_gradient_at_zero():
    assert equations.embedding_drift(torch.tensor([[4.0, 5]]), torch.ones(1, 2)).item() == approx(2.5)
    same = torch.ones(1, 2, requires_grad=True)
    equations.embedding_drift(same, torch.ones(1, 2)).backward()
    assert same.grad.tolist() == [[0, 0]]


def test_divergence_and_ranking_loss():
    new, old = torch.tensor([[0.25, 0.75]]).log(), torch.tensor([[0.5, 0.5]]).log()
    assert equations.divergence(new, old, [2]).item() == approx(0.143841, abs=1e-6)
    assert equations.ranking_loss(torch.tensor([0.2, 0.0]), torch.tensor([1.0, 3.0])).item() == approx(1.2)


@given(st.integers(0, 1000))
def test_metrics_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    probs = np.hstack([random.dirichlet(np.ones(n), 60) for n in SCHEMA.sizes])
    labels = np.stack([random.permutation(np.arange(60) % 4 - 1), np.full(60, -1)], 1)
    scores, known = score(SCHEMA, probs, labels), labels[:, 0] >= 0
    truth, part = labels[known, 0], probs[known, :3]
    assert scores.keys() == {"a"} and scores["a"].count == 45
    assert scores["a"].macro_f1 == approx(f1_score(truth, part.argmax(1), average="macro"))
    assert scores["a"].auroc == approx(roc_auc_score(truth, part, multi_class="ovr"))


def test_calibration():
    probs = np.array([[0.9, 0.1]] * 4 + [[0.35, 0.65]] * 4)
    assert calibration_error(probs, np.array([0, 0, 1, 1, 1, 1, 1, 0])) == approx((0.4 + 0.1) / 2)
    logits = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    assert fit_temperature(3 * logits, logits.softmax(1)) == approx(3, rel=0.02)
