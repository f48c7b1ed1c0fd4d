"""`train` and `refine`, end to end on a tiny Swin."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import WITHOUT_GPU, as_json, make_table, roadscene, until

from roadscene.core.errors import RoadsceneError
from roadscene.core.settings import load_settings, overridden
from roadscene.data.examples import label_matrix, read_examples
from roadscene.data.tables import read_table, write_table
from roadscene.models.checkpoint import load_network, load_probes
from roadscene.models.manifest import ModelFolder
from roadscene.train import kaa
from roadscene.train.inputs import ImageFiles
from roadscene.train.job import Labelled, validate
from roadscene.train.refine import Acquisition, refine
from roadscene.train.settings import KaaSettings, RefineSettings, TrainSettings


@pytest.fixture(scope="module")
def halves(table):
    """Two disjoint single-label tables."""
    rows = [cells for _, cells in read_table(table)]
    for name, part in (("road", rows[:144]), ("road_type", rows[144:])):
        write_table(
            table.with_name(f"{name}.csv"), ["path", "split", name], [[r["path"], r["split"], r[name]] for r in part]
        )
    return [table.with_name("road.csv"), table.with_name("road_type.csv")]


def accuracy(model, table):
    network = load_network(ModelFolder(Path(model)))
    test = [example for example in read_examples(table) if example.split == "test"]
    scores = validate(network, Labelled(ImageFiles([e.path for e in test], 64), label_matrix(test, network.schema)))
    return {name.partition("/")[2]: value for name, value in scores.items()}


def weights(model, part):
    return ModelFolder(Path(model)).manifest.files[f"{part}.safetensors"]


def test_ten_frozen_cycles_save_a_good_calibrated_model(untrained, halves, table, tmp_path):
    out = tmp_path / "model"
    roadscene("train", *halves, "--arch", untrained, "--cycles", 10, "--freeze-trunk", "--out", out)
    scores = as_json("eval", out, table, "--report", tmp_path / "report.html")["attributes"]
    assert min(s["accuracy"] for s in scores.values()) > 0.9 and scores["road"]["count"] == 50
    assert weights(out, "trunk") == weights(untrained, "trunk")
    assert (load_network(ModelFolder(out)).tip.temperature != 1).all() and len(load_probes(ModelFolder(out))) > 50
    assert (out / "curves.png").exists() and any((out / "tensorboard").iterdir()) and not (out / "unfinished").exists()
    assert "Confusion matrix" in (tmp_path / "report.html").read_text()
    with pytest.raises(RoadsceneError, match="already holds files"):
        kaa.train(halves, out, TrainSettings(arch=untrained))


def test_each_setting_of_table_two_trains_another_model(untrained, halves, tmp_path):
    made = set()
    for distillation, weight in (("none", False), ("last", False), ("last", True), ("all", False), ("all", True)):
        settings = KaaSettings(cycles=2, distillation=distillation, performance_weight=weight)
        kaa.train(halves, out := tmp_path / f"{distillation}{weight}", TrainSettings(arch=untrained, kaa=settings))
        made.add(weights(out, "trunk"))
        assert (weights(out, "projectors") != weights(untrained, "projectors")) == (distillation == "all")
    assert len(made - {weights(untrained, "trunk")}) == 5


@pytest.mark.parametrize("command", ["train", "refine"])
def test_a_killed_run_resumes_to_the_same_model(untrained, halves, tmp_path, command, caplog):
    (config := tmp_path / "c.toml").write_text(
        f"save_every_s = 0\narch = '{untrained}'\nkaa.cycles = 3\nrefine.epochs = 8"
    )
    words = [
        command,
        *([untrained] if command == "refine" else []),
        *halves,
        "--config",
        config,
        "--out",
        tmp_path / "cut",
    ]
    with subprocess.Popen([sys.executable, "-m", "roadscene", *map(str, words)]) as process:
        until((tmp_path / "cut/unfinished/resume.safetensors").exists)
        process.kill()
    run = partial(kaa.train, halves) if command == "train" else partial(refine, untrained, halves)
    settings = load_settings(TrainSettings, config)
    with pytest.raises(RoadsceneError, match="other data or settings"):
        run(tmp_path / "cut", overridden(settings, seed=1))
    with caplog.at_level("INFO"):
        run(tmp_path / "cut", settings)
    assert "resuming" in caplog.text
    run(tmp_path / "whole", settings)
    assert ModelFolder(tmp_path / "cut").manifest == ModelFolder(tmp_path / "whole").manifest


@pytest.mark.parametrize("options", [["--cycles", "4", "--freeze-trunk"], ["--cycles", "4"]])
@pytest.mark.slow
def test_two_processes_under_torchrun(untrained, halves, table, tmp_path, options):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    launch += ["--local-addr", "127.0.0.1", "-m", "roadscene"]
    environment = os.environ if torch.cuda.device_count() > 1 else os.environ | WITHOUT_GPU  # each needs its own
    command = [*launch, "train", *halves, "--arch", untrained, "--out", tmp_path, *options]
    subprocess.run(command, check=True, timeout=600, env=environment)
    assert accuracy(tmp_path, table)["road"] > 0.9


def test_a_person_fills_in_each_round_and_can_add_a_class_and_an_attribute(checkpoint, tmp_path):
    pool = make_table(tmp_path / "pool", 120, seed=5, roads=("red", "teal"))
    truth = {example.path.name: example for example in read_examples(pool)}
    settings = TrainSettings(refine=RefineSettings(budget=30, rounds=2, epochs=30))
    out, asked = tmp_path / "model", []
    for number in (1, 2):
        for _ in range(2):  # an empty table is waited for
            refine(str(checkpoint), [], out, settings, Acquisition(pool, pool.parent))
        assert not (out / f"round-{number + 1}.csv").exists()
        paths = [cells["path"] for _, cells in read_table(out / f"round-{number}.csv")]
        asked += (examples := [truth[Path(path).name] for path in paths])
        rows = [
            f"{path};{e.labels['road'].title()};{'sea' if e.labels['road'] == 'teal' else 'land'}"
            for path, e in zip(paths, examples)
        ]
        (out / f"round-{number}.csv").write_text("\n".join(["path;Road;Place", *rows]))
    refine(str(checkpoint), [], out, settings, Acquisition(pool, pool.parent))
    assert len({example.path for example in asked}) == 60 and all(example.split != "test" for example in asked)
    schema = ModelFolder(out).schema.attributes
    assert (schema["road"], schema["place"]) == (["blue", "green", "red", "teal"], ["land", "sea"])
    assert min(accuracy(out, pool).values()) > 0.85  # road_type too, which no round labelled


@pytest.mark.parametrize("selector", ["cal", "mixed", "random", "coreset", "learning_loss"])
def test_a_labelled_table_stands_in_for_the_person(untrained, table, tmp_path, selector):
    settings = TrainSettings(refine=RefineSettings(budget=40, rounds=2, epochs=6, selector=selector))
    refine(untrained, [], tmp_path, settings, Acquisition(table, table, oracle=table))
    picked = [example for n in (1, 2) for example in read_examples(tmp_path / f"round-{n}.csv")]
    assert len({example.path for example in picked if len(example.labels) == 2}) == 80
    assert accuracy(tmp_path, table)["road"] > 0.6


def test_bad_data_is_reported_before_anything_is_written(checkpoint, table, tmp_path):
    (bad := tmp_path / "t.csv").write_text(f"path,road\n{table.parent}/1.png,gren\nnone.png,red")
    with pytest.raises(RoadsceneError, match=r"row 2: unknown road class 'gren'.*\n.*row 3: cannot read"):
        refine(str(checkpoint), [bad], tmp_path / "out", TrainSettings())
    assert not (tmp_path / "out").exists()


def test_growing_the_schema_keeps_what_the_heads_knew(checkpoint):
    tip = load_network(ModelFolder(checkpoint)).tip
    features = torch.from_numpy(load_probes(ModelFolder(checkpoint)))
    before = tip(features).logits
    tip.extend(tip.schema.extended({"road": ["teal"], "new": ["a", "b"]}))
    np.testing.assert_allclose(tip(features).logits[:, [0, 1, 2, 4, 5]].detach(), before.detach(), atol=1e-5)
