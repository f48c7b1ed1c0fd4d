"""Labels and versions are the user's data: what ordinary use and accidents do to them, through the real commands."""

import shutil

import pytest
from support import QUICK_UPDATES, as_json, import_table, make_table, roadscene, until, zero_page

from roadscene.data.tables import read_table, write_table
from roadscene.models.checkpoint import load_network, load_probes, save_checkpoint
from roadscene.models.manifest import ModelFolder
from roadscene.models.schema import Schema
from roadscene.runtime.client import RoadsceneError
from roadscene.runtime.state import State
from roadscene.runtime.versions.install import tidy
from roadscene.runtime.versions.line import Line

LOOP = {"options": ["--loop"], "prelude": QUICK_UPDATES}


@pytest.fixture
def stopped(start, clip):
    """A state folder after a short drive, as the options that name it."""
    daemon = start(clip, config="buffer.spacing_s = 0.1")
    daemon.to_the_end()
    return ["--state", daemon.state]


def rows_of(folder):
    return [cells for _, cells in read_table(folder / "labels.csv")]


def save_rows(folder, rows):
    write_table(folder / "labels.csv", list(rows[0]), [list(row.values()) for row in rows])
    return folder / "labels.csv"


def test_a_version_that_the_back_end_cannot_load_now_is_passed_over_and_comes_back(start, clip):
    daemon = start(clip, **LOOP).ready()
    daemon.control.update()
    newest = daemon.control.update().version
    daemon.stop()
    (short_of_memory := start.folder / "short").touch()
    prelude = f"""
import os
from roadscene.core.errors import RoadsceneError
from roadscene.engines.backend import Backend
load_tip = Backend.load_tip
def failing(self, model):
    if model.manifest.kind == "tip" and os.path.exists("{short_of_memory}"):
        raise RoadsceneError("out of memory")
    return load_tip(self, model)
Backend.load_tip = failing
"""
    daemon = start(clip, options=["--loop"], prelude=prelude).ready()
    assert daemon.frames.first()["model"].endswith("v0")
    assert "out of memory" in daemon.control.status().troubles["version"]
    assert len(as_json("history", "--state", daemon.state)["versions"]) == 3
    short_of_memory.unlink()
    daemon.frames.first(lambda m: m["model"] == newest)
    until(lambda: not daemon.control.status().troubles)


def test_a_lost_ledger_is_rebuilt_with_its_rollback_and_other_folders_are_left_alone(start, clip):
    daemon = start(clip, **LOOP).ready()
    first, _ = daemon.control.update().version, daemon.control.update()
    daemon.control.rollback()
    daemon.stop()
    line = State(daemon.state).line().path
    shutil.copytree(line / "v1", line / "v1.bak")
    (line.parent / "notes.txt").touch()
    for file in line.glob("ledger*.json"):
        file.unlink()
    daemon = start(clip, **LOOP).ready()
    assert daemon.frames.first()["model"] == first and "ledger rebuilt" in daemon.log.read_text()
    assert daemon.control.update().version.endswith("v3") and not daemon.control.status().troubles
    assert sorted(path.name for path in line.glob("v*")) == ["v1", "v1.bak", "v2", "v3"]


def test_a_ledger_that_cannot_be_read_is_a_trouble_and_update_answers(start, clip):
    daemon = start(clip, **LOOP).ready()
    version = daemon.control.update().version
    files = list(State(daemon.state).line().path.glob("ledger*.json"))
    for file in files:
        file.rename(start.folder / file.name)
        file.mkdir()
    until(lambda: "ledger" in daemon.control.status().troubles)
    with pytest.raises(RoadsceneError, match="ledger"):
        daemon.control.update()
    assert daemon.control.label({"road": "red"}, origin="map", last_s=5).frames
    for file in files:
        file.rmdir()
        (start.folder / file.name).rename(file)
    until(lambda: not daemon.control.status().troubles)
    assert daemon.control.status().model == version


