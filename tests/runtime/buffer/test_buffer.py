"""The buffer and its labels, on a real file."""

import shutil
from collections import Counter

import numpy as np
import pytest
from support import picture

from roadscene.core.errors import RoadsceneError
from roadscene.models.prepare import prepare
from roadscene.models.schema import Schema
from roadscene.runtime.buffer.buffer import Buffer, NewFrame
from roadscene.runtime.buffer.recorder import Recorder
from roadscene.runtime.capture.camera import Capture
from roadscene.runtime.messages import LabelRequest
from roadscene.runtime.settings import BufferSettings
from roadscene.runtime.troubles import Troubles

SCHEMA = Schema.of({"weather": ["clear", "rainy", "foggy"]})
S = 10**9


@pytest.fixture
def buffer(tmp_path):
    return Buffer(tmp_path / "buffer.sqlite", BufferSettings(quota_mb=8, free_floor_mb=0))


def keep(buffer, at_s, label=None, worth=0.0, camera="front"):
    with buffer.db.writing():
        frame = buffer.add(NewFrame("g", np.random.default_rng(at_s).bytes(40_000), 0, worth))
        buffer.sight(frame, camera, at_s * S)
        if label:
            buffer.label([frame], {"weather": label}, "test")
        buffer.make_room(at_s * S)
    return frame


def span(buffer, start_s, end_s, label="rainy", **how):
    request = LabelRequest({"Weather": label}, "sensor", from_ns=int(start_s * S), to_ns=int(end_s * S), **how)
    return buffer.label_span(request, SCHEMA, 0)


def weathers(buffer):
    return {number: frame.labels["weather"] for number, frame in buffer.labelled().items()}


def test_a_label_can_be_corrected_and_withdrawn(buffer):
    for second in range(1, 5):
        keep(buffer, second)
    first, second = span(buffer, 1, 3), span(buffer, 3, 9, "Foggy")
    assert weathers(buffer) == {1: "rainy", 2: "rainy", 3: "foggy", 4: "foggy"}
    assert buffer.withdraw(second.id).frames == 2
    assert weathers(buffer) == {1: "rainy", 2: "rainy", 3: "rainy"} and buffer.status().labelled == 3
    assert [(record.id, record.origin) for record in buffer.label_records()] == [(first.id, "sensor")]
    with pytest.raises(RoadsceneError, match="no label 2"):
        buffer.withdraw(second.id)


def test_a_bad_label_is_refused_with_the_mend(buffer):
    keep(buffer, 5)
    for attempt, cause in (
        (lambda: span(buffer, 0, 9, "hail"), "use one of: clear, rainy, foggy"),
        (lambda: span(buffer, 6, 9), "no buffered frame lies"),
        (lambda: span(buffer, 0, 9, camera="rear"), "of camera 'rear'"),
        (lambda: span(buffer, 9, 0), "after to_ns"),
        (lambda: span(buffer, 0, 9, last_s=1), "either last_s"),
    ):
        with pytest.raises(RoadsceneError, match=cause):
            attempt()
    assert not buffer.labelled()


def test_unlabelled_frames_go_first_rare_classes_last_and_the_recent_always_have_room(buffer):
    fog, novel = keep(buffer, 0, "foggy"), keep(buffer, 1, worth=2.0)
    for n in range(1, 150):
        keep(buffer, 1000 * n, "clear" if n % 3 == 0 else None)
    assert buffer.picture(novel) and Counter(weathers(buffer).values()) == {"clear": 49, "foggy": 1}
    for n in range(150, 300):
        keep(buffer, 1000 * n, "clear")
    assert not buffer.picture(novel) and buffer.picture(fog)
    recent = [keep(buffer, 400_000 + n) for n in range(30)]
    assert all(map(buffer.picture, recent)) and buffer.picture(fog)
    assert sum(file.stat().st_size for file in buffer.db.path.parent.iterdir()) <= 8e6


def test_at_the_free_disk_floor_the_file_stops_growing(buffer):
    for second in range(20):
        keep(buffer, second)
    full = Buffer(buffer.db.path, BufferSettings(free_floor_mb=shutil.disk_usage(buffer.db.path).total // 10**6))
    before = full.capacity()
    newest = [keep(full, second) for second in range(20, 80)][-1]
    assert full.capacity() <= before + 100_000 and full.picture(newest)


def test_label_numbers_go_on_from_the_ledgers_in_a_new_file(tmp_path):
    buffer = Buffer(tmp_path / "buffer.sqlite", BufferSettings(free_floor_mb=0), lambda: 40)
    keep(buffer, 1, "clear"), keep(buffer, 2, "clear")
    assert [record.id for record in buffer.label_records()] == [41, 42]


def record(buffer, seeds, events=None):
    troubles = Troubles(lambda kind, _: events.append(kind))
    recorder = Recorder(buffer, SCHEMA, "trunk", troubles)
    for tick, seed in enumerate(seeds):
        capture = Capture("front", tick, tick * S // 2, prepare(picture(seed=seed), 64), None)
        recorder.offer(capture, np.ones((4, 8), np.float32), np.array([0.5, 0.5, 0]))
        recorder._record()


def test_frames_are_spaced_and_a_still_scene_is_one_frame_that_every_span_finds(buffer):
    record(buffer, [*range(20), *[99] * 200])
    assert buffer.status().frames == 11
    assert span(buffer, 60, 61).frames == span(buffer, 3.1, 3.2).frames == 1
    assert buffer.features(1, "trunk") and not buffer.features(1, "another trunk")


def test_damage_that_shows_only_in_use_gives_way_to_a_new_file(buffer):
    record(buffer, range(20))
    (page,) = buffer.db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'pictures'").fetchone()
    buffer.db.connection.close()
    with buffer.db.path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    reopened, events = Buffer(buffer.db.path, buffer.settings), []
    record(reopened, range(10), events)
    assert events == ["buffer_replaced", "trouble", "recovered"] and reopened.status().frames == 5
    assert buffer.db.path.with_suffix(".sqlite.damaged").exists()
