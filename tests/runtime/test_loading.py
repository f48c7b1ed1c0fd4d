"""Another model in a running daemon: the switch, the way back, signatures, and kills on the way."""

import random
import shutil
import time
from itertools import pairwise

import pytest
import torch
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from support import QUICK_UPDATES, as_json, record, roadscene, until

from roadscene.export.bundle import write_bundle
from roadscene.export.release import Release
from roadscene.models import manifest as files
from roadscene.models.checkpoint import load_network, load_probes, save_checkpoint
from roadscene.models.manifest import ModelFolder
from roadscene.runtime.client import RoadsceneError
from roadscene.runtime.state import State

SLOW_CAMERA = {"options": ["--loop", "--rate", "5"]}


@pytest.fixture(scope="module")
def other(tmp_path_factory, bundle):
    """A model that says green of everything."""
    folder, model = tmp_path_factory.mktemp("other"), ModelFolder(bundle)
    network = load_network(model)
    with torch.no_grad():
        network.tip.heads[0].bias[model.schema.attributes["road"].index("green")] += 100
    write_bundle(save_checkpoint(network, load_probes(model), folder / "checkpoint"), folder / "green")
    Release(folder / "green").stamp(folder / "green")
    return folder / "green"


def key_pair(folder, name):
    key, private, public = Ed25519PrivateKey.generate(), folder / f"{name}.pem", folder / f"{name}.pub"
    private.write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))
    return private, public


def test_a_load_outlasts_a_restart_and_a_rollback_returns_to_the_updates_before(start, clip, other):
    daemon = start(clip, prelude=QUICK_UPDATES, **SLOW_CAMERA).ready()
    updated, state = daemon.control.update().version, ["--state", daemon.state]
    loaded = as_json("load", other, *state)
    assert (loaded["previous"], loaded["release"]) == (updated, "green") and updated.endswith("-v1")
    assert daemon.frames.first(lambda m: m["attributes"]["road"]["label"] == "green")["model"] == loaded["version"]
    assert "release green" in roadscene("status", *state).stdout
    daemon.stop()

    daemon = start(clip, **SLOW_CAMERA).ready()  # with the first MODEL, as a service would be
    assert daemon.frames.first()["model"] == loaded["version"]
    assert as_json("history", *state)["earlier_models"] == [updated]
    assert as_json("rollback", *state)["version"] == updated
    assert daemon.frames.first(lambda m: m["attributes"]["road"]["label"] == "red")["model"] == updated
    daemon.stop()
    assert as_json("load", other, *state)["version"] == as_json("status", *state)["model"] == loaded["version"]
    assert as_json("rollback", "previous", *state)["version"] == updated


def test_loads_lose_no_message(start, clip, bundle, other, campaign):
    daemon, loads = start(clip, **SLOW_CAMERA).ready(), 20 if campaign else 3
    for number in range(loads):
        version = daemon.control.load([other, bundle][number % 2]).version
        time.sleep(0.5)
    messages = daemon.frames.drain()
    drops = daemon.control.status().cameras["front"].drops  # which a busy machine has, with or without a load
    assert all(m["valid"] for m in messages) and messages[-1]["model"] == version
    assert sum(b["seq"] - a["seq"] - 1 for a, b in pairwise(messages)) <= drops
    assert sum(a["model"] != b["model"] for a, b in pairwise(messages)) <= loads


def test_the_old_model_goes_on_when_the_new_one_fails_its_checks(start, clip, bundle, other, tmp_path):
    daemon = start(clip, **SLOW_CAMERA).ready()
    before = daemon.control.status().model
    wrong = shutil.copytree(other, tmp_path / "wrong")
    shutil.copy(bundle / files.TIP_GRAPH, wrong)
    with pytest.raises(RoadsceneError, match="checksum"):
        daemon.control.load(wrong)
    ModelFolder.seal(wrong, ModelFolder(wrong).manifest, [files.TIP_GRAPH])
    for model, reason in ((wrong, "reference"), (tmp_path / "absent", "model.json")):
        assert reason in roadscene("load", model, "--state", daemon.state, ok=False).stderr
    assert daemon.events.first(lambda m: m["kind"] == "load_failed")
    assert all(m["valid"] and m["model"] == before for m in daemon.frames.drain())
    assert [path.name for path in (daemon.state / "lines").iterdir() if path.is_dir()] == [before[:8]]


