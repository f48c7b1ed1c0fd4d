"""What earlier releases stored must open whole, and a folder that is malformed must be refused."""

import json
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, as_json, roadscene

from roadscene.core.errors import RoadsceneError
from roadscene.engines.choice import open_backend
from roadscene.export.signing import refuse_untrusted
from roadscene.fleet.learning import Learning, last_layers
from roadscene.fleet.report_file import LEARNED, read_member
from roadscene.models.checkpoint import load_network
from roadscene.models.manifest import MANIFEST, ModelFolder
from roadscene.runtime.console.round_store import RoundStore

ARCHIVES = sorted((ROOT / "tests/formats").glob("*.tar.xz"))
JSON = st.sampled_from([None, True, 0, -1, 1, 3, 64, 8192, 1e99, "", "x", "../x", [], {}, [1, 1, 1, 1], {"a": []}])


def unpacked(archive, folder):
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_stored_formats_open_whole(archive, start):
    folder, expected = start.folder, unpacked(archive, start.folder)
    for name in ("checkpoint", "bundle", "state"):
        line = as_json("classify", folder / "teal.png", "--state" if name == "state" else "--model", folder / name)
        assert line["probs"]["road"] == pytest.approx(expected[name]["road"], abs=0.1)
    state = ["--state", folder / "state"]
    assert as_json("status", *state)["buffer"] == expected["status"]
    assert len(as_json("buffer", "labels", *state)) == expected["labels"]
    assert (
        f"wrote {expected['status']['frames']} frames" in roadscene("buffer", "export", folder / "out", *state).stdout
    )
    daemon = start(folder / "teal.png", model=None, options=["--loop"]).ready()
    assert daemon.frames.first()["model"] == expected["version"] != daemon.control.rollback().version


def test_format_2_keeps_its_batches_its_withdrawals_and_its_way_back_from_a_lost_ledger(tmp_path):
    expected, state = unpacked(ROOT / "tests/formats/format-2.tar.xz", tmp_path), ["--state", tmp_path / "state"]
    assert as_json("buffer", "import", tmp_path / "exported/labels.csv", *state)["labelled"] == 0
    assert as_json("buffer", "batches", *state) == expected["batches"]
    for ledger in tmp_path.glob("state/lines/*/ledger*.json"):
        ledger.unlink()
    history = as_json("history", *state)
    assert (history["current"], history["versions"]) == (expected["version"], expected["versions"])


def test_the_third_archive_keeps_its_terms_its_alignment_what_was_set_aside_and_its_index(tmp_path):
    expected, state = unpacked(ROOT / "tests/formats/format-3.tar.xz", tmp_path), ["--state", tmp_path / "state"]
    for name in ("checkpoint", "bundle"):
        manifest = ModelFolder(tmp_path / name).manifest
        assert "for tests only" in manifest.terms and "road_type" in manifest.taught.words
    aligned = as_json("classify", tmp_path / "teal.png", *state, "--camera", "rear")["probs"]["road"]
    assert aligned == pytest.approx(expected["rear"]["road"], abs=0.02)
    assert aligned != pytest.approx(expected["state"]["road"], abs=0.1)
    assert as_json("status", *state)["update"]["set_aside"] == expected["set_aside"]
    found = roadscene("find", tmp_path / "index", "road=red", "--json").stdout.splitlines()
    assert len(found) == expected["red in the index"]


def test_a_state_folder_on_an_earlier_starter_goes_on_with_it(start):
    """A small model stands in for that starter, and the daemon is told so."""
    expected = unpacked(ARCHIVES[0], start.folder)
    line = expected["version"].partition("-")[0]
    prelude = f"from roadscene.runtime.versions import install\ninstall.EARLIER_STARTERS = ({line!r},)"
    daemon = start(start.folder / "teal.png", model="starter", options=["--loop"], prelude=prelude).ready()
    assert daemon.frames.first()["model"] == expected["version"]


@pytest.mark.parametrize("name", ["state.json", "lines/*/ledger.json", "buffer.sqlite"])
def test_a_newer_state_is_refused_by_name(name, tmp_path):
    unpacked(ARCHIVES[0], tmp_path)
    (file,) = (tmp_path / "state").glob(name)
    content = file.read_bytes()
    file.write_bytes(content[:63] + b"\x63" + content[64:] if "sqlite" in name else b'{"format": 99}')
    assert "has format 99" in roadscene("rollback", "--state", tmp_path / "state", ok=False).stderr


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    unpacked(ARCHIVES[0], folder := tmp_path_factory.mktemp("stored"))
    shutil.copy(folder / "bundle" / MANIFEST, folder / "whole.json")
    return folder


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, child in children for place in [(*path, key), *places(child, (*path, key))]]


@given(st.data())
def test_any_manifest_works_or_is_refused(stored, data):
    node = manifest = json.loads((stored / "whole.json").read_text())
    *parents, key = data.draw(st.sampled_from([place for place in places(manifest) if place[0] != "files"]))
    for parent in parents:
        node = node[parent]
    node[key] = data.draw(JSON)
    (stored / "bundle" / MANIFEST).write_text(json.dumps(manifest))
    try:
        model = ModelFolder(stored / "bundle")
        open_backend("onnxruntime_cpu", model)
        assert load_network(model).schema.sizes == [3]
    except RoadsceneError as error:
        assert MANIFEST in str(error)


def test_a_bundle_cannot_reach_outside_itself_by_a_link(tmp_path):
    unpacked(ARCHIVES[0], tmp_path)
    (tmp_path / "bundle/tip.onnx").rename(tmp_path / "outside")
    (tmp_path / "bundle/tip.onnx").symlink_to("../outside")
    with pytest.raises(RoadsceneError, match="outside"):
        ModelFolder(tmp_path / "bundle").verified()


def test_the_fourth_archive_keeps_its_way_back_its_pause_its_signature_its_report_and_its_round(tmp_path):
    expected, state = unpacked(ROOT / "tests/formats/format-4.tar.xz", tmp_path), ["--state", tmp_path / "state"]
    status = as_json("status", *state)
    assert status["paused"] and status["release"] == expected["release"]
    refuse_untrusted(ModelFolder(tmp_path / "bundle"), [str(tmp_path / "key.pub")])
    roadscene("fleet", "report", *state, "--out", tmp_path / "later.zip")
    shown = as_json("fleet", "show", tmp_path / "report.zip", tmp_path / "later.zip")
    assert shown["hours"] == expected["hours"] and "later report" in shown["passed_over"][0]["reason"]
    factory = ModelFolder(tmp_path / "bundle")
    assert Learning.from_file(read_member(tmp_path / "report.zip", LEARNED), factory, last_layers(factory))
    assert as_json("rollback", "previous", *state)["version"] == expected["earlier version"]
    store = RoundStore(tmp_path / "round.csv")
    assert store.labelled()[0].labels[0].origin == "console"
    store.undo(expected["answered at"])
    assert store.labelled() == []
