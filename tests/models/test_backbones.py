"""A Swin in transformers' format, against that library's own output."""

import json

import pytest
import torch
from support import roadscene

from roadscene.core.errors import RoadsceneError
from roadscene.models.backbone import new_network
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import PIXEL_MEAN, PIXEL_STD
from roadscene.models.schema import Schema

transformers = pytest.importorskip("transformers")

SCHEMA = Schema.of({"a": "xy"})


def saved_swin(folder, kind="SwinModel", size=64, window=2):
    torch.manual_seed(0)
    shape = {"embed_dim": 16, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 2, 4]}
    model = getattr(transformers, kind)(transformers.SwinConfig(image_size=size, window_size=window, **shape))
    for value in model.eval().requires_grad_(False).parameters():
        value += 0.1 * torch.randn_like(value)  # or the biases and norms could be swapped unnoticed
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("kind", "size", "window"), [("SwinModel", 64, 2), ("SwinForImageClassification", 224, 7)])
def test_it_gives_transformers_own_output(tmp_path, kind, size, window):
    theirs = saved_swin(tmp_path, kind, size, window).base_model
    ours = new_network(str(tmp_path), SCHEMA).eval().requires_grad_(False)
    frames = torch.randint(0, 256, (2, size, size, 3), dtype=torch.uint8)
    pixels = (frames.flip(-1) - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    features = ours.trunk(frames)[0].unflatten(1, (size // 32, size // 32))
    tokens = ours.tip.norm(ours.tip.blocks(features)).flatten(1, 2)
    torch.testing.assert_close(tokens, theirs(pixels.permute(0, 3, 1, 2)).last_hidden_state, atol=1e-4, rtol=0)


def test_a_hub_name_is_taken_wherever_an_architecture_is_named(tmp_path, table, monkeypatch):
    saved_swin(tmp_path / "swin")
    monkeypatch.setenv("ROADSCENE_BACKBONE_DIR", str(tmp_path / "swin"))
    roadscene("refine", "some-lab/swin-small", table, "--epochs", 1, "--out", tmp_path / "refined")
    roadscene("train", table, "--arch", tmp_path / "swin", "--cycles", 1, "--freeze-trunk", "--out", tmp_path / "kaa")
    refined, trained = ModelFolder(tmp_path / "refined"), ModelFolder(tmp_path / "kaa")
    assert (refined.architecture.name, trained.architecture.name) == ("some-lab/swin-small", "swin")
    assert refined.manifest.files["trunk.safetensors"] == trained.manifest.files["trunk.safetensors"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "swinv2"}, "model_type"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"layer_norm_eps": 1e-3}, "layer_norm_eps"),
        ({"depths": [2, 2, 2]}, "depths"),
        ({"depths": [2, 2, 4, 2]}, "cannot load the backbone"),
    ],
)
def test_a_swin_that_would_compute_otherwise_is_refused(tmp_path, change, cause):
    saved_swin(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(RoadsceneError, match=cause):
        new_network(str(tmp_path), SCHEMA)
