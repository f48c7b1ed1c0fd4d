"""The buffer and its labels, on a real file."""

import shutil
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support import ROOT, TINY, picture, zero_page

from roadscene.core.errors import RoadsceneError
from roadscene.data.images import from_png, to_png
from roadscene.models.prepare import prepare
from roadscene.models.schema import Schema
from roadscene.runtime.buffer.buffer import Buffer
from roadscene.runtime.buffer.frames import NewFrame
from roadscene.runtime.buffer.labels import Batch
from roadscene.runtime.buffer.recorder import Recorder
from roadscene.runtime.capture.camera import Capture
from roadscene.runtime.messages import LabelRequest, WithdrawRequest
from roadscene.runtime.settings import BufferSettings
from roadscene.runtime.troubles import Troubles

SCHEMA = Schema.of({"weather": ["clear", "rainy", "foggy"]})
S = 10**9


@pytest.fixture
def buffer(tmp_path):
    return Buffer(tmp_path / "buffer.sqlite", BufferSettings(quota_mb=8, free_floor_mb=0))


def keep(buffer, at_s, label=None, worth=0.0, origin="test", side=115):
    def write():
        png = to_png(np.random.default_rng(at_s).integers(0, 256, (side, side, 3), np.uint8))
        frame = buffer.frames.add(NewFrame("g", png, 0, worth))
        buffer.frames.add_sighting(frame, "front", at_s * S)
        if label:
            buffer.labels.add([frame], {"weather": label}, origin, Batch(origin))
        buffer.quota.make_room(at_s * S)
        return frame

    return buffer.db.write(write)


def request(start_s, end_s, label="rainy", origin="sensor", **how):
    return LabelRequest({"Weather": label}, origin, from_ns=int(start_s * S), to_ns=int(end_s * S), **how)


def span(buffer, *what, **how):
    return buffer.label_span(request(*what, **how), SCHEMA, 0)


def weathers(buffer):
    return {number: frame.labels["weather"] for number, frame in buffer.labels.labelled_frames().items()}


def test_a_label_can_be_corrected_and_withdrawn(buffer):
    for second in range(1, 5):
        keep(buffer, second)
    first, second = span(buffer, 1, 3), span(buffer, 3, 9, "Foggy")
    assert weathers(buffer) == {1: "rainy", 2: "rainy", 3: "foggy", 4: "foggy"}
    assert buffer.withdraw(WithdrawRequest(second.id)).frames == 2
    assert weathers(buffer) == {1: "rainy", 2: "rainy", 3: "rainy"} and buffer.status().labelled == 3
    with pytest.raises(RoadsceneError, match="no label 2"):
        buffer.withdraw(WithdrawRequest(ids=[first.id, second.id]))
    assert [(record.id, record.origin) for record in buffer.labels.records()] == [(first.id, "sensor")]


def test_a_persons_answer_outranks_a_programs_even_when_it_is_cannot_tell(buffer):
    keep(buffer, 1), keep(buffer, 2)
    span(buffer, 0, 9)
    unsure = span(buffer, 1, 1, None, "cli")
    assert span(buffer, 0, 9, "foggy").outranked == 1
    assert weathers(buffer) == {2: "foggy"} and buffer.status().labelled == 1
    buffer.withdraw(WithdrawRequest(unsure.id))
    assert weathers(buffer) == {1: "foggy", 2: "foggy"}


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
    assert not weathers(buffer)


def test_unlabelled_frames_go_first_rare_classes_and_peoples_labels_last_and_the_recent_have_room(buffer):
    spared = [keep(buffer, 0, "foggy"), keep(buffer, 2, "clear", origin="console")]
    novel = keep(buffer, 1, worth=2.0)
    for n in range(1, 150):
        keep(buffer, 1000 * n, "clear" if n % 3 == 0 else None)
    assert buffer.frames.exists(novel) and Counter(weathers(buffer).values()) == {"clear": 50, "foggy": 1}
    for n in range(150, 300):
        keep(buffer, 1000 * n, "clear")
    recent = [keep(buffer, 400_000 + n) for n in range(15)]
    assert not buffer.frames.exists(novel) and all(map(buffer.frames.exists, recent + spared))
    assert buffer.losses().dropped_labelled == 201 - buffer.status().labelled
    assert sum(file.stat().st_size for file in buffer.db.path.parent.iterdir()) <= 8e6


