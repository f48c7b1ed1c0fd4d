"""Reports, ranking and merging, through the real commands."""

import hashlib
import json
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.numpy import load
from support import Daemon, as_json, drive, import_table, make_table, roadscene, write_clip

from roadscene.fleet.disputes import claims_of, why_outvoted
from roadscene.fleet.learning import Learning, last_layers
from roadscene.fleet.ranking import rank
from roadscene.fleet.report_file import LEARNED, read_member, read_report, write_report
from roadscene.models.averages import MEMBERS, MOST, Averages
from roadscene.models.familiarity import pooled
from roadscene.models.manifest import Architecture, ModelFolder
from roadscene.models.network import Tip
from roadscene.models.schema import Schema
from roadscene.runtime.state import State


def vehicle(folder, bundle, frames, lesson=None):
    """It drives, perhaps learns, and reports to `folder`.zip."""
    folder.mkdir()
    daemon = Daemon(
        folder,
        bundle,
        [write_clip(folder / "drive.avi", frames)],
        publish=False,
        options=["--publish", "inproc://labels"],
    )
    assert daemon.process.wait() == 0
    if lesson:
        import_table(daemon.state, lesson)
        assert as_json("update", "--state", daemon.state)["outcome"] == "promoted"
    roadscene("fleet", "report", "--state", daemon.state, "--out", folder.with_suffix(".zip"), "--name", folder.name)
    return folder.with_suffix(".zip")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, bundle, lesson):
    """Two vehicles have each learned a colour. One has a covered lens."""
    folder = tmp_path_factory.mktemp("fleet")
    purple = make_table(folder / "lesson", 100, seed=4, splits=["train"], roads=["purple"], relabel={"purple": "blue"})
    vehicle(folder / "teal", bundle, drive("red", 30), lesson)
    vehicle(folder / "purple", bundle, drive("green", 30), purple)
    vehicle(folder / "covered", bundle, [np.full((72, 96, 3), 9 + n % 2, np.uint8) for n in range(30)])
    return folder


def accuracy_on(colour, label, folder, *model):
    table = make_table(folder / colour, 40, seed=8, splits=["test"], roads=[colour], relabel={colour: label})
    words = [table, *model] if "--state" in model else [*model, table]
    return as_json("eval", *words)["attributes"]["road"]["accuracy"]


def altered(source, out, bundle, change=lambda learning: learning, **fields):
    factory = ModelFolder(bundle)
    content = change(Learning.from_file(read_member(source, LEARNED), factory, last_layers(factory))).as_file()
    sender = {"vehicle": out.stem, "name": out.stem, "learned": hashlib.sha256(content).hexdigest()}
    write_report(replace(read_report(source), **sender | fields), content, out)
    return out


def scaled(factor):
    return lambda learning: learning._replace(change={key: value * factor for key, value in learning.change.items()})


def test_a_merge_knows_what_each_vehicle_learned_and_names_those_left_out(fleet, bundle, table, tmp_path):
    teal, reports = fleet / "teal.zip", tmp_path / "reports"
    reports.mkdir()
    for name in ("teal", "purple", "covered"):
        shutil.copy(fleet / f"{name}.zip", reports)
    shutil.copy(teal, reports / "teal_again.zip")
    (reports / "cut.zip").write_bytes(teal.read_bytes()[:-100])
    altered(teal, reports / "huge.zip", bundle, scaled(1e4))
    altered(teal, reports / "nan.zip", bundle, scaled(np.nan))
    altered(teal, reports / "other.zip", bundle, model="0" * 32)
    altered(teal, reports / "newer.zip", bundle, format=99)
    result = as_json("fleet", "merge", reports, "--model", bundle, "--out", merged := tmp_path / "spring")
    assert sorted(result["merged"]) == [str(reports / "purple.zip"), str(reports / "teal.zip")]
    reasons = {one["file"].rpartition("/")[2]: one["reason"] for one in result["left_out"]}
    expected = {"teal_again": "repeat", "cut": "damaged", "huge": "huge", "nan": "not finite", "other": "another model"}
    expected |= {"newer": "format 99", "covered": "learned nothing"}
    assert len(reasons) == len(expected) and all(words in reasons[f"{name}.zip"] for name, words in expected.items())

    for colour, label in (("teal", "green"), ("purple", "blue")):
        assert accuracy_on(colour, label, tmp_path, bundle) < 0.5 < 0.9 < accuracy_on(colour, label, tmp_path, merged)
    before, after = (as_json("eval", model, table)["attributes"] for model in (bundle, merged))
    assert all(after[name]["accuracy"] >= scores["accuracy"] - 0.03 for name, scores in before.items())
    model = ModelFolder(merged)
    assert model.manifest.release == "spring" and model.has("retention.safetensors")
    assert as_json("classify", tmp_path / "teal/0.png", "--model", merged)["valid"]


def test_a_merge_with_nothing_to_use_makes_no_model(fleet, bundle, tmp_path):
    done = roadscene("fleet", "merge", fleet / "covered.zip", "--model", bundle, "--out", tmp_path / "out", ok=False)
    assert "no model was made" in done.stderr and "covered" in done.stdout and not (tmp_path / "out").exists()