@pytest.mark.parametrize(
    ("thread", "method"),
    [("learner", "updates.learner.Learner._run_and_swap"), ("recorder", "buffer.recorder.Recorder._consider")],
)
def test_a_thread_that_crashes_is_a_trouble_and_nobody_is_left_waiting(start, clip, thread, method):
    module, kind, name = method.rsplit(".", 2)
    prelude = f"from roadscene.runtime.{module} import {kind}; {kind}.{name} = lambda *_: 1 / 0"
    daemon = start(clip, options=["--loop"], prelude=prelude).ready()
    for _ in range(2):
        with pytest.raises(RoadsceneError, match="division by zero"):
            until(daemon.control.update if thread == "learner" else lambda: not label_red(daemon))
    assert "ZeroDivisionError" in until(lambda: daemon.control.status().troubles.get(f"{thread} thread"))
    daemon.stop()
    daemon.log.write_text("")  # its tracebacks are meant


def label_red(daemon):
    return daemon.control.label({"road": "red"}, origin="map", last_s=5)


def test_a_rollback_to_the_current_version_changes_nothing(stopped):
    roadscene("label", "road=red", "--last", "999999d", *stopped)
    before = as_json("status", *stopped)
    assert "nothing has changed" in roadscene("rollback", "factory", *stopped).stdout
    assert as_json("status", *stopped) == before and before["update"]["new_labels"]
    assert as_json("history", *stopped)["history"] == []


def test_labels_given_after_the_buffer_was_lost_and_a_rollback_are_not_set_aside(start, clip, lesson):
    daemon = start(clip, **LOOP).ready()
    import_table(daemon.state, lesson)
    daemon.control.update()
    daemon.stop()
    for file in daemon.state.glob("buffer.sqlite*"):
        file.unlink()
    daemon = start(clip, **LOOP).ready()
    daemon.control.rollback()
    assert label_red(daemon).id == 101 and State(daemon.state).line().ledger().set_aside == [(0, 100)]


def test_an_old_line_keeps_what_it_learned_last(start, clip):
    daemon = start(clip, **LOOP).ready()
    versions = [daemon.control.update().version for _ in range(3)]
    daemon.stop()
    state, events = State(daemon.state), []
    for name in ("aa", "bb", "cc"):
        shutil.copytree(state.line().factory_path, state.lines / name / "factory")
    tidy(Line(state.lines / "cc"), lambda _, detail: events.append(detail["versions"]))
    assert events == [versions[:1]] and not state.line().factory_path.exists()
    assert start(clip, options=["--loop"]).ready().frames.first()["model"] == versions[2]


def test_an_import_is_one_batch_that_one_command_takes_back(stopped, lesson):
    spans = [as_json("label", "road=red", "--last", "1h", "--origin", "map", *stopped)["id"] for _ in range(3)]
    batch = as_json("buffer", "import", lesson, *stopped)["batch"]
    listed = [(b["source"], b["labels"]) for b in as_json("buffer", "batches", *stopped)]
    assert listed == [("map", 1)] * 3 + [("import:labels.csv", 100)]
    assert "from 100 frames" in roadscene("label", "--withdraw-batch", batch, *stopped).stdout
    roadscene("label", "--withdraw", spans[0], "--withdraw", spans[1], *stopped)
    assert [record["id"] for record in as_json("buffer", "labels", *stopped)] == spans[2:]
    roadscene("label", "--withdraw-origin", "map", *stopped)
    assert as_json("status", *stopped)["buffer"]["labelled"] == 0


def test_a_lower_quota_costs_no_label_until_the_user_agrees_and_an_import_must_fit(start, stopped, clip, lesson, table):
    import_table(stopped[1], lesson)
    daemon = start(clip, options=["--loop"], config="buffer.quota_mb = 2").ready()
    assert "buffer trim" in daemon.control.status().troubles["quota"]
    assert "nothing was imported" in roadscene("buffer", "import", table, *stopped, ok=False).stderr
    assert daemon.control.status().buffer.labelled == 100
    roadscene("buffer", "trim", *stopped)
    until(lambda: not daemon.control.status().troubles)
    status = daemon.control.status()
    assert 0 < status.losses.dropped_labelled == 100 - status.buffer.labelled
    assert f"{status.losses.dropped_labelled} labelled frames, for want of room" in roadscene("status", *stopped).stdout


