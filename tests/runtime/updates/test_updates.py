"""Labels in, update, swap and rollback, through the real daemon and its child process."""

import json
import re
import time
from itertools import pairwise

import cv2
import psutil
import pytest
from support import ROADS, as_json, drive, import_table, make_table, picture, roadscene, until, write_clip

from roadscene.data.tables import read_table, write_table
from roadscene.export.command import export
from roadscene.models.checkpoint import load_network, load_probes, save_checkpoint
from roadscene.models.manifest import ModelFolder
from roadscene.runtime.client import RoadsceneError
from roadscene.runtime.state import State
from roadscene.runtime.versions.ledger import Ledger, Version


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    """A sensor that calls red blue."""
    return make_table(tmp_path_factory.mktemp("wrong"), 100, seed=3, splits=["train"], relabel={"red": "blue"})


def child_of(daemon):
    return until(psutil.Process(daemon.process.pid).children)[0]


def test_an_update_is_swapped_in_survives_a_restart_and_is_rolled_back(start, bundle, lesson, table, tmp_path):
    clip = write_clip(tmp_path / "teal.avi", drive("teal", 30))
    daemon = start(clip, options=["--loop"]).ready()
    factory, state = daemon.control.status().model, ["--state", daemon.state]
    assert daemon.frames.first()["attributes"]["road"]["label"] != "green"
    assert "imported 100" in roadscene("buffer", "import", lesson, *state).stdout
    outcome = as_json("update", *state)
    assert outcome["outcome"] == "promoted" and outcome["version"] != factory, outcome
    assert daemon.events.first(lambda m: m["kind"] == "update_promoted")["detail"]["trials"]
    messages = [*daemon.frames.drain(), daemon.frames.first(lambda m: m["attributes"]["road"]["label"] == "green")]
    assert all(m["valid"] for m in messages) and sum(a["model"] != b["model"] for a, b in pairwise(messages)) == 1
    before, after = (as_json("eval", *words)["attributes"] for words in ((bundle, table), (table, *state)))
    assert all(after[name]["accuracy"] > scores["accuracy"] - 0.03 for name, scores in before.items()), (before, after)
    assert "no frame has been labelled" in daemon.control.update().reason
    daemon.stop()

    daemon = start(
        clip, model=None, options=["--loop"], config='update.every = "1s"\nupdate.min_new_labels = 5'
    ).ready()
    assert daemon.frames.first()["model"] == outcome["version"]
    assert as_json("rollback", *state)["version"] == daemon.control.status().model == factory
    import_table(daemon.state, make_table(tmp_path / "more", 8, seed=9, splits=["train"]))
    assert "too little" in daemon.events.first(lambda m: m["kind"] == "update_skipped")["detail"]["reason"]
    daemon.stop()
    assert as_json("status", *state)["model"] == factory
    history = as_json("history", *state)
    assert [entry["outcome"] for entry in history["history"]] == ["promoted", "skipped", "rollback", "skipped"]
    assert "nothing to roll back" in roadscene("rollback", *state, ok=False).stderr
    assert as_json("rollback", "v1", *state)["version"] == outcome["version"]


@pytest.mark.parametrize("guard", ["retention", "probes"])
def test_wrong_labels_are_rejected(start, clip, bundle, checkpoint, wrong, guard):
    daemon = start(clip, model=bundle if guard == "retention" else checkpoint)
    factory = daemon.to_the_end()[-1]["model"]
    import_table(daemon.state, wrong)
    outcome = as_json("update", "--state", daemon.state)
    assert (outcome["outcome"], outcome["version"]) == ("rejected", factory)
    assert (
        "from import:labels.csv contradict the model" in outcome["reason"] and "--withdraw-batch" in outcome["reason"]
    )
    status = as_json("status", "--state", daemon.state)["update"]
    assert (status["new_labels"], status["waiting_labels"]) == (0, 100)
    assert all(
        trial["objections"] and bool(trial["retention"]) == (guard == "retention") for trial in outcome["trials"]
    )


