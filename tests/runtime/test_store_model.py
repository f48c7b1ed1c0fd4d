"""The buffer and the versions against a simple model of them, over random steps.

Everything is the product's own but the back end and the training. With `--campaign` it takes 100,000 steps.
"""

import json
import random
import shutil
import tempfile
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from support import TINY, copy_the_tip, record, zero_page

from roadscene.core.errors import RoadsceneError
from roadscene.data.images import to_png
from roadscene.data.tables import read_table, write_table
from roadscene.models import manifest as files
from roadscene.models.schema import Schema
from roadscene.runtime.buffer import importing
from roadscene.runtime.buffer.checksums import digest_of
from roadscene.runtime.buffer.exporting import export_frames
from roadscene.runtime.buffer.quota import Quota
from roadscene.runtime.buffer.recorder import Recorder
from roadscene.runtime.capture.camera import Capture
from roadscene.runtime.daemon import Daemon
from roadscene.runtime.messages import LabelRequest, WithdrawRequest
from roadscene.runtime.settings import BufferSettings, DaemonSettings, UpdateSettings
from roadscene.runtime.state import State
from roadscene.runtime.troubles import Troubles
from roadscene.runtime.updates import child
from roadscene.runtime.versions import live_model
from roadscene.runtime.versions.ledger import Ledger
from roadscene.runtime.versions.line import Line

SCHEMAS = {
    "a": {"weather": ["clear", "rainy"], "scene": ["city", "highway"]},
    "b": {"weather": ["clear", "foggy"], "surface": ["paved", "unpaved"]},
}
STEPS = {"record": 24, "label": 20, "withdraw": 6, "import_new": 7, "export_and_import": 3, "change_quota": 3}
STEPS |= {"trim": 1, "change_model": 2, "promote": 8, "rollback": 5, "restart": 3, "fail_to_load": 2}
STEPS |= {"damage_buffer": 2, "damage_ledger": 2, "purge": 0.2}
STEPS_PER_RUN = 500
SECOND = 10**9
MOST_PICTURES_ON_A_PAGE = 8


class Label(NamedTuple):
    id: int
    batch: int
    origin: str
    classes: dict


class ModelLine:
    def __init__(self):
        self.current, self.highest, self.parents = 0, 0, {}

    def promote(self, keep):
        self.highest += 1
        self.parents[self.highest], parent, self.current = self.current, self.current, self.highest
        for number in sorted(self.parents):
            if len(self.parents) > keep and number not in (parent, self.current):
                grandparent = self.parents.pop(number)
                self.parents = {own: grandparent if of == number else of for own, of in self.parents.items()}