def test_a_vehicles_version_is_exported_whole(fleet, tmp_path):
    state, out = ["--state", fleet / "teal/state"], tmp_path / "out"
    roadscene("export", *state, "--out", out, "--release", "teal 1")
    picture = make_table(tmp_path, 1, roads=["teal"]).with_name("0.png")
    on_vehicle, exported = (as_json("classify", picture, *model) for model in (state, ["--model", out]))
    assert exported["labels"]["road"] == "green" and exported["familiar"] == on_vehicle["familiar"]
    assert exported["probs"]["road"] == pytest.approx(on_vehicle["probs"]["road"], abs=0.01)
    assert ModelFolder(out).manifest.release == "teal 1"
    assert "either MODEL or --state" in roadscene("export", "--out", tmp_path / "none", ok=False).stderr


def test_a_report_holds_no_picture_and_no_single_frames_features(fleet):
    buffer = State(fleet / "teal/state").buffer()
    stored = [np.frombuffer(row[0], np.float16) for row in buffer.db.query("SELECT float16 FROM features")]
    with zipfile.ZipFile(fleet / "teal.zip") as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    averages = load(contents[1])["averages/pooled"]
    frames = np.stack([pooled(features.reshape(-1, averages.shape[1])) for features in stored])
    assert len(averages) <= len(frames) / MEMBERS and np.abs(averages[:, None] - frames).max(2).min() > 1e-3
    assert not any(b"\x89PNG" in content or b"JFIF" in content for content in contents)
    report = json.loads(contents[0])
    assert list(report["hours"]["road"]) == ["red"] and report["updates"][0]["outcome"] == "promoted"


@given(st.integers(0, 60), st.integers(0, 99))
def test_every_frame_is_in_exactly_one_average_of_at_least_eight(count, seed):
    labels = np.random.default_rng(seed).integers(-1, 3, (count, 2))
    averages = Averages.of_frames(*[np.eye(count, 60, dtype=np.float32)] * 3, labels)
    if count < MEMBERS:
        assert averages is None
    else:
        members = averages.pooled[:, :count] > 0
        assert (members.sum(0) == 1).all() and members.sum(1).min() >= MEMBERS


def test_the_vehicle_with_the_covered_lens_comes_first_and_names_stay_text(fleet, tmp_path):
    state, page = ["--state", fleet / "purple/state"], tmp_path / "fleet.html"
    roadscene("fleet", "report", *state, "--out", tmp_path / "markup.zip", "--name", "<img src=x>")
    roadscene("fleet", "report", *state, "--out", tmp_path / "later.zip")
    (tmp_path / "notes.txt").write_text("no report")
    files = [fleet / "teal.zip", fleet / "covered.zip", tmp_path]
    shown = as_json("fleet", "show", *files, "--html", page)
    assert shown["vehicles"][0]["name"] == "covered" and len(shown["vehicles"]) == 3
    assert "(covered)" in shown["vehicles"][0]["concerns"][0]
    assert sorted(one["file"].rpartition("/")[2] for one in shown["passed_over"]) == ["markup.zip", "notes.txt"]
    assert "&lt;img src=x&gt;" in page.read_text() and "<img" not in page.read_text()
    assert roadscene("fleet", "show", *files[:2], "--html", page).stdout.splitlines()[1].startswith("covered")
    assert "no fleet report" in roadscene("fleet", "report", *state, "--out", tmp_path / "notes.txt", ok=False).stderr


@given(st.data())
def test_a_report_with_any_byte_changed_is_read_or_named(fleet, data):
    content = bytearray((fleet / "covered.zip").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (fleet / "changed.zip").write_bytes(content)
    ranked = rank([fleet / "changed.zip"])
    assert (
        [one.name for one in ranked.vehicles] == ["covered"]
        or "damaged" in ranked.passed_over[0].reason
        or "limit" in ranked.passed_over[0].reason
    )


def outvoted(scenes, classes, lifts=None):
    """Each vehicle has ten averages around its scene, all of one class. By default the factory leans to class b."""
    random, claims = np.random.default_rng(0), []
    for number, (scene, label) in enumerate(zip(scenes, classes)):
        summaries = random.normal(scene, 1, (10, 200))
        averages = Averages(summaries, summaries, summaries, np.full((10, 1), label), np.ones((10, 1), bool))
        its_lifts = np.tile(lifts[number] if lifts else (0, 1, 0), (10, 1))
        claims += claims_of(str(number), Schema.of({"weather": "abc"}), averages, its_lifts)
    return [claim.vehicle for claim in claims if why_outvoted([claim], claims)]


def test_a_vehicle_is_outvoted_only_by_those_that_met_the_same_scenes():
    assert outvoted([0, 1, 2], [0, 1, 2]) == []
    assert outvoted([0, 0, 0, 1], [0, 1, 0, 1]) == ["1"]
    assert outvoted([0, 0], [0, 1]) == ["0"]
    assert outvoted([0, 0], [0, 1], lifts=[(0.5, 1, 0), (0, 1, 0)]) == []  # the factory sees more of `a` in the first


def test_the_most_that_a_swin_b_can_have_learned_fits_in_30_mb():
    swin_b = Architecture("swin_b", 224, 7, 128, (2, 2, 18, 2), (4, 8, 16, 32))
    tip = Tip(swin_b, Schema.of({name: "abcdef" for name in "abcdefghi"}))
    last = {name: value for name, value in tip.state_dict().items() if not name.startswith(("blocks", "norm"))}
    summaries, labels = np.zeros((MOST, 1024), np.float32), np.zeros((MOST, 9), np.int64)
    averages = Averages(summaries, summaries, summaries, labels, labels == 0)
    learning = Learning({name: np.zeros(value.shape, np.float16) for name, value in last.items()}, averages)
    assert 20e6 < len(learning.as_file()) < 28e6
