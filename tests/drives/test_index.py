"""`index` and `find`, as users run them, and as DuckDB reads the result."""

import json
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import cv2
import duckdb
import numpy as np
import pyarrow as pa
import pytest
from footage import START_NS, write_bag, write_video
from hypothesis import given
from hypothesis import strategies as st
from mcap.reader import make_reader
from support import as_json, drive, only_loopback, picture, roadscene

from roadscene.data.examples import read_unlabelled
from roadscene.data.videos import video_frames
from roadscene.drives.index.folder import TEXT, joined


@pytest.fixture(scope="module")
def drives(tmp_path_factory):
    """Ten seconds each of red, blue and teal on a card, with one green frame among the red, and a bag."""
    folder = tmp_path_factory.mktemp("drives")
    seconds = [*["red"] * 4, "green", *["red"] * 5, *["blue"] * 10, *["teal"] * 10]
    frames = [picture(road, seed=second) for second, road in enumerate(seconds) for _ in range(25)]
    write_video(folder / "<b>20240101_120000.mp4", frames, crf="12")
    write_bag(folder / "bag", "mcap")
    return folder


@pytest.fixture(scope="module")
def index(drives, bundle, tmp_path_factory):
    out = tmp_path_factory.mktemp("index")
    assert as_json("index", drives, "--out", out, "--model", bundle) == {"new": 2, "parts": 2}
    return out


def found(*words):
    return [json.loads(line) for line in roadscene("find", *words, "--json").stdout.splitlines()]


def test_find_gives_smoothed_stretches_with_their_time_and_place(index):
    in_the_bag, on_the_card = found(index, "Road=Red", "road_type=none")
    assert (in_the_bag["camera"], in_the_bag["time"], in_the_bag["latitude"]) == ("front", "2023-11-14T22:13:20Z", 48)
    assert (on_the_card["start_s"], on_the_card["end_s"], on_the_card["latitude"]) == (0, 10, None)
    began = datetime.fromisoformat(on_the_card["time"].replace("Z", "+00:00"))
    assert began.timestamp() == datetime(2024, 1, 1, 12).timestamp()
    assert (
        found(index, "road=red", "--since", "2023-12-01")
        == found(index, "road=red", "--at-least", "5s")
        == [on_the_card]
    )
    assert [line["camera"] for line in found(index, "road=green,blue", "--until", "2023-12-01")] == ["rear"]
    assert "unknown road class 'pink'" in roadscene("find", index, "road=pink", ok=False).stderr
    assert "is not an index" in roadscene("find", index.parent, ok=False).stderr


def test_find_knows_the_unfamiliar_and_what_is_like_a_picture(index, tmp_path):
    assert any(line["start_s"] <= 20 and line["end_s"] == 30 for line in found(index, "--unfamiliar"))
    cv2.imwrite(str(tmp_path / "like.png"), picture("green", seed=77))
    best, second = found(index, "--like", tmp_path / "like.png", "--limit", 2)
    assert best["start_s"] <= 4 < best["end_s"] < 10 and best["score"] > second["score"]
    assert "--teacher" in roadscene("find", index, "--words", "a tram", ok=False).stderr


def test_stretches_become_clips_a_pool_and_a_page(index, tmp_path):
    outputs = ["--clips", tmp_path / "clips", "--pool", tmp_path / "pool", "--html", tmp_path / "page.html"]
    _, on_the_card = found(index, "road=blue", *outputs)
    from_the_bag, from_the_card = (
        [f.image() for f in video_frames(c, pytest.fail)] for c in sorted(tmp_path.glob("clips/*"))
    )
    assert len(from_the_card) == 25 * (on_the_card["end_s"] - on_the_card["start_s"]) and on_the_card["start_s"] == 10
    assert all(frames[0].mean((0, 1)).argmax() == 0 for frames in (from_the_bag, from_the_card))
    assert len({example.group for example in read_unlabelled(tmp_path / "pool/pool.csv")}) == 2
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/jpeg") == 2 and "&lt;b&gt;2024" in page and "<b>" not in page


def test_duckdb_reads_it_and_agrees_with_the_summary(index):
    theirs = dict(
        duckdb.sql(f"SELECT road, sum(end_s - start_s) / 3600 FROM '{index}/*.parquet' GROUP BY road").fetchall()
    )
    ours = {row["road"]: row["hours"] for row in as_json("index", "--out", index, "--summary", "--by", "road")}
    assert {road: hours for road, hours in ours.items() if hours} == pytest.approx(theirs, abs=1e-4)
    assert ours["red"] == pytest.approx(11.1 / 3600, abs=1e-4)
    assert {"road": "red", "road_type": "na", "hours": 0} in as_json("index", "--out", index, "--summary")


