"""What is deleted is gone from every file, and what was never to be kept is in none."""

import time

from hypothesis import given
from hypothesis import strategies as st
from support import as_json, drive, import_table, roadscene, until, write_clip

from roadscene.runtime.privacy.ages import Ages
from roadscene.runtime.state import State

EVERY_FRAME = "buffer.spacing_s = 0.01\n"
DAY_S, NOW_S = 86400, 1.8e9


def traces(buffer):
    """A few bytes from the middle of each picture and of each frame's features, by frame."""
    found = {}
    for frame, blob in buffer.db.query("SELECT frame, png FROM pictures UNION ALL SELECT frame, float16 FROM features"):
        found.setdefault(frame, []).extend(blob[at : at + 24] for at in (len(blob) // 3, len(blob) // 2) if blob)
    return found


def on_disk(folder, pieces):
    contents = [file.read_bytes() for file in folder.rglob("*") if file.is_file() and "lines" not in file.parts]
    return any(piece in content for piece in pieces for content in contents)


def test_a_span_of_one_camera_is_deleted_from_every_file(start, clip, tmp_path):
    rear = write_clip(tmp_path / "rear.avi", drive("blue", 45, "na"))
    daemon = start(clip, f"rear={rear}", options=["--loop"], config=EVERY_FRAME).ready()
    buffer, state = State(daemon.state).buffer(), ["--state", daemon.state]
    until(lambda: len({frame.camera for frame in buffer.frames.listed()}) == 2)
    daemon.control.label({"road": "red"}, origin="map", last_s=60)
    roadscene("buffer", "pause", *state)
    assert (
        "no camera 'side'" in roadscene("buffer", "delete", "--last", "1h", "--camera", "side", *state, ok=False).stderr
    )
    before, cameras = traces(buffer), {frame.id: frame.camera for frame in buffer.frames.listed()}
    front, kept = (
        [p for frame, own in before.items() if cameras[frame] == name for p in own] for name in ("front", "rear")
    )
    assert on_disk(daemon.state, front)
    deleted = as_json("buffer", "delete", "--last", "1h", "--camera", "front", *state)
    assert deleted["frames"] == list(cameras.values()).count("front") and deleted["labelled"]
    assert not on_disk(daemon.state, front) and on_disk(daemon.state, kept)
    daemon.stop()
    assert as_json("buffer", "delete", "--from", "2001-01-01", "--to", "2101-01-01", *state)["frames"]
    assert not on_disk(daemon.state, kept) and as_json("buffer", "labels", *state) == []


def test_a_pause_keeps_nothing_and_outlasts_a_restart(start, clip):
    daemon = start(clip, options=["--loop"], config=EVERY_FRAME).ready()
    daemon.control.pause()
    daemon.stop()
    roadscene("buffer", "purge", "--state", daemon.state)
    daemon = start(clip, options=["--loop"], config=EVERY_FRAME).ready()
    daemon.frames.first(lambda m: m["valid"] and m["seq"] > 30)
    assert (
        "no buffered frame" in roadscene("label", "road=red", "--last", "9s", "--state", daemon.state, ok=False).stderr
    )
    status = daemon.control.status()
    assert status.paused and status.buffer.frames == 0
    daemon.control.resume()
    until(lambda: daemon.control.status().buffer.frames)


def test_a_buffer_of_features_only_still_learns(start, clip, lesson):
    start(clip, config=EVERY_FRAME).to_the_end()
    daemon = start(clip, config=f"{EVERY_FRAME}buffer.pictures = false")
    daemon.to_the_end()
    state = ["--state", daemon.state]
    assert "buffer strip" in as_json("status", *state)["troubles"]["pictures"] and on_disk(daemon.state, [b"IDAT"])
    frames = as_json("status", *state)["buffer"]["frames"]
    roadscene("buffer", "strip", *state)
    import_table(daemon.state, lesson)
    assert as_json("update", *state)["outcome"] == "promoted"
    status = as_json("status", *state)
    assert status["buffer"]["frames"] == frames + 100 and not status["troubles"]
    assert not on_disk(daemon.state, [b"IDAT"])


def test_frames_go_at_their_age_limit_and_labelled_ones_are_announced(start, clip):
    daemon = start(clip, options=["--loop"], config=f'{EVERY_FRAME}buffer.max_age = "6s"').ready()
    buffer = State(daemon.state).buffer()
    until(lambda: daemon.control.status().buffer.frames)
    daemon.control.label({"road": "red"}, origin="map", last_s=60)
    daemon.control.pause()
    pieces = [piece for own in traces(buffer).values() for piece in own]
    assert pieces and "max_age" in daemon.events.first(lambda m: m["kind"] == "labels_expired")["detail"]["reason"]
    until(lambda: not buffer.frames.numbers())
    time.sleep(0.5)
    until(lambda: not on_disk(daemon.state, pieces))


@given(st.lists(st.sampled_from([0.0, 5.0, NOW_S - 40 * DAY_S, NOW_S + 9000 * DAY_S, None]), max_size=8))
def test_a_wrong_clock_neither_deletes_early_nor_keeps_for_ever(readings):
    """None is the right time. Each check comes a minute after the last."""
    ages, limit_s = Ages(wall_s=NOW_S), 30 * DAY_S
    ages.note(7, 0.0, limit_s)
    for minute, reading in enumerate(readings, 1):
        ages.advance(60, NOW_S + 60 * minute if reading is None else reading)
    is_twice_wrong = NOW_S + 9000 * DAY_S in readings and NOW_S - 40 * DAY_S in readings
    assert is_twice_wrong or not ages.expired(limit_s)
    ages.advance(limit_s, 0.0)
    assert ages.expired(limit_s) == [range(1, 8)]


def test_time_that_the_vehicle_was_switched_off_counts():
    ages = Ages(wall_s=NOW_S)
    ages.note(7, 0.0, 30 * DAY_S)
    ages.advance(1, NOW_S + 31 * DAY_S)
    assert ages.expired(30 * DAY_S)