def test_a_daemon_with_trusted_keys_takes_only_what_they_signed(start, clip, bundle, other, tmp_path):
    (ours, trusted), (theirs, _) = key_pair(tmp_path, "ours"), key_pair(tmp_path, "theirs")
    roadscene("export", bundle, "--out", tmp_path / "signed", "--sign", ours)
    assert (
        "no Ed25519 private" in roadscene("export", bundle, "--out", tmp_path / "x", "--sign", trusted, ok=False).stderr
    )
    refused = start(clip, options=["--trust", trusted])
    assert refused.process.wait() == 1 and "is not signed" in refused.log.read_text()

    daemon = start(clip, model=tmp_path / "signed", options=["--loop", "--trust", trusted]).ready()
    copy = shutil.copytree(other, tmp_path / "copy")
    Release(copy, key_file=theirs).stamp(copy)
    with pytest.raises(RoadsceneError, match="not among the trusted keys"):
        daemon.control.load(copy)
    Release(copy, key_file=ours).stamp(copy)
    changed = shutil.copytree(copy, tmp_path / "changed")
    (changed / files.TRUNK_GRAPH).write_bytes(b"no graph")
    ModelFolder.seal(changed, ModelFolder(changed).manifest, [files.TRUNK_GRAPH])
    with pytest.raises(RoadsceneError, match="changed since it was signed"):
        daemon.control.load(changed)
    assert daemon.control.load(copy).release == "copy"
    daemon.stop()
    assert "is not signed" in roadscene("load", bundle, "--state", daemon.state, ok=False).stderr


def killed_at_write(number):
    """A prelude: the daemon dies just before that sync or rename of its loader's thread."""
    return f"""
import itertools, os, threading
count = itertools.count(1)
def dying(call):
    def counted(*given, **named):
        if threading.current_thread().name == "loader" and next(count) == {number}:
            os.kill(os.getpid(), 9)
        return call(*given, **named)
    return counted
os.fsync, os.replace = dying(os.fsync), dying(os.replace)
"""


def test_a_kill_during_a_load_always_leaves_a_whole_model(start, clip, bundle, other, campaign):
    """Every other kill comes at one of the load's writes, and the rest at a random time."""
    chance, models = random.Random(0), {ModelFolder(model).identity[:8]: model for model in (bundle, other)}
    kills, switched, in_use = 50 if campaign else 4, 0, None
    for number in range(kills + 1):
        write = chance.randint(1, 24) if number % 2 else 0
        daemon = start(clip, prelude=killed_at_write(write), **SLOW_CAMERA).ready()
        message = daemon.frames.first(lambda m: m["attributes"]["road"]["label"])
        line = State(daemon.state).line()
        assert message["model"] == f"{line.id}-v0" and line.factory.verified()
        assert message["attributes"]["road"]["label"] == ("green" if models[line.id] == other else "red")
        switched, in_use = switched + (in_use not in (None, line.id)), line.id
        target = next(model for name, model in models.items() if name != line.id)
        if number % 4 < 2:  # so that the load has the whole bundle to copy
            shutil.rmtree(daemon.state / "lines" / ModelFolder(target).identity[:8], ignore_errors=True)
        with daemon.control_socket() as socket:
            socket.send_json({"op": "load", "model": str(target)})
            if write:
                until(lambda: daemon.process.poll() is not None or socket.poll(0))  # noqa: B023
            else:
                time.sleep(chance.uniform(0, 1))
        daemon.process.kill()
        daemon.process.wait()
    record(campaign, "kills during loads", {"kills": kills, "restarted on the new model": switched})
