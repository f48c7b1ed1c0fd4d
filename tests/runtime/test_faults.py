"""The fault campaign, on the real daemon. With `--campaign` it runs at full size."""

import os
import random
import re
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from support import PATIENCE_S, QUICK_UPDATES, as_json, drive, import_table, record, until, write_clip

from roadscene.fleet.reporting import report_on
from roadscene.runtime.client import Control, RoadsceneError
from roadscene.runtime.state import State
from roadscene.runtime.versions.line import ALREADY_CURRENT

BUSY = "buffer.spacing_s = 0.02\nbuffer.free_floor_mb = 0\nupdate.every = 'never'\nupdate.keep_versions = 3\n"
LOOP = {"options": ["--loop"], "config": BUSY}
DAMAGES = {"empty": lambda b: b"", "zero-filled": lambda b: bytes(len(b)), "cut short": lambda b: b[: len(b) // 2]}


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("long") / "long.avi", drive("red", 300), fps=100)


def keep_doing(action, results):
    def loop():
        with suppress(RoadsceneError, OSError):
            while True:
                results.append(action())

    (thread := threading.Thread(target=loop)).start()
    return thread


def test_kills_at_random_moments_lose_no_label_and_leave_a_whole_model(start, long_clip, lesson, campaign):
    """One kill in ten falls in a real update. The rest fall in a stream of promotions and rollbacks."""
    chance, acknowledged, outcomes, phases = random.Random(0), [], [], Counter()
    for kill in range(200 if campaign else 5):
        real = kill % 10 == 3
        daemon = start(long_clip, prelude="" if real else QUICK_UPDATES, **LOOP).ready()
        control, state = Control(daemon.state, timeout_s=0.5), State(daemon.state)
        assert daemon.frames.first()["attributes"]["road"]["label"] == "red"
        assert not [event for event in daemon.events.drain() if event["kind"] != "update_started"]
        assert {done.id for done in acknowledged} <= {record.id for record in state.buffer().labels.records()}
        assert {(o.time, o.version) for o in outcomes[-20:] if o.reason != ALREADY_CURRENT} <= {
            (o.time, o.version) for o in state.line().ledger().history
        }
        threads = [keep_doing(lambda c=control: c.label({"road_type": "none"}, origin="t", last_s=0.03), acknowledged)]
        if real:
            import_table(state.path, lesson)
            daemon.control.rollback("factory"), daemon.control.start_update()
        else:
            act = (control.update, control.update, lambda c=control: c.rollback("factory"))
            threads.append(keep_doing(lambda act=act: random.choice(act)(), outcomes))
        time.sleep(chance.uniform(0.3, 8 if real and campaign else 0.8))
        children = psutil.Process(daemon.process.pid).children()
        phases["in a real update" if children else "among quick promotions"] += 1
        daemon.process.kill(), daemon.process.wait()
        until(lambda children=children: not any(c.is_running() and c.status() != "zombie" for c in children))
        for thread in threads:
            thread.join()
        daemon.frames.socket.close(), daemon.events.socket.close()
    assert state.buffer().db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert acknowledged and {outcome.outcome for outcome in outcomes} >= {"promoted", "rollback"}
    assert len(list(state.line().path.iterdir())) <= 10  # what a kill left half-written does not pile up
    record(campaign, "kills", phases | Counter(o.outcome for o in outcomes) | Counter(labels=len(acknowledged)))


def test_all_that_is_acknowledged_was_synced_first(start, clip):
    """A kill leaves the page cache, and a power cut does not. So this reads the order of the system calls."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    daemon, trace = start(clip, prelude=QUICK_UPDATES, options=["--loop"]).ready(), start.folder / "trace"
    calls = "trace=write,pwrite64,sendfile,fsync,fdatasync,rename,renameat,renameat2,sendto"
    command = ["strace", "-fy", "-s", "40", "-e", calls, "-o", trace, "-p", str(daemon.process.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        if "attached" not in (refusal := strace.stderr.readline()):
            pytest.skip(refusal)
        (
            daemon.control.label({"road": "red"}, origin="map", last_s=5),
            daemon.control.update(),
            daemon.control.rollback(),
        )
        daemon.stop()
    unsynced, replies, renames = {}, 0, 0  # by path: the thread that wrote it
    for thread, call, arguments in re.findall(r"^(\d+) +(\w+)\((.*)", trace.read_text(), re.MULTILINE):
        path = (re.match(r"\d+<([^>]*)>", arguments) or ["", ""])[1]
        if call.endswith("sync"):
            unsynced.pop(path, None)
        elif call.startswith("rename"):
            source, target = re.findall(r'"([^"]*)"', arguments)
            assert not [p for p in unsynced if p.startswith(source)], f"{target} was renamed into place before its sync"
            unsynced[os.path.dirname(target)], renames = thread, renames + 1  # noqa: PTH120
        elif call == "sendto" and r"{\"ok\":true" in arguments:
            asked = {writer for path, writer in unsynced.items() if not path.endswith(("-shm", "-wal"))}
            assert not asked, unsynced
            replies += 1
        elif path.startswith(str(daemon.state)):
            unsynced[path] = thread
    assert replies >= 3 and renames >= 6 and "buffer.sqlite-wal>) = 0" in trace.read_text()
    assert State(daemon.state).buffer().db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL: each commit syncs


def test_each_state_file_emptied_zeroed_or_cut_gives_way_to_the_last_good_state(start, clip, campaign):
    with_age_limit = LOOP | {"config": f"{BUSY}buffer.max_age = '30d'"}
    daemon = start(clip, prelude=QUICK_UPDATES, **with_age_limit).ready()
    daemon.control.label({"road": "red"}, origin="map", last_s=5)
    older, newest = daemon.control.update().version, daemon.control.update().version
    daemon.frames.first(lambda m: m["seq"] > 20)  # so that the logbook has something
    vehicle = report_on(State(daemon.state), start.folder / "report.zip").vehicle
    daemon.stop()
    whole = shutil.move(daemon.state, start.folder / "whole")
    names = sorted(str(p.relative_to(whole)) for p in whole.rglob("*") if p.is_file() and p.stat().st_size)
    cases = [(name, how) for name in names for how in DAMAGES if "/v1/" not in name and not name.endswith("-shm")]
    if not campaign:
        ends = ("state.json", "ledger.json", "buffer.sqlite", "v2/tip.onnx", "factory/trunk.onnx", "ages.json")
        cases = [(next(n for n in names if n.endswith(end)), list(DAMAGES)[i % 3]) for i, end in enumerate(ends)]
    for name, how in cases:
        shutil.rmtree(daemon.state, ignore_errors=True)
        shutil.copytree(whole, daemon.state, ignore=shutil.ignore_patterns("*.sock"))
        (daemon.state / name).write_bytes(DAMAGES[how]((whole / name).read_bytes()))
        again = start(clip, model=None, **with_age_limit).ready()
        message = again.frames.first()
        assert message["attributes"]["road"]["label"] == "red", (name, how)
        is_v2_spoilt = "/v2/" in name and not name.endswith("version.json")
        assert message["model"] == (older if is_v2_spoilt else newest), (name, how)
        assert all((daemon.state / version.relative_to(whole)).is_dir() for version in whole.glob("lines/*/v*"))
        if not name.endswith("buffer.sqlite"):
            assert again.control.status().buffer.labelled, (name, how)
        if is_v2_spoilt or "/factory/" in name:
            assert name in again.events.first()["detail"]["reason"], (name, how)
        expected = {"version"} if is_v2_spoilt else set()  # which is kept, and tried again
        until(lambda again=again, expected=expected: again.control.status().troubles.keys() == expected)
        assert again.control.label({"road": "red"}, origin="map", last_s=5).frames, (name, how)
        report = report_on(State(daemon.state), start.folder / "report.zip")
        assert (report.vehicle, report.version) == (vehicle, message["model"]), (name, how)
        again.stop()
    record(campaign, "damaged files", {"files": len({name for name, _ in cases}), "cases": len(cases)})


@pytest.fixture
def small_disk(start):
    (state := start.folder / "state").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", state], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    yield state
    subprocess.run(["umount", "--lazy", state], check=True)


def labels_go_on_until_it_mends(daemon, mend):
    statuses = daemon.listen("status ")
    troubles = statuses.first(lambda m: m["troubles"])["troubles"]
    daemon.frames.drain()
    assert all(daemon.frames.receive()["valid"] for _ in range(20))
    assert as_json("status", "--state", daemon.state)["troubles"]
    mend()
    statuses.first(lambda m: not m["troubles"])
    assert daemon.control.label({"road": "red"}, origin="map", last_s=5).frames
    return troubles


def test_a_full_disk(start, small_disk, long_clip, untrained):
    daemon = start(long_clip, **LOOP).ready()
    first = daemon.control.label({"road": "red"}, origin="map", last_s=5)
    with suppress(OSError):
        (small_disk / "ballast").write_bytes(bytes(30 << 20))
    with pytest.raises(RoadsceneError, match="the model in use goes on"):
        daemon.control.load(untrained)
    assert "buffer" in labels_go_on_until_it_mends(daemon, (small_disk / "ballast").unlink)
    assert State(small_disk).buffer().labels.records()[0].id == first.id


def test_a_read_only_state_folder(start, small_disk, long_clip):
    start(long_clip, **LOOP).ready().stop()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    daemon = start(long_clip, prelude="import gc; gc.disable()", **LOOP).ready()  # a lucky collection must not mend it
    troubles = labels_go_on_until_it_mends(daemon, lambda: subprocess.run(["mount", "-o", "remount,rw", small_disk]))
    assert "read-only" in troubles["control"]


def test_writes_that_begin_to_fail(start, long_clip):
    daemon = start(long_clip, **LOOP).ready()
    limit = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
    until(lambda: daemon.control.status().troubles)
    with pytest.raises(RoadsceneError):  # not acknowledged, since it is not on disk
        daemon.control.label({"road": "red"}, origin="map", last_s=5)
    labels_go_on_until_it_mends(daemon, lambda: resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limit))


def test_a_hung_update_is_ended_and_named(start, clip, lesson):
    daemon = start(clip, options=["--loop"], config="update.time_limit_s = 3").ready()
    import_table(daemon.state, lesson)
    daemon.control.start_update()
    until(psutil.Process(daemon.process.pid).children)[0].send_signal(signal.SIGSTOP)
    assert "time_limit_s" in until(lambda: daemon.control.status().update.last).reason
    assert all(m["valid"] for m in daemon.frames.drain()) and not psutil.Process(daemon.process.pid).children()


@pytest.mark.parametrize(("fault", "cause"), [("result * float('nan')", "not finite"), ("1 / 0", "division by zero")])
def test_a_back_end_that_fails_gives_not_valid_messages_until_it_mends(start, clip, fault, cause):
    broken = start.folder / "broken"
    prelude = f"""
import os
from roadscene.engines import backend
run = backend._in_batches
backend._in_batches = lambda *how: (result := run(*how), {fault} if os.path.exists("{broken}") else result)[1]
"""
    daemon = start(clip, options=["--loop"], prelude=prelude).ready()
    broken.touch()
    assert daemon.frames.first(lambda m: not m["valid"])["reason"] == "backend_failed"
    assert cause in daemon.control.status().troubles["backend"]
    broken.unlink()
    daemon.frames.first(lambda m: m["valid"])
    until(lambda: not daemon.control.status().troubles)


def test_a_clock_that_starts_in_1970_and_jumps_both_ways(start, long_clip):
    (clock := start.folder / "clock").symlink_to("5")
    prelude = f"{QUICK_UPDATES}\nimport os, time\ntime.time = lambda: float(os.readlink('{clock}'))"
    config = "update.every = '2s'\nupdate.min_new_labels = 1\nbuffer.spacing_s = 0.02\nbuffer.quota_mb = 2"
    daemon = start(long_clip, prelude=prelude, options=["--loop"], config=config).ready()
    for now in (5, 1.9e9, 4e9, 1e9):
        (start.folder / "next").symlink_to(str(now)), (start.folder / "next").replace(clock)
        begun = daemon.frames.first(lambda m, now=now: abs(m["time"] - now) < 60)
        end = daemon.frames.first(lambda m, begun=begun: m["seq"] > begun["seq"] + 50)
        span = {"from_ns": begun["captured_ns"], "to_ns": end["captured_ns"]}
        assert 0 < daemon.control.label({"road": "red"}, origin="map", **span).frames <= end["seq"] - begun["seq"] + 1
        daemon.events.first(lambda m, now=now: m["kind"] == "update_promoted" and m["time"] == now)
    assert daemon.control.status().buffer.bytes <= 2e6 and end["valid"]


def test_a_network_camera_that_is_stopped_and_restarted(start, camera):
    daemon = start(camera.url).ready()
    for road in ("green", "blue"):
        daemon.frames.first(lambda m: m["valid"])
        camera.close()
        assert daemon.frames.first(lambda m: not m["valid"])["reason"] == "no_signal"
        camera.road = road
        camera.open()
        assert daemon.frames.first(lambda m: m["valid"])["attributes"]["road"]["label"] == road


def test_by_default_it_listens_on_loopback_alone_and_connects_to_nothing(start, clip, lesson, checkpoint, default_port):
    """Through an export, labelling and a real update, so that every dependency has loaded."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    trace = start.folder / "trace"
    wrapper = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendmmsg", "-o", str(trace)]
    daemon = start(
        clip, model=checkpoint, options=["--loop"], endpoint="tcp://127.0.0.1:5556", wrapper=wrapper, publish=False
    )
    daemon.ready()
    (process,) = psutil.Process(daemon.process.pid).children()
    try:
        import_table(daemon.state, lesson)
        assert daemon.control.update().trials
        assert [path for path in [daemon.state, *daemon.state.rglob("*")] if path.stat().st_mode & 0o077] == []
    finally:
        process.terminate()
    daemon.process.wait(PATIENCE_S)
    ipv6_probe = r'bind\(.*htons\(0\).*"::1"'  # urllib3's, as it is imported; it never listens
    (only,) = [line for line in trace.read_text().splitlines() if "AF_INET" in line and not re.search(ipv6_probe, line)]
    assert re.search(r'bind\(.*5556.*"127\.0\.0\.1"', only)
