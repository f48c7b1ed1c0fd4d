"""The offline commands, and what a user's mistakes get."""

import json

import cv2
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, as_json, drive, roadscene, write_clip

from roadscene.core.errors import RoadsceneError
from roadscene.core.settings import _keys, load_settings
from roadscene.data.tables import read_table
from roadscene.data.videos import video_frames
from roadscene.runtime.settings import DaemonSettings
from roadscene.train.settings import TrainSettings


def test_classify_goes_on_past_a_bad_file(bundle, table, clip, tmp_path):
    (bad := tmp_path / "bad.jpg").write_bytes(b"no")
    done = roadscene("classify", table.with_name("0.png"), bad, clip, "--model", bundle, "--json", ok=False)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["frame"] for line in lines] == [0, *range(45)] and "bad.jpg is damaged" in done.stderr
    assert lines[-1].keys() >= {"path", "frame", "labels", "probs", "camera", "valid", "reason", "familiar"}
    assert lines[-1]["labels"]["road"] == "red"


def test_classify_writes_a_table_a_video_and_a_timeline(bundle, tmp_path):
    clip = write_clip(tmp_path / "=drive.avi", drive("red", 30) + drive("blue", 40), fps=20)
    outputs = ["--csv", tmp_path / "a.csv", "--video", tmp_path / "a.mp4", "--timeline", tmp_path / "a.png"]
    assert not roadscene("classify", clip, "--model", bundle, *outputs).stdout
    rows = [cells for _, cells in read_table(tmp_path / "a.csv")]
    assert [row["road"] for row in rows] == ["red"] * 30 + ["blue"] * 40 and rows[20]["seconds"] == "1.000"
    assert "'=drive.avi" in (tmp_path / "a.csv").read_text()
    frames = [(frame.image(), frame.interval_s) for frame in video_frames(tmp_path / "a.mp4", pytest.fail)]
    assert len(frames) == 70 and frames[1][1] == pytest.approx(0.05)
    assert frames[0][0][:30].mean() < 0.8 * frames[0][0][45:].mean()
    assert cv2.imread(str(tmp_path / "a.png")).shape[1] == 1100
    assert "exists already" in roadscene("classify", clip, "--video", clip, ok=False).stderr


def test_bench_times_the_real_daemon(bundle):
    report = as_json("bench", "--model", bundle, "--backend", "onnxruntime_cpu", "--cameras", 2, "--frames", 10)
    (result,) = report["results"]
    assert result["backend"] == "onnxruntime_cpu (fp32)"
    assert 0 < result["end_to_end"]["median_ms"] <= result["end_to_end"]["p99_ms"]
    assert result["processor_s_a_minute"] > 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["status", "--state", "nowhere"], "not a state folder"),
        (["console", "--state", "nowhere"], "not a state folder"),
        (["run", "--source", "nothing.mp4"], "no source"),
        (["run", "--source", "0", "--backend", "cuda"], "use auto or one of"),
        (["run", "--config", "nothing.toml"], "No such file"),
        (["label", "weather", "--last", "30s"], "write it like"),
        (["eval", "nowhere", "t.csv"], "has no model.json"),
        (["watch", "--connect", "5556"], "write it like"),
        (["clasify"], "See --help"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(words, cause, tmp_path):
    (line,) = roadscene(*words, ok=False, cwd=tmp_path).stderr.splitlines()
    assert cause in line and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pubish = 'x'", "did you mean 'publish'"),
        ("quota_mb = 5", "did you mean 'buffer.quota_mb'"),
        ("[update]\nevry = '1h'", "did you mean 'update.every'"),
        ("[buffer]\nquota_mb = -1", "buffer.quota_mb"),
        ("threads = 'two'", "Expected `int`"),
        ("#" * (1 << 21), "1 MiB limit"),
        ("a = " + "[" * 5000, "c.toml"),
    ],
    ids=range(7),
)
def test_a_bad_config_is_refused_with_the_mend(text, cause, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(RoadsceneError, match=cause):
        load_settings(DaemonSettings, tmp_path / "c.toml")


VALUES = ["1", "-1", "1e400", "nan", "9" * 5000, '"x"', "[]", "[1]", "{}", "true", "2027-01-01", "'", "", "\0"]


@given(st.lists(st.tuples(st.sampled_from(sorted(_keys(DaemonSettings))), st.sampled_from(VALUES)), max_size=3))
def test_any_config_is_read_or_refused(tmp_path_factory, lines):
    (path := tmp_path_factory.getbasetemp() / "any.toml").write_text("\n".join(map(" = ".join, lines)))
    try:
        settings = load_settings(DaemonSettings, path)
        assert msgspec.json.decode(msgspec.json.encode(settings), type=DaemonSettings) == settings
    except RoadsceneError as error:
        assert "any.toml" in str(error)


def test_the_shipped_configs_load_and_the_docs_list_every_key():
    assert load_settings(DaemonSettings, ROOT / "configs/daemon.toml").sources
    dsi = load_settings(TrainSettings, ROOT / "configs/dsi.toml").schema
    assert (len(dsi), sum(map(len, dsi.values()))) == (7, 24)
    assert all(load_settings(TrainSettings, ROOT / f"configs/{n}.toml").schema for n in ("bdd100k", "road_surface"))
    page, keys = (ROOT / "docs/configuration.md").read_text(), _keys(DaemonSettings) | _keys(TrainSettings)
    assert [key for key in keys if f"`{key}`" not in page and f"`{key}." not in page] == []
