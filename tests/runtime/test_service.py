"""The daemon as a service: systemd, metrics, the journal, `doctor` and the messages' schema."""

import json
import os
import shutil
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE_S, ROOT, as_json, roadscene

from roadscene.runtime.messages import json_schema


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    unit = (ROOT / "configs/roadscene.service").read_text()
    (tmp_path / "roadscene.service").write_text(unit.replace("/opt/roadscene", sys.prefix))
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / "roadscene.service"], capture_output=True, text=True)
    assert done.returncode == 0 and "roadscene" not in done.stderr, done.stderr


def test_it_tells_systemd_that_it_is_ready_and_alive_and_logs_with_priorities(start, clip, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(start.folder / "notify"))
        manager.settimeout(PATIENCE_S)
        (log := start.folder / "daemon.log").touch()
        monkeypatch.setenv("NOTIFY_SOCKET", manager.getsockname())
        monkeypatch.setenv("JOURNAL_STREAM", f"{log.stat().st_dev}:{log.stat().st_ino}")
        daemon = start(clip, "/dev/video63", options=["--loop"])
        assert [manager.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        daemon.events.first(lambda m: m["kind"] == "camera_lost")
    assert "<6>model " in log.read_text() and "<4>camera lost" in log.read_text()


def test_metrics(start, clip):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    daemon = start(clip, options=["--loop"], config=f'metrics = "{address}"')
    daemon.frames.first(lambda m: m["seq"] > 5)
    text = build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read().decode()
    values = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples}
    assert values["roadscene_frames_total", "front"] >= 5 and values["roadscene_camera_valid", "front"] == 1
    assert (
        0 < values["roadscene_latency_seconds", "front", "0.5"] <= values["roadscene_latency_seconds", "front", "0.99"]
    )


def test_doctor_passes_a_sound_set_up_and_gives_a_mend_for_each_fault(bundle, camera, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert as_json("doctor", "--model", bundle, "--source", camera.url, "--state", tmp_path / "new")["ok"]
    (shutil.copytree(bundle, tmp_path / "cut") / "tip.onnx").write_bytes(b"")
    (tmp_path / "c.toml").write_text("buffer.free_floor_mb = 999999999")
    camera.mode = "covered"
    words = [
        "--model",
        tmp_path / "cut",
        "--source",
        camera.url,
        "--source",
        "/dev/video63",
        "--config",
        tmp_path / "c.toml",
    ]
    checks = json.loads(roadscene("doctor", *words, "--json", ok=False).stdout)["checks"]
    failed = {check["check"]: check["detail"] for check in checks if check["result"] == "failed"}
    assert failed.keys() == {"disk", "camera 1", "camera 2", "model"} and all("; " in text for text in failed.values())


def unordered(value):
    """Versions of msgspec list alternatives in different orders."""
    if isinstance(value, list):
        return sorted(map(unordered, value), key=str)
    return {key: unordered(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


def test_the_published_schema_is_the_types_and_real_messages_fit_it(start, clip):
    published = ROOT / "docs/messages.schema.json"
    if os.environ.get("REGENERATE"):
        published.write_text(json.dumps(json_schema(), indent=1) + "\n")
    schema = json.loads(published.read_text())
    assert unordered(schema) == unordered(json_schema()), "run this test with REGENERATE=1"
    everything, seen = start(clip, "/dev/video63", options=["--loop"]).listen(""), set()
    while len(seen) < 6:
        message = everything.receive()
        kind = message.pop("topic").partition("/")[0].title()
        jsonschema.validate(message, {"$ref": f"#/$defs/{kind}", "$defs": schema["$defs"]})
        seen.add((kind, message.get("valid")))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"camera": "front"}, schema)
