"""The shipped starter, as a new user meets it, also installed outside the checkout."""

import json
import re
import subprocess
import sys
import sysconfig

import cv2
import numpy as np
import pytest
from support import ROOT, picture, roadscene

from roadscene.data import rendered_drive
from roadscene.engines.qualification import MAX_INT8_LOSS
from roadscene.models.manifest import STARTERS, ModelFolder


@pytest.mark.parametrize("name", STARTERS)
def test_a_starter_is_small_whole_and_carries_its_terms(name):
    starter = ModelFolder.named(name).verified()
    assert sum(file.stat().st_size for file in starter.path.iterdir()) <= 20e6
    assert starter.schema.attributes["time_of_day"] == ["dawn_dusk", "daytime", "night"]
    assert {"weather", "scene", "road_function", "intersection"} <= starter.schema.attributes.keys()
    assert "non-profit" in starter.manifest.terms[0] and starter.manifest.taught.schema == starter.schema


def test_the_starter_for_cpus_is_qualified_for_int8():
    assert ModelFolder.named("starter").manifest.int8_loss["openvino"] <= MAX_INT8_LOSS


@pytest.mark.slow
def test_the_starter_knows_what_is_no_road_scene(tmp_path):
    road = rendered_drive.render(1)
    noise = np.random.default_rng(0).integers(0, 256, road.shape, np.uint8)
    for number, image in enumerate((road, noise, np.zeros_like(road), picture())):
        cv2.imwrite(str(tmp_path / f"{number}.png"), image)
    lines = [json.loads(line) for line in roadscene("classify", tmp_path, "--json").stdout.splitlines()]
    assert [line["reason"] for line in lines] == [None, "unrecognised", "covered", "unrecognised"]
    assert [line["valid"] for line in lines] == [True, False, False, False] and lines[0]["familiar"]
    assert lines[0]["labels"]["time_of_day"] == "daytime" and lines[1]["labels"]["time_of_day"] is None


def test_offline_the_error_says_how_to_point_at_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "set ROADSCENE_BACKBONE_DIR" in roadscene("export", "starter", "--out", tmp_path / "b", ok=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_outside_the_checkout_the_demo_runs(way, tmp_path):
    """The new environment borrows this one's libraries, but not its editable roadscene."""
    if way == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv"], check=True)
    if way == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    package = next(tmp_path.glob("*.whl")) if way == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-q", "--no-deps", package],
        check=True,
    )
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for folder in (
        "cli",
        "configs",
        "core",
        "data",
        "drives",
        "engines",
        "export",
        "fleet",
        "models",
        "runtime",
        "train",
    ):
        source = {path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"}
        assert way == "git" or [path for path in source if not (site / "roadscene" / path).exists()] == []
    shown = subprocess.check_output([venv / "bin/roadscene", "demo"], cwd=tmp_path, text=True)
    assert "A rendered drive" in shown and re.search("time_of_day=daytime.*time_of_day=night", shown, re.DOTALL)