def test_a_batch_that_contradicts_the_model_is_set_aside_and_the_good_one_is_learned(start, clip, lesson, tmp_path):
    daemon = start(clip)
    daemon.to_the_end()
    state, swap = ["--state", daemon.state], {"red": "blue", "blue": "green", "green": "red"}
    swapped = make_table(tmp_path, 60, seed=5, splits=["train"], relabel=swap).rename(tmp_path / "swapped.csv")
    batch = import_table(daemon.state, swapped).batch
    import_table(daemon.state, lesson)
    outcome = as_json("update", *state)
    assert outcome["outcome"] == "promoted" and [entry["batch"] for entry in outcome["set_aside"]] == [batch], outcome
    assert re.search(r"better on \d+ held-out frames.*costs.*swapped.csv contradict the model", outcome["reason"])
    assert as_json("classify", lesson.with_name("0.png"), *state)["familiar"]
    assert f"--put-back {batch}" in roadscene("status", *state).stdout
    assert "not set aside" in roadscene("label", "--put-back", batch + 1, *state, ok=False).stderr
    roadscene("label", "--put-back", batch, *state)
    status = as_json("status", *state)["update"]
    assert (status["waiting_labels"], status["set_aside"]) == (60, [])


def test_an_update_tells_its_stage_goes_on_after_a_kill_and_can_be_cancelled(start, clip, lesson):
    slow = {"options": ["--loop"], "config": "update.epochs = 100000"}
    daemon = start(clip, **slow).ready()
    import_table(daemon.state, lesson)
    daemon.control.start_update()
    until(lambda: "training candidate 1" in (daemon.control.status().update.stage or ""))
    daemon.process.kill()
    daemon.process.wait()
    daemon = start(clip, **slow).ready()
    until(lambda: daemon.control.status().update.stage)
    roadscene("update", "--cancel", "--state", daemon.state)
    assert "cancelled" in daemon.events.first(lambda m: m["kind"] == "update_skipped")["detail"]["reason"]
    cut_off, cancelled = as_json("history", "--state", daemon.state)["history"]
    assert "cut off" in cut_off["reason"] and "cancelled" in cancelled["reason"]
    assert daemon.control.status().update.new_labels == 100
    with pytest.raises(RoadsceneError, match="no update is running"):
        daemon.control.cancel_update()


def test_with_no_labels_a_strange_camera_is_aligned_on_the_schedule_and_can_be_rolled_back(start, bundle, tmp_path):
    scenes = [picture(ROADS[n % 3], ("none", "na")[n % 2], seed=n) for n in range(400)]
    tinted = [cv2.add(scene, (0, 30, 30, 0)) for scene in scenes]
    for camera, pictures in (("front", scenes), ("rear", tinted)):
        (tmp_path / camera).mkdir()
        for number, image in enumerate(pictures):
            cv2.imwrite(str(tmp_path / camera / f"{number}.png"), image)
    config = 'buffer.spacing_s = 0.01\ncamera.folder_fps = 50\nupdate.every = "1s"'
    daemon = start(tmp_path / "front", f"rear={tmp_path / 'rear'}", options=["--loop"], config=config).ready()
    outcome = daemon.events.first(lambda m: m["kind"] == "update_promoted")["detail"]
    assert outcome["aligned"] == ["rear"] and "no labels" in outcome["reason"]
    shares = {name: camera.shares for name, camera in daemon.control.status().cameras.items()}
    assert shares["front"].unfamiliar < 0.3 < shares["rear"].unfamiliar
    daemon.stop()

    def probs(*options):
        return as_json("classify", tmp_path / "rear/0.png", "--state", daemon.state, *options)["probs"]

    factorys = as_json("classify", tmp_path / "rear/0.png", "--model", bundle)["probs"]
    assert probs() == factorys != probs("--camera", "rear")
    roadscene("rollback", "factory", "--state", daemon.state)
    assert State(daemon.state).line().ledger().cameras_rolled_back == ["rear"]


def test_a_client_that_keeps_asking_for_the_status_does_not_put_the_schedule_off(start, clip, lesson):
    daemon = start(clip, options=["--loop"], config='update.every = "1s"').ready()
    import_table(daemon.state, lesson)
    until(lambda: daemon.control.status().update.state == "running")


def test_a_scheduled_update_waits_for_parking_and_pauses_on_driving_off(start, clip, lesson):
    daemon = start(clip, options=["--loop"], config='update.every = "1s"\nupdate.only_parked = true').ready()
    import_table(daemon.state, lesson)
    time.sleep(2.5)
    assert daemon.control.status().update.state == "idle" and not daemon.events.drain()
    daemon.control.parked(True)
    child = child_of(daemon)
    daemon.control.parked(False)
    until(lambda: child.status() == psutil.STATUS_STOPPED and daemon.control.status().update.state == "paused")
    assert daemon.control.label({"road": "red"}, origin="map", last_s=1).frames
    daemon.control.start_update()
    assert len(psutil.Process(daemon.process.pid).children()) == 1
    daemon.control.parked(True)
    daemon.events.first(lambda m: m["kind"] == "update_promoted")


