"""The messages and the client, against the real daemon."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import zmq
import zmq.auth
from hypothesis import given, settings
from hypothesis import strategies as st
from support import as_json, free_port, roadscene

from roadscene.runtime.client import AsyncSubscriber, Control, Keys, RoadsceneError, Subscriber
from roadscene.runtime.client.connection import connect

HEADER = {"v", "run", "camera", "seq", "captured_ns", "time", "latency_ms", "model", "valid"}
READING = {"label", "confidence", "probs", "since_ns"}


@pytest.fixture
def daemon(start, clip):
    return start(clip, options=["--loop"]).ready()


def free_endpoint():
    return f"tcp://127.0.0.1:{free_port()}"


def test_the_topics_hold_what_the_contract_says(daemon):
    scene = daemon.listen("scene/front/road ").first()
    assert HEADER | READING | {"attribute"} <= scene.keys()
    assert (scene["v"], scene["label"], scene["valid"]) == (1, "red", True)
    assert sum(scene["probs"].values()) == pytest.approx(1, abs=1e-3)
    assert scene["since_ns"] <= scene["captured_ns"] <= time.monotonic_ns()
    assert scene["time"] == pytest.approx(time.time(), abs=60)
    frame = daemon.frames.first()
    assert frame.keys() >= HEADER and frame["attributes"]["road_type"].keys() == READING
    status = daemon.listen("status ").first(lambda m: m["cameras"]["front"]["rate"])
    assert status.keys() - {"topic"} == as_json("status", "--state", daemon.state).keys()
    assert status["model"] == scene["model"]
    assert status["cameras"]["front"]["latency_ms"].keys() == {"p50", "p90", "p99"}


def test_a_subscription_to_road_does_not_get_road_type(daemon):
    listener = daemon.listen("scene/front/road ")
    assert {listener.receive()["attribute"] for _ in range(10)} == {"road"}
    with Subscriber(daemon.endpoint, ["Road"]) as subscriber:
        assert {scene.attribute for scene, _ in zip(subscriber, range(10))} == {"road"}


def test_a_late_subscriber_gets_an_unchanging_label_with_every_frame(daemon):
    daemon.frames.first(lambda m: m["seq"] > 10)
    late = daemon.listen("scene/front/road ")
    got = [late.receive() for _ in range(5)]
    sent = [daemon.frames.first(lambda m: m["seq"] >= got[0]["seq"]), *(daemon.frames.receive() for _ in range(4))]
    assert [(m["seq"], m["label"]) for m in got] == [(m["seq"], "red") for m in sent]


def test_subscribers_at_different_speeds_do_not_starve_each_other(daemon):
    stalled = daemon.listen("", rcvhwm=1, rcvbuf=1024)
    conflated, quick = daemon.listen("frame/front ", conflate=1), daemon.listen("frame/front ")
    conflated.first(), stalled.first()
    seen = [quick.receive()["seq"] for _ in range(150)]
    everything = [m["seq"] for m in daemon.frames.drain()]
    assert seen[:-1] == [seq for seq in everything if seen[0] <= seq < seen[-1]]
    assert conflated.receive()["seq"] >= seen[-2]


def test_after_a_pause_latest_is_fresh_or_stale(start, clip):
    daemon = start(clip, options=["--loop"], endpoint=free_endpoint()).ready()
    local, remote = Subscriber(daemon.endpoint), Subscriber(daemon.endpoint, same_host=False)
    assert local.latest("road", wait_s=30).label == "red"
    time.sleep(10)
    for subscriber in (local, remote):
        scene = subscriber.latest("road", max_age_s=0.5, wait_s=30)
        assert time.monotonic_ns() - scene.captured_ns < 1e9
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(0.6)
    assert local.latest("road", 0.5) is None and remote.latest("road", 0.5) is None


@pytest.mark.parametrize("client", ["receive", "latest", "watch"])
def test_a_subscriber_connects_again_when_its_publisher_falls_silent(client):
    """A host that has lost power leaves its connections open and silent, as this publisher does."""
    scripts = {
        "receive": "Subscriber(sys.argv[1]).receive()",
        "latest": "s = Subscriber(sys.argv[1])\nwhile True: s.latest('road', wait_s=0); time.sleep(0.1)",
        "watch": "sys.argv[1:1] = ['watch', '--json', '--connect']; main()",
    }
    imports = "import sys, time; from roadscene.runtime.client import Subscriber; from roadscene.cli.main import main"
    with zmq.Context.instance().socket(zmq.XPUB) as silent:
        silent.xpub_verbose, silent.rcvtimeo = 1, 60_000
        silent.bind(endpoint := free_endpoint())
        with subprocess.Popen([sys.executable, "-c", f"{imports}\n{scripts[client]}", endpoint]) as process:
            try:
                subscriptions = []
                while subscriptions.count(b"\x01status ") < 2:
                    subscriptions.append(silent.recv())
            finally:
                process.kill()
    assert sum(topic in (b"\x01scene/", b"\x01frame/") for topic in subscriptions) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_labels_from_an_ipc_publisher_but_not_the_frames(daemon, start):
    start.folder.chmod(0o755)
    script = (
        "import os, sys; from roadscene.runtime.client import Subscriber; os.setuid(65534);"
        "print(Subscriber(sys.argv[1]).receive(30).label, os.access(sys.argv[2], os.R_OK))"
    )
    shown = subprocess.check_output([sys.executable, "-c", script, daemon.endpoint, daemon.state], text=True)
    assert shown.split() == ["red", "False"]


def test_the_asyncio_client(daemon):
    async def use():
        async with AsyncSubscriber(daemon.endpoint, ["road"], camera="front") as subscriber:
            async for scene in subscriber:
                with pytest.raises(RoadsceneError, match="does not take"):
                    await subscriber.latest("road_type")
                return scene, await subscriber.latest("road", 5)

    first, latest = asyncio.run(use())
    assert first.label == latest.label == "red" and latest.seq >= first.seq


def test_a_stop_with_queued_messages_and_a_frozen_peer_takes_under_two_seconds(start, clip):
    daemon = start(*[clip] * 6, options=["--loop"], endpoint=free_endpoint()).ready()
    script = f"import zmq, os; s = zmq.Context().socket(zmq.SUB); s.rcvbuf = 1024; s.subscribe(''); s.connect({daemon.endpoint!r}); s.recv(); os.kill(os.getpid(), {signal.SIGSTOP:d})"  # noqa: E501
    with subprocess.Popen([sys.executable, "-c", script]) as peer:
        try:
            daemon.frames.first(lambda m: m["seq"] > 150)
            daemon.stop()
        finally:
            peer.kill()


def test_watch_prints_json_lines_and_names_an_unknown_attribute(daemon):
    command = [sys.executable, "-m", "roadscene", "watch", "Road Type", "--connect", daemon.endpoint, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        lines = [json.loads(watch.stdout.readline()) for _ in range(3)]
        watch.kill()
    assert {(line["attribute"], line["label"]) for line in lines} == {("road_type", "none")}
    assert "road, road_type" in roadscene("watch", "raod", "--connect", daemon.endpoint, ok=False).stderr


def test_a_plain_req_socket_gets_a_reply_to_anything(daemon):
    with zmq.Context.instance().socket(zmq.REQ) as request:
        request.rcvtimeo = 30_000
        request.connect(f"ipc://{daemon.state}/control.sock")
        for bad in (b"", b"\xff", b"[]", b"{}", b'{"op": "fly"}', b'{"op": "parked", "value": 3}', b"[" * 50_000):
            request.send(bad)
            assert request.recv_json()["ok"] is False
        request.send_json({"op": "label", "labels": {"road": "red"}, "origin": "map", "last_s": 5})
        assert request.recv_json()["frames"] >= 1
        request.send_json({"op": "status"})
        assert request.recv_json()["buffer"]["labelled"] >= 1
    assert all(path.stat().st_mode & 0o077 == 0 for path in [daemon.state, *daemon.state.iterdir()])


def test_any_request_gets_an_answer_and_an_oversized_one_harms_nothing(daemon):
    fields = st.sampled_from(
        ["labels", "origin", "camera", "last_s", "from_ns", "to_ns", "id", "value", "version", "x"]
    )
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("\ud800")
    values = scalars | st.dictionaries(st.sampled_from(["road", "", "\0"]), scalars | st.just("red"))
    request = connect(zmq.REQ, f"ipc://{daemon.state}/control.sock")
    request.rcvtimeo = 30_000

    @settings(max_examples=300)
    @given(
        st.sampled_from(["label", "withdraw", "parked", "rollback", "view"]),
        st.dictionaries(fields, values, max_size=3),
    )
    def ask(op, body):
        request.send_json({"op": op, **({"labels": {"road": "red"}} if op == "label" else {}), **body})
        assert (reply := request.recv_json())["ok"] or reply["error"]

    ask()
    request.send(bytes(1 << 20))
    assert daemon.control.status().running and not request.poll(100)


def test_a_second_daemon_is_refused_and_the_first_goes_on(daemon, clip, bundle, tmp_path):
    run = ["run", "--source", clip, "--model", bundle]
    assert "already runs" in roadscene(*run, "--state", daemon.state, "--publish", free_endpoint(), ok=False).stderr
    assert "in use" in roadscene(*run, "--state", tmp_path, "--publish", daemon.endpoint, ok=False).stderr
    assert daemon.listen("frame/").first()["valid"] and daemon.control.status().running


def test_with_curve_only_a_listed_client_gets_anything(start, clip, tmp_path):
    (tmp_path / "clients").mkdir()
    server, secret = zmq.auth.create_certificates(tmp_path, "daemon")
    friend = Keys(server, zmq.auth.create_certificates(tmp_path / "clients", "friend")[1])
    stranger = Keys(server, zmq.auth.create_certificates(tmp_path, "stranger")[1])
    control = free_endpoint()
    config = f'control.endpoint = "{control}"\ncurve.secret_key = "{secret}"\ncurve.clients = "{tmp_path}/clients"'
    daemon = start(clip, options=["--loop"], endpoint=free_endpoint(), config=config)
    assert Subscriber(daemon.endpoint, keys=friend).receive(60).valid
    assert Control(control, keys=friend).status().running and daemon.control.status().running
    assert Subscriber(daemon.endpoint, keys=stranger).receive(0.5) is None and not daemon.frames.drain()
    with pytest.raises(RoadsceneError, match="no daemon answered"):
        Control(control, timeout_s=0.5).status()


def test_a_tcp_control_socket_needs_keys(start, clip):
    daemon = start(clip, config=f'control.endpoint = "{free_endpoint()}"')
    assert daemon.process.wait(60) == 1 and "needs CURVE keys" in daemon.log.read_text()


@pytest.mark.parametrize("backend", ["auto", "onnxruntime_cpu"])
def test_the_daemon_never_imports_torch(start, clip, backend):
    no_torch = "import sys; sys.modules['torch'] = None"
    assert start(clip, prelude=no_torch, options=["--backend", backend]).to_the_end()[-1]["valid"]


def test_the_client_imports_only_zeromq_and_the_codec():
    script = (
        "import sys, zmq, msgspec; before = set(sys.modules); import roadscene.runtime.client;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["roadscene"]