def test_a_second_run_does_only_what_is_new_or_has_changed(tmp_path, bundle):
    (card := tmp_path / "card").mkdir()
    command = ["index", card, "--out", tmp_path / "index"]
    for name in ("1", "2"):
        write_video(card / f"{name}.mp4", drive("red", 30))
    (card / "3.mp4").write_bytes(bytes(100))
    assert "3.mp4 is damaged" in roadscene(*command, "--model", bundle, ok=False).stderr
    (card / "3.mp4").unlink()
    (card / "1.mp4").unlink()
    write_video(card / "2.mp4", drive("blue", 30))
    (tmp_path / "index/_stretches").unlink()  # as a kill would leave it
    assert [as_json(*command) for _ in range(2)] == [{"new": 1, "parts": 2}, {"new": 0, "parts": 2}]
    assert [Path(line["path"]).name for line in found(tmp_path / "index", "road=red")] == ["1.mp4"]
    assert "another --every" in roadscene(*command, "--every", "2s", ok=False).stderr


def test_images_of_one_folder_are_each_indexed_once_however_the_runs_divide_them(tmp_path, bundle):
    for name in "abc":
        cv2.imwrite(str(tmp_path / f"{name}.png"), picture("red"))
    for names, so_far in (("a", "a"), ("b", "ab"), ("ab", "ab"), ("bc", "abc"), ("ab", "abc")):
        images = [tmp_path / f"{name}.png" for name in names]
        roadscene("index", *images, "--out", tmp_path / "index", "--model", bundle)
        assert sorted(Path(line["path"]).stem for line in found(tmp_path / "index", "road=red")) == list(so_far)


@pytest.mark.slow
def test_with_the_teacher_a_sentence_finds_its_picture(tmp_path, bundle):
    (tmp_path / "photos").mkdir()
    for road in ("red", "green", "blue"):
        cv2.imwrite(str(tmp_path / f"photos/{road}.png"), picture(road))
    roadscene("index", tmp_path / "photos", "--out", tmp_path / "index", "--model", bundle, "--teacher")
    assert found(tmp_path / "index", "--words", "green stripes")[0]["path"].endswith("green.png")


@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.booleans()), min_size=1, max_size=20))
def test_joining_keeps_the_time_of_each_class_and_joins_all_that_it_can(steps):
    starts = np.cumsum([1.0 + is_after_a_gap for _, is_after_a_gap in steps])
    rows = pa.table({"start_s": starts, "end_s": starts + 1, "road": pa.array([road for road, _ in steps], TEXT)})
    stretches = joined(rows, ["road"]).to_pylist()
    for road in ("a", "b", None):
        assert sum(s["end_s"] - s["start_s"] for s in stretches if s["road"] == road) == [r for r, _ in steps].count(
            road
        )
    assert all(a["road"] != b["road"] or a["end_s"] < b["start_s"] for a, b in zip(stretches, stretches[1:]))  # noqa: RUF007


def test_classify_writes_an_mcap_on_the_recordings_own_clock(drives, bundle, tmp_path):
    roadscene("classify", drives / "bag", "--topic", "rear", "--model", bundle, "--mcap", tmp_path / "labels.mcap")
    with (tmp_path / "labels.mcap").open("rb") as file:
        (schema, channel, message), *rest = make_reader(file).iter_messages()
    assert (channel.topic, message.log_time, len(rest)) == ("/roadscene/rear", START_NS + 5, 19)
    assert json.loads(message.data)["labels"]["road"] == "blue" and "labels" in json.loads(schema.data)["properties"]


TWO_NODES = """
import os, subprocess, sys
from ray.cluster_utils import Cluster
small = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
cluster.add_node(**small)
try:
    status = subprocess.run(sys.argv[1:], env=os.environ | {"RAY_ADDRESS": cluster.address}).returncode
finally:
    cluster.shutdown()
sys.exit(status)
"""


@pytest.mark.ray
def test_two_ray_nodes_give_the_same_index(drives, index, bundle, tmp_path):
    command = [sys.executable, "-m", "roadscene", "index", drives, "--out", tmp_path, "--model", bundle, "--ray"]
    quiet = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(
        only_loopback(sys.executable, "-c", TWO_NODES, *command), env=quiet, capture_output=True, text=True
    )
    assert done.returncode == 0 and re.search("2 workers on 2 nodes", done.stderr), done.stderr
    assert found(tmp_path, "road=red,blue") == found(index, "road=red,blue") != []