def test_the_daemon_finds_a_bad_page_by_itself_and_status_says_so(start, stopped, clip, lesson, tmp_path):
    import_table(stopped[1], lesson)
    (buffer := State(stopped[1]).buffer()).db.checkpoint()
    inside_a_picture = buffer.db.path.read_bytes().index(buffer.frames.picture(60)[-100:])
    buffer.db.close()
    zero_page(buffer.db.path, inside_a_picture // 4096 + 1)
    daemon = start(clip, options=["--loop"]).ready()
    until(lambda: daemon.control.status().losses.damaged)
    assert "1 frames, 1 of them labelled, to a damaged file" in roadscene("status", *stopped).stdout
    roadscene("buffer", "export", tmp_path / "out", *stopped)
    assert sum(bool(row["road"]) for row in rows_of(tmp_path / "out")) == 99


def test_a_table_from_before_a_withdrawal_does_not_bring_the_label_back(stopped, tmp_path):
    label = as_json("label", "road=blue", "--last", "1h", "--origin", "map", *stopped)["id"]
    roadscene("buffer", "queue", tmp_path, "--budget", 3, *stopped)
    roadscene("label", "--withdraw", label, *stopped)
    table = save_rows(tmp_path, [row | {"road_type": "none"} for row in rows_of(tmp_path)])
    roadscene("buffer", "import", table, *stopped)
    assert [record["labels"] for record in as_json("buffer", "labels", *stopped)] == [{"road_type": "none"}] * 3


def test_time_camera_and_origins_survive_export_and_import_and_an_emptied_cell_counts(start, stopped, tmp_path):
    roadscene("label", "road=red", "--last", "1h", "--origin", "map", *stopped)
    roadscene("label", "road_type=none", "--last", "1h", *stopped)
    given_at = {record["origin"]: record["time"] for record in as_json("buffer", "labels", *stopped)}
    roadscene("buffer", "export", tmp_path / "first", *stopped)
    rows = rows_of(tmp_path / "first")
    assert all(row["captured_camera"] == "front" and row["captured_at"] for row in rows)

    elsewhere = [
        "--state",
        shutil.copytree(stopped[1], tmp_path / "other", ignore=shutil.ignore_patterns("*.sock", "buffer*")),
    ]
    roadscene("buffer", "import", tmp_path / "first/labels.csv", *elsewhere)
    roadscene("buffer", "export", tmp_path / "second", *elsewhere)
    assert rows_of(tmp_path / "second") == rows
    assert {record["origin"]: record["time"] for record in as_json("buffer", "labels", *elsewhere)} == given_at

    table = save_rows(tmp_path / "first", [rows[0] | {"road": ""}, *rows[1:]])
    assert as_json("buffer", "import", table, *stopped)["labelled"] == 1
    roadscene("buffer", "export", tmp_path / "third", *stopped)
    assert [row["road"] for row in rows_of(tmp_path / "third")] == [""] + ["red"] * (len(rows) - 1)


def test_after_another_model_only_its_labels_count_and_its_own_tables_are_taken(
    start, stopped, clip, checkpoint, tmp_path
):
    import_table(stopped[1], make_table(tmp_path / "data", 8, splits=["train"]))
    network = load_network(ModelFolder(checkpoint))
    network.tip.schema = Schema.of({"road": ["x", "y", "z"], "light": ["on", "off"]})
    start(clip, model=save_checkpoint(network, load_probes(ModelFolder(checkpoint)), tmp_path / "m").path).to_the_end()
    status = as_json("status", *stopped)
    assert (status["buffer"]["labelled"], status["update"]["new_labels"]) == (8, 0)
    for command in ("queue", "export"):
        roadscene("buffer", command, tmp_path / command, *stopped)
        rows = [row | {"light": "on"} for row in rows_of(tmp_path / command)]
        roadscene("buffer", "import", save_rows(tmp_path / command, rows), *stopped)
    assert as_json("status", *stopped)["update"]["new_labels"] == status["buffer"]["frames"]


def test_a_state_folder_may_be_a_partition_of_its_own(start, clip):
    (start.folder / "state/lost+found").mkdir(parents=True)
    assert start(clip).to_the_end()


def test_a_report_replaces_only_a_report(bundle, table, tmp_path):
    before = table.read_bytes()
    assert "is no report" in roadscene("eval", bundle, table, "--report", table, ok=False).stderr
    assert table.read_bytes() == before
    for _ in range(2):
        roadscene("eval", bundle, table, "--report", tmp_path / "report.html")