class Store:
    """Each step acts on the real state folder and on the model. `check` then compares them."""

    def __init__(self, folder, seed):
        self.folder, self.random, self.state = folder, random.Random(seed), State(folder / "state")
        self.pixels = np.random.default_rng(seed)
        self.state.lines.mkdir(parents=True)
        for name, attributes in SCHEMAS.items():
            make_bundle(folder / name, attributes)
        self.events, self.now_ns, self.backend_fails = [], 0, False
        self.quota_mb, self.keep_versions, self.model_name = 2, self.random.randint(1, 3), "a"

        self.labels = {}  # by picture: its labels, oldest first
        self.sizes = {}  # by picture
        self.seen = []  # (when, camera, picture)
        self.time_lost = set()  # pictures whose sighting was on a damaged page
        self.lines = {name: ModelLine() for name in SCHEMAS}
        self.agreed_quota_mb, self.dropped, self.lost, self.highest_label = 2, 0, 0, 0
        self.restart()

    # The model

    def answers(self, picture):
        by_rank = sorted(self.labels[picture], key=lambda label: label.origin.startswith(("cli", "import:")))
        return {attribute: (name, label.origin) for label in by_rank for attribute, name in label.classes.items()}

    def labelled_bytes(self):
        return sum(self.sizes[picture] for picture in self.labels)

    def limit(self, quota_mb):
        return 0.8 * quota_mb * 1e6 / 2  # at these quotas the journal has half

    def give(self, picture, label):
        self.labels.setdefault(picture, []).append(label)

    def take_away(self, is_withdrawn):
        kept = {picture: [a for a in labels if not is_withdrawn(a)] for picture, labels in self.labels.items()}
        self.labels = {picture: labels for picture, labels in kept.items() if labels}

    def adopt_quota(self):
        if self.quota_mb >= self.agreed_quota_mb or self.labelled_bytes() <= self.limit(self.quota_mb):
            self.agreed_quota_mb = self.quota_mb

    def forget_missing(self):
        missing = self.labels.keys() - self.frames().keys()
        self.labels = {picture: labels for picture, labels in self.labels.items() if picture not in missing}
        return len(missing)

    def allow_announced_drops(self):
        announced = sum(detail["frames"] for kind, detail in self.events if kind == "labels_dropped")
        was_over_the_agreed_limit = self.labelled_bytes() > self.limit(self.agreed_quota_mb)
        missing = self.forget_missing()
        assert missing == announced, "labels went without an event"
        assert not missing or was_over_the_agreed_limit, "labels went below the limit that the user agreed to"
        self.dropped += missing

    # The real store

    def frames(self):
        rows = self.buffer.db.query("SELECT digest, id, bytes FROM frames")
        self.sizes |= {digest: size for digest, _, size in rows}
        return {digest: frame for digest, frame, _ in rows}

    def announce(self, kind, detail):
        self.events.append((kind, detail))

    def open_backend(self, *_, **__):
        def load_tip(_):
            if self.backend_fails:
                raise RoadsceneError("out of memory")

        return SimpleNamespace(load_tip=load_tip, unused_gpu=None), None

    def new_picture(self):
        image = self.pixels.integers(0, 256, (TINY.size, TINY.size, 3), np.uint8)
        self.sizes[digest_of(to_png(image))] = len(to_png(image)) + TINY.feature_bytes + 6000
        return image

    def some_classes(self):
        schema = SCHEMAS[self.model_name]
        attributes = self.random.sample(sorted(schema), self.random.randint(1, 2))
        return {attribute: self.random.choice([*schema[attribute] * 4, None]) for attribute in attributes}

    def check(self):
        frames = self.frames()
        assert self.labels.keys() <= frames.keys(), "a labelled frame has gone"
        real = {picture: {} for picture in frames}
        select = "SELECT digest, attribute, class, origin FROM answers JOIN frames ON id = frame"
        for picture, attribute, name, origin in self.buffer.db.query(select):
            real[picture][attribute] = name, origin
        assert real == {picture: self.answers(picture) if picture in self.labels else {} for picture in frames}
        status, losses = self.buffer.status(), self.buffer.losses()
        assert status.labelled == sum(any(name for name, _ in answers.values()) for answers in real.values())
        assert (losses.dropped_labelled, losses.damaged_labelled) == (self.dropped, self.lost)

        expected, ledger = self.lines[self.model_name], self.line.ledger()
        assert {path.name for path in self.line.path.glob("v*")} == {f"v{n}" for n in expected.parents}, "versions"
        assert {number: version.parent for number, version in ledger.versions.items()} == expected.parents
        assert ledger.current == self.live.number == expected.current

    # The steps

    def restart(self):
        buffer = BufferSettings(self.quota_mb, free_floor_mb=0)
        update = UpdateSettings(keep_versions=self.keep_versions)
        settings = DaemonSettings(model=str(self.folder / self.model_name), buffer=buffer, update=update)
        daemon = Daemon(settings, threading.Event())
        daemon.publisher, daemon.troubles = SimpleNamespace(event=self.announce), Troubles(self.announce)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(live_model, "open_backend", self.open_backend)
            daemon._load_model(self.state, ["front"])
        if hasattr(self, "buffer"):
            self.buffer.db.close()
        self.live, self.line, self.buffer = daemon.model, daemon.model.line, self.state.buffer()
        self.recorder = Recorder(self.buffer, self.line.factory, "trunk", daemon.troubles)

    def record(self):
        """Some frames come too soon to be kept."""
        self.adopt_quota()
        for _ in range(3):
            self.now_ns += self.random.choice([SECOND // 3, 3 * SECOND])
            capture = Capture(self.random.choice(["front", "rear"]), 0, self.now_ns, self.new_picture(), None)
            self.seen.append((self.now_ns, capture.camera, digest_of(to_png(capture.frame))))
            self.recorder.see([capture])
            self.recorder.offer([capture], np.full((1, 4), 0.5), lambda: np.ones((1, *TINY.feature_shape), np.float32))
            self.recorder.record()
        self.allow_announced_drops()

    def label(self):
        to_ns = self.now_ns - self.random.randrange(3 * SECOND)
        from_ns, camera = to_ns - self.random.randrange(12 * SECOND), self.random.choice([None, "front"])
        classes, origin = self.some_classes(), self.random.choice(["rain", "map", "cli"])
        in_span = {p for at, by, p in self.seen[-200:] if from_ns <= at <= to_ns and camera in (None, by)}
        kept, marked = (in_span & self.frames().keys()) - self.time_lost, []
        select = "SELECT digest FROM marks JOIN frames ON id = frame WHERE label = ?"
        make_room = self.buffer.quota.make_room

        def note_marks_then_make_room(now_ns):
            marked[:] = [digest for (digest,) in self.buffer.db.query(select, self.buffer.labels.newest())]
            make_room(now_ns)

        self.buffer.quota.make_room = note_marks_then_make_room
        try:
            done = self.recorder.label(LabelRequest(classes, origin, camera, None, from_ns, to_ns))
        except RoadsceneError:
            assert not kept
            return
        finally:
            del self.buffer.quota.make_room
        assert kept <= set(marked) <= in_span and done.frames == len(marked), "a label is on the wrong pictures"
        assert done.id > max(self.highest_label, self.line.ledger().newest_label)
        self.highest_label = done.id
        self.adopt_quota()
        for picture in marked:
            self.give(picture, Label(done.id, done.id, origin, classes))
        self.allow_announced_drops()

    def withdraw(self):
        if self.labels:
            chosen = self.random.choice([label for labels in self.labels.values() for label in labels])
            field, plural = self.random.choice([("id", "ids"), ("batch", "batches"), ("origin", "origins")])
            self.buffer.withdraw(WithdrawRequest(**{plural: [getattr(chosen, field)]}))
            self.take_away(lambda label: getattr(label, field) == getattr(chosen, field))

    def import_table(self, table, classes_by_picture):
        """It is taken whole if it fits, and otherwise changes nothing."""
        needed = sum(self.sizes[picture] for picture in classes_by_picture if picture not in self.labels)
        fits = needed <= max(self.limit(self.quota_mb) - self.labelled_bytes(), 0)
        try:
            done = importing.import_data(self.buffer, self.line.factory, table)
        except RoadsceneError as error:
            assert not fits or "has no image outside its test split" in str(error), error
            return
        assert fits, "an import was taken that does not fit"
        self.adopt_quota()
        for offset, (picture, classes) in enumerate(classes_by_picture.items()):
            self.give(picture, Label(done.batch + offset, done.batch, f"import:{table.name}", classes))

    def import_new(self):
        folder, columns = Path(tempfile.mkdtemp(dir=self.folder)), list(SCHEMAS[self.model_name])
        rows, classes_by_picture = [], {}
        for number in range(self.random.randint(1, 14)):
            (folder / f"{number}.png").write_bytes(png := to_png(self.new_picture()))
            classes_by_picture[digest_of(png)] = classes = self.some_classes()
            rows.append([f"{number}.png", *((classes[a] or "?") if a in classes else "" for a in columns)])
        write_table(folder / "new.csv", ["path", *columns], rows)
        self.import_table(folder / "new.csv", classes_by_picture)
        shutil.rmtree(folder)

    def export_and_import(self):
        """Meanwhile a label is withdrawn and the model may change. One cell is emptied, and the rest change nothing."""
        out = self.folder / "exported"
        export_frames(self.buffer, SCHEMAS[self.model_name], out)
        rows = [cells for _, cells in read_table(out / "labels.csv")]
        pictures = [digest_of((out / row["path"]).read_bytes()) for row in rows]
        assert sorted(pictures) == sorted(self.frames())
        for row, picture in zip(rows, pictures):
            answers = self.answers(picture) if picture in self.labels else {}
            assert all(row[attribute] == (name or "") for attribute, (name, _) in answers.items())
        self.withdraw()
        if self.random.random() < 0.3:
            self.change_model()
        emptied = {}
        for row, picture in zip(rows, pictures):
            if row["weather"] and picture in self.labels and self.answers(picture).get("weather", [None])[0]:
                row["weather"], emptied[picture] = "", {"weather": None}
                break
        if rows:
            write_table(out / "labels.csv", list(rows[0]), [list(row.values()) for row in rows])
            self.import_table(out / "labels.csv", emptied)
        shutil.rmtree(out)

    def change_quota(self):
        self.adopt_quota()
        self.buffer.db.write(self.buffer.quota.adopt)
        self.quota_mb = self.random.choice([1, 2, 3])
        self.restart()

    def trim(self):
        was_over, dropped = self.labelled_bytes() > self.limit(self.quota_mb), self.buffer.trim()
        assert self.forget_missing() == dropped and bool(dropped) == was_over
        self.agreed_quota_mb, self.dropped = self.quota_mb, self.dropped + dropped

    def purge(self):
        self.buffer.purge()
        self.labels, self.dropped, self.lost, self.agreed_quota_mb = {}, 0, 0, self.quota_mb
        assert not any(b"PNG" in file.read_bytes() for file in self.state.path.glob("buffer*damaged*"))

    def change_model(self):
        self.model_name = "b" if self.model_name == "a" else "a"
        self.restart()

    def promote(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(child, "_supervise", copy_the_tip)
            assert child.run_update(self.state, self.live.line, "none", self.live.number).outcome == "promoted"
        self.lines[self.model_name].promote(self.keep_versions)
        self.live.follow()

    def rollback(self):
        expected, before = self.lines[self.model_name], self.line.ledger()
        target = self.random.choice([0, *expected.parents])
        named = None if target == expected.parents.get(expected.current) else f"v{target}"
        self.line.rollback(self.line.rollback_target(named), self.buffer.labels.newest())
        assert (self.line.ledger() == before) == (target == expected.current)
        expected.current = target
        self.live.follow()

    def fail_to_load(self):
        self.backend_fails = True
        self.restart()
        assert self.live.number == 0 and bool(self.live.troubles.current) == (self.lines[self.model_name].current != 0)
        self.backend_fails = False
        self.restart()

    def damage_ledger(self):
        for file in self.random.sample(["ledger.json", "ledger.copy.json"], self.random.choice([1, 2, 2])):
            (self.line.path / file).write_bytes(self.random.choice([b"", bytes(99), b'{"format": 1, "cur']))
        self.restart()

    def damage_buffer(self):
        """A label that holds has two copies. One that has been overruled has one, and can go with its page."""
        counters_page = self.buffer.db.value("SELECT rootpage FROM sqlite_master WHERE name = 'counters'")
        self.buffer.db.close()
        page = self.random.choice([1, self.random.randint(2, 25), self.random.randint(2, self.pages())])
        zero_page(self.state.buffer_file, page)
        self.restart()
        self.buffer.check(SimpleNamespace(wait=lambda _: False))
        missing = self.forget_missing()
        assert missing <= (0 if page == 1 else MOST_PICTURES_ON_A_PAGE)
        assert not missing or "buffer_replaced" in dict(self.events)
        self.lost += missing
        assert self.buffer.losses().damaged_labelled == self.lost or page == counters_page
        if page != 1:
            self.take_over_what_has_one_copy()

    def take_over_what_has_one_copy(self):
        before = {picture: self.answers(picture) for picture in self.labels}
        select = "SELECT digest, label, batch, origin, classes FROM marks, labels, frames "
        select += "WHERE labels.id = label AND frames.id = frame ORDER BY label"
        self.labels = {}
        for picture, number, batch, origin, classes in self.buffer.db.query(select):
            self.give(picture, Label(number, batch, origin, json.loads(classes)))
        assert {picture: self.answers(picture) for picture in self.labels} == before, "damage cost an answer"
        unseen = self.buffer.db.query("SELECT digest FROM frames WHERE id NOT IN (SELECT frame FROM sightings)")
        self.time_lost |= {picture for (picture,) in unseen}
        losses = self.buffer.losses()
        self.dropped, self.lost, self.highest_label = losses.dropped_labelled, losses.damaged_labelled, 0

    def pages(self):
        return self.state.buffer_file.stat().st_size // 4096


def make_bundle(folder, attributes):
    """It passes every check of the store, and no back end could run it."""
    folder.mkdir()
    names = [files.TIP_WEIGHTS, files.TIP_GRAPH, files.REFERENCE]
    for name in names:
        (folder / name).write_text(name)
    files.ModelFolder.seal(folder, files.Manifest(kind="bundle", architecture=TINY, schema=Schema(attributes)), names)


def run(seeds):
    """In memory where the machine has a folder there, since most of the time would go to syncing."""
    taken = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
            store = Store(Path(folder), seed)
            for number in range(STEPS_PER_RUN):
                (step,) = store.random.choices(list(STEPS), list(STEPS.values()))
                store.events.clear()
                try:
                    getattr(store, step)()
                    store.check()
                except AssertionError as error:
                    raise AssertionError(f"seed {seed}, step {number} ({step}): {error}") from error
                taken.update([step, *(kind for kind, _ in store.events)])
    return taken


def test_the_store_does_what_its_model_does(campaign):
    runs = 200 if campaign else 6
    taken = run(range(runs))
    assert taken.keys() >= {*STEPS, "labels_dropped", "buffer_replaced", "ledger_rebuilt"}
    record(campaign, "store model", {"steps": runs * STEPS_PER_RUN, "taken": taken})


def delete_what_cannot_be_loaded(patch):
    load_current = Line.load_current

    def discarding(line, load):
        loaded, ledger = load_current(line, load), line.ledger()
        line._delete([number for number in ledger.lineage(ledger.current) if number > loaded.number])
        return loaded

    patch.setattr(Line, "load_current", discarding)


def start_afresh_without_a_ledger(patch):
    patch.setattr(Line, "_rebuilt_ledger", lambda line: line._delete(line._numbers_on_disk()) or Ledger())


def prune_by_age_alone(patch):
    prune = Ledger.prune

    def sparing_no_parent(ledger, keep):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(Ledger, "lineage", lambda _, number: [number])
            return prune(ledger, keep)

    patch.setattr(Ledger, "prune", sparing_no_parent)


def import_whatever_the_room(patch):
    patch.setattr(importing._Import, "_room", lambda _: 10**9)


def obey_a_lower_quota_at_once(patch):
    patch.setattr(Quota, "awaits_consent", lambda _: False)


@pytest.mark.parametrize(
    ("take_out_a_mend", "complaint"),
    [
        (delete_what_cannot_be_loaded, r"\(fail_to_load\): versions"),
        (start_afresh_without_a_ledger, r"\(damage_ledger\): versions"),
        (prune_by_age_alone, r"\(promote\): versions"),
        (import_whatever_the_room, "an import was taken that does not fit"),
        (obey_a_lower_quota_at_once, "labels went below the limit that the user agreed to"),
    ],
)
def test_the_model_notices_when_a_mend_is_taken_out(take_out_a_mend, complaint, monkeypatch):
    take_out_a_mend(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run(range(4))