@pytest.mark.parametrize(
    ("config", "cause"),
    [("", "killed by signal 9"), ("update.time_limit_s = 1", "time_limit_s"), ("update.memory_mb = 20", "memory_mb")],
)
def test_an_update_that_is_killed_or_breaks_a_cap_harms_nothing(start, clip, lesson, config, cause):
    daemon = start(clip, options=["--loop"], config=config).ready()
    import_table(daemon.state, lesson)
    daemon.control.start_update()
    if not config:
        child_of(daemon).kill()
    assert cause in daemon.events.first(lambda m: m["kind"] == "update_skipped")["detail"]["reason"]
    status = daemon.control.status()
    assert cause in status.update.last.reason and status.update.new_labels == 100
    assert all(m["valid"] for m in daemon.frames.drain())


def test_another_model_keeps_the_frames_and_labels_and_recomputes_their_features(start, clip, checkpoint, lesson):
    first = start(clip)
    before, state = first.to_the_end()[-1]["model"], State(first.state)
    import_table(state.path, lesson)
    assert state.buffer().status().labelled == 100
    network = load_network(ModelFolder(checkpoint)).requires_grad_(False)
    network.trunk.merge.reduction.weight *= 1.001
    export(save_checkpoint(network, load_probes(ModelFolder(checkpoint)), start.folder / "c"), start.folder / "b")
    roadscene("label", "road=red", "--last", "10m", "--state", first.state)
    kept = state.buffer().status()
    assert start(clip, model=start.folder / "b").to_the_end()[-1]["model"] != before
    assert state.buffer().status().labelled == kept.labelled > 100
    outcome = as_json("update", "--state", first.state)
    assert outcome["trials"], outcome
    trunks = "SELECT DISTINCT trunk FROM features JOIN marks USING (frame)"
    ((trunk,),) = state.buffer().db.execute(trunks).fetchall()
    assert trunk.startswith(ModelFolder(start.folder / "b").manifest.files["trunk.safetensors"])


def test_frames_go_out_to_be_labelled_and_come_back(start, clip, table, tmp_path):
    daemon = start(clip, options=["--loop"], config="buffer.spacing_s = 0.01").ready()
    state = ["--state", daemon.state]
    until(lambda: daemon.control.status().buffer.frames >= 10)
    with pytest.raises(RoadsceneError, match="use one of: road, road_type"):
        daemon.control.label({"raod": "red"}, origin="map", last_s=5)
    done = as_json("label", "Road Type=None", "--last", "60s", "--origin", "=map", *state)
    daemon.stop()
    frames = as_json("status", *state)["buffer"]["frames"]
    roadscene("buffer", "queue", tmp_path / "queue", "--budget", 4, *state)
    asked = [[cells["path"], "Red"] for _, cells in read_table(tmp_path / "queue/labels.csv")]
    write_table(tmp_path / "queue/labels.csv", ["path", "road"], asked)
    assert "imported 4 " in roadscene("buffer", "import", tmp_path / "queue/labels.csv", *state).stdout
    roadscene("buffer", "export", tmp_path / "all", *state)
    rows = [cells for _, cells in read_table(tmp_path / "all/labels.csv")]
    assert (len(rows), sum(row["road"] == "red" for row in rows)) == (frames, 4)
    assert "'=map" in (tmp_path / "all/labels.csv").read_text()
    roadscene("label", "--withdraw", done["id"], *state)
    assert {record["origin"] for record in as_json("buffer", "labels", *state)} == {"import:labels.csv"}
    assert "never imported" in roadscene("buffer", "import", table, "--split", "test", *state, ok=False).stderr
    roadscene("buffer", "purge", *state)
    assert json.loads(roadscene("status", "--json", *state).stdout)["buffer"]["frames"] == 0


def test_pruning_a_version_keeps_the_way_back():
    ledger = Ledger(current=3, versions={1: Version(0, 1), 2: Version(1, 2), 3: Version(2, 3)})
    assert ledger.prune(keep=1) == [1] and ledger.lineage(3) == [3, 2, 0]