def test_at_the_free_disk_floor_the_file_stops_growing_and_no_label_goes(buffer):
    for second in range(20):
        keep(buffer, second, "clear" if second < 18 else None)
    full = Buffer(buffer.db.path, BufferSettings(free_floor_mb=shutil.disk_usage(buffer.db.path).total // 10**6))
    before = full.quota.capacity()
    newest = [keep(full, second) for second in range(20, 80)][-1]
    assert full.quota.capacity() <= before + 100_000 and full.frames.exists(newest) and full.status().labelled == 18


def recorded(buffer, images, fetches=None):
    """Two a second."""
    model = SimpleNamespace(schema=SCHEMA, architecture=TINY)
    recorder = Recorder(buffer, model, "trunk", Troubles(lambda *_: None))
    fetches = [] if fetches is None else fetches
    for tick, image in enumerate(images):
        capture = Capture("front", tick, tick * S // 2, prepare(image, 224), None)
        recorder.see([capture])
        recorder.offer(
            [capture], np.array([[0.5, 0.5, 0]]), lambda: fetches.append(1) or np.ones((1, 4, 8), np.float32)
        )
        recorder.record()
    return recorder


def test_frames_are_spaced_and_a_still_scene_is_one_frame_that_every_span_finds(buffer):
    noise = np.random.default_rng(0)
    still = [cv2.add(picture(seed=99), noise.integers(0, 4, (72, 96, 3), np.uint8)) for _ in range(200)]
    recorded(buffer, [picture(seed=seed) for seed in range(20)] + still, fetches := [])
    assert buffer.status().frames == len(fetches) == 11 and span(buffer, 60, 61).frames == 1
    assert buffer.frames.features(1, "trunk") and not buffer.frames.features(1, "another trunk")


def test_a_span_between_two_kept_frames_gets_its_own_picture_or_none(buffer):
    recorder = recorded(buffer, [picture(seed=seed) for seed in range(20)])
    with pytest.raises(RoadsceneError, match="no buffered frame lies"):
        recorder.label(request(3.1, 3.2))
    assert recorder.label(request(3.4, 3.6)).frames == 1
    (frame,) = weathers(buffer)
    assert np.array_equal(from_png(buffer.frames.picture(frame)), prepare(picture(seed=7), 224))


def test_when_rain_starts_on_a_still_scene_each_label_has_its_own_picture(buffer):
    dry, random = picture(shape=(540, 960)), np.random.default_rng(0)
    wet = [dry.copy() for _ in range(10)]
    for image in wet:
        for x, y in random.integers(0, (960, 540), (150, 2)).tolist():
            cv2.line(image, (x, y), (x + 3, y + 22), (215, 215, 215), 1, cv2.LINE_AA)
    recorder = recorded(buffer, [dry] * 10 + wet)
    recorder.label(request(0, 4.9, "clear")), recorder.label(request(5, 10, "rainy"))
    is_dry = {frame: buffer.frames.picture(frame) == to_png(prepare(dry, 224)) for frame in weathers(buffer)}
    assert {(is_dry[frame], weather) for frame, weather in weathers(buffer).items()} == {
        (True, "clear"),
        (False, "rainy"),
    }


def everything(buffer):
    """By frame: its picture and its answers."""
    frames = [frame.id for frame in buffer.frames.listed()]
    answers = {frame: {a: (b.name, b.origin) for a, b in buffer.labels.answers(frame).items()} for frame in frames}
    return {frame: (png, answers[frame]) for frame in frames if (png := buffer.frames.picture(frame))}


def test_whichever_page_is_zeroed_only_the_pictures_on_it_are_lost_and_they_are_counted(buffer, tmp_path):
    for second in range(12):
        keep(buffer, second, ("clear", "rainy", None)[second % 3], side=45)
    span(buffer, 2, 4, "foggy")
    whole = everything(buffer)
    buffer.db.close()
    content = buffer.db.path.read_bytes()
    losses = Counter()
    for page in range(1, len(content) // 4096 + 1):
        (folder := tmp_path / str(page)).mkdir()
        (folder / "buffer.sqlite").write_bytes(content)
        zero_page(folder / "buffer.sqlite", page)
        damaged = Buffer(folder / "buffer.sqlite", buffer.settings)
        damaged.check(threading.Event())
        left, on_that_page = everything(damaged), content[(page - 1) * 4096 : page * 4096]
        lost = whole.keys() - left.keys()
        assert all(whole[frame] == left[frame] for frame in left), page
        for frame in lost:
            png = whole[frame][0]
            assert any(png[at : at + 64] in on_that_page for at in range(0, len(png) - 64, 64)), (page, frame)
        assert damaged.losses().damaged == len(lost), page
        assert damaged.labels.newest() >= 9 and keep(damaged, 99, "clear") > 12, page
        losses[len(lost)] += 1
    assert losses[0] > 20 and losses[1] > 10 and max(losses) <= 2


def test_what_was_acknowledged_but_only_in_the_log_is_salvaged_too(buffer, tmp_path):
    keep(buffer, 1, side=30), keep(buffer, 2, side=30)
    buffer.db.checkpoint()
    span(buffer, 2, 2, "foggy")
    (tmp_path / "cut").mkdir()
    for suffix in ("", "-wal"):
        shutil.copy(f"{buffer.db.path}{suffix}", tmp_path / "cut")
    zero_page(tmp_path / "cut/buffer.sqlite", 1)
    assert weathers(Buffer(tmp_path / "cut/buffer.sqlite", buffer.settings)) == {2: "foggy"}


def test_a_writer_that_had_the_damaged_file_open_writes_to_the_new_one(buffer):
    keep(buffer, 1, "clear")
    buffer.db.checkpoint()
    zero_page(buffer.db.path, 1)
    other = Buffer(buffer.db.path, buffer.settings)
    assert weathers(other) == {1: "clear"}
    keep(buffer, 2, "rainy")
    assert weathers(other) == {1: "clear", 2: "rainy"}


def test_each_damaged_file_that_lost_labels_is_kept_until_a_purge_which_leaves_no_picture(buffer):
    for round_ in range(2):
        for second in range(10):
            keep(buffer, 10 * round_ + second, "clear")
        buffer.db.close()
        content = buffer.db.path.read_bytes()
        buffer.db.path.write_bytes(content[: len(content) * 3 // 4])
        buffer.check(threading.Event())
    folder = buffer.db.path.parent
    assert (
        len(list(folder.glob("*.damaged-*"))) == 2 and buffer.losses().damaged_labelled + buffer.status().labelled == 20
    )
    (folder / "buffer.sqlite.damaged").write_bytes(content)  # as format 1 left it
    (folder / ".partial-cut.sqlite").write_bytes(content)  # as a power cut leaves a salvage
    buffer.db.close()
    zero_page(buffer.db.path, 1)
    buffer.purge()
    assert buffer.status().frames == 0 and not any(b"PNG" in file.read_bytes() for file in folder.iterdir())


def test_damaged_features_are_not_used(buffer):
    recorded(buffer, [picture()])
    buffer.db.write(lambda: buffer.db.execute("UPDATE features SET float16 = zeroblob(64)"))
    assert buffer.frames.features(1, "trunk") is None


@pytest.mark.parametrize("damaged", [False, True])
def test_format_1_is_migrated_or_salvaged_with_every_label(tmp_path, damaged):
    shutil.unpack_archive(ROOT / "tests/formats/format-1.tar.xz", tmp_path)
    with closing(sqlite3.connect(path := tmp_path / "state/buffer.sqlite")) as old, old:
        old.execute("""INSERT INTO labels VALUES (70, 'rain', 5.5, '{"wet": "yes"}')""")
        old.executemany("INSERT INTO marks VALUES (?, 70)", [(1,), (9,), (30,)])
        labels = old.execute("SELECT id, origin, time, count(*) FROM labels JOIN marks ON label = id GROUP BY id")
        labels, sides = labels.fetchall(), dict(old.execute("SELECT * FROM sides"))
        pictures = dict(old.execute("SELECT * FROM pictures"))
    if damaged:
        zero_page(path, 1)
    buffer = Buffer(path, BufferSettings())
    assert [(record.id, record.origin, record.time, record.frames) for record in buffer.labels.records()] == labels
    assert {frame: png for frame, (png, _) in everything(buffer).items()} == pictures
    assert buffer.labels.labelled_frames()[1].labels == {"road": "red", "wet": "yes"}
    assert sides.items() <= buffer.frames.sides().items() and buffer.labels.newest() == 70
    assert [(batch.source, batch.labels) for batch in buffer.labels.batches()] == [
        ("map", 1),
        ("import:labels.csv", 48),
        ("rain", 1),
    ]
    assert buffer.withdraw(WithdrawRequest(batches=[2])).frames == 48 and buffer.status().labelled == 3
    assert buffer.db.query("PRAGMA foreign_key_check") == [] and buffer.db.value("PRAGMA integrity_check") == "ok"
