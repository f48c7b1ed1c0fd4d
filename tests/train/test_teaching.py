"""`teach` and the teacher on board, with the real SigLIP and the tiny Swin."""

import json
import re

import cv2
import numpy as np
import pytest
import torch
from support import ROADS, as_json, drive, import_table, picture, roadscene, write_clip

from roadscene.core.errors import RoadsceneError
from roadscene.data.examples import read_examples
from roadscene.data.tables import read_table, write_table
from roadscene.export.command import export
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import prepare
from roadscene.models.schema import NO_LABEL, Schema
from roadscene.models.siglip import ImageTower, weights_file
from roadscene.runtime.state import State
from roadscene.train.head_report import head_scores
from roadscene.train.settings import TeachSettings, TrainSettings
from roadscene.train.teaching.heads import fit_head, head_from_words, heads_of
from roadscene.train.teaching.on_board import with_teacher
from roadscene.train.teaching.shortlist import shortlist
from roadscene.train.teaching.teach import teach
from roadscene.train.teaching.teacher import Teacher
from roadscene.train.teaching.thresholds import shift_for_rare_classes
from roadscene.train.teaching.words import read_words

pytestmark = pytest.mark.slow

WORDS = '[Sun]\nshining = ["a big white disc", "a white circle"]\nhidden = "stripes"\neclipsed = "a solar eclipse"\n'
TEACHER = TeachSettings().teacher


def scene(seed, has_sun, road=None):
    image = picture(road or ROADS[seed % 3], ("none", "na")[seed // 3 % 2], seed + 500)
    return cv2.circle(image, (30 + seed % 30, 36), 22, (255, 255, 255), -1) if has_sun else image


@pytest.fixture(scope="module")
def taught(tmp_path_factory, checkpoint):
    """As a user does it: run, fill in the table, and run again. Two images in seven have a sun, and the clip none."""
    folder = tmp_path_factory.mktemp("teach")
    (folder / "pool").mkdir()
    for number in range(42):
        cv2.imwrite(str(folder / f"pool/{number}.png"), scene(number, has_sun=number % 7 < 2))
    clip = write_clip(folder / "drive.mp4", drive("red", 30), fps=10)
    (folder / "words.toml").write_text(WORDS)
    (folder / "teach.toml").write_text("batch_size = 8\n[teach]\nchecks_per_class = 2\nepochs = 40")
    command = ["teach", "words.toml", "--images", "pool", clip, "--out", "model", "--model", checkpoint]
    command += ["--config", "teach.toml", "--terms", "for tests only"]
    assert "check.csv" in roadscene(*command, cwd=folder).stderr and not (folder / "model/model.json").exists()
    rows = [cells for _, cells in read_table(folder / "model/check.csv")]
    assert 10 <= len(rows) <= 20 and not any(row["sun"] for row in rows)
    for row in rows:
        number = re.fullmatch(r"\.\./pool/(\d+).png", row["path"])
        row["sun"] = "Shining" if number and int(number[1]) % 7 < 2 else "hidden"
    write_table(folder / "model/check.csv", list(rows[0]), [list(row.values()) for row in rows])
    return folder / "model", roadscene(*command, cwd=folder).stderr


def test_a_taught_model_has_the_new_attribute_and_keeps_the_old(taught, checkpoint, table, tmp_path):
    model, log = taught
    for seed in range(20):
        cv2.imwrite(str(tmp_path / f"{seed}.png"), scene(seed + 100, has_sun=seed % 2))
    lines = [json.loads(line) for line in roadscene("classify", tmp_path, "--model", model, "--json").stdout.split()]
    assert sum(line["labels"]["sun"] == ("hidden", "shining")[n % 2] for n, line in enumerate(lines)) >= 18
    before, after = (as_json("eval", which, table)["attributes"] for which in (checkpoint, model))
    assert all(after[name]["accuracy"] >= scores["accuracy"] - 0.04 for name, scores in before.items())

    manifest = ModelFolder(model).manifest
    assert manifest.schema.attributes["sun"] == ["shining", "hidden"] and "no checked image shows sun=eclipsed" in log
    assert manifest.terms == ["for tests only"] and [step.command for step in manifest.steps] == ["refine", "teach"]
    assert manifest.steps[-1].model_labelled["sun"] > 10 and manifest.taught.words["sun"]["hidden"] == ["stripes"]


def test_the_teachers_labels_are_marked_and_the_teacher_labels_on_the_vehicle(taught, start, tmp_path):
    model = ModelFolder(taught[0])
    labels = read_examples(model.path / "teacher-labels.csv")
    checked = {example.path for example in read_examples(model.path / "check.csv")}
    assert all(example.model_labelled == ("sun",) and example.path not in checked for example in labels)

    export(model, tmp_path / "bundle", add_teacher=lambda kept: with_teacher(model, kept, TEACHER))
    clip = write_clip(tmp_path / "teal.avi", [scene(seed, True, "teal") for seed in range(12)], fps=5)
    daemon = start(clip, model=tmp_path / "bundle", config="buffer.spacing_s = 0.01")
    daemon.to_the_end()
    outcome = as_json("update", "--state", daemon.state)
    records = State(daemon.state).buffer().labels.records()
    assert outcome["teacher_labels"] >= 5 and {record.origin for record in records} == {"teacher"}
    assert {record.labels["sun"] for record in records} <= {"shining", None}
    import_table(daemon.state, model.path / "teacher-labels.csv")
    assert {record.origin for record in State(daemon.state).buffer().labels.records()} == {"teacher"}


def test_embeddings_are_computed_once_and_a_spoilt_one_again(taught):
    paths, teacher = sorted(taught[0].parent.glob("pool/*.png"))[:2], Teacher(TEACHER)
    first = teacher.see(paths)
    assert teacher.read([["stripes"]]).shape == (1, 768) and "_tower" not in vars(teacher)
    for file in teacher._cache.iterdir():
        if np.array_equal(np.fromfile(file, np.float16), first[0]):
            file.write_bytes(file.read_bytes()[:700])
    assert (teacher.see(paths) * first).sum(1) == pytest.approx(1, abs=0.002) and "_tower" in vars(teacher)


def test_the_image_half_gives_transformers_embeddings():
    from transformers import SiglipVisionModel

    frame = torch.from_numpy(prepare(scene(0, True), 224))[None]
    with torch.no_grad():
        theirs = SiglipVisionModel.from_pretrained(TEACHER, use_kernels=False)
        expected = theirs(pixel_values=(frame.flip(-1).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5).pooler_output
        assert torch.allclose(ImageTower(weights_file(TEACHER))(frame), expected / expected.norm(), atol=1e-4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "describes no attribute"),
        ('dry = "a dry road"', "must be a table"),
        ('[a]\nb = "c"', "2 to 200 classes"),
        ('[a]\nb = "c"\nB = "d"', "b is there twice"),
        ('[a]\nb = "c"\nd = []', "a.d needs a description"),
        ('[a]\nb = "c"\nd = 5', "a.d needs a description"),
        ('[group]\nb = "c"\nd = "e"', "another use"),
        (f'[a]\nb = "c"\nd = "{"long " * 60}"', "over 250 characters"),
    ],
)
def test_bad_words_are_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "words.toml").write_text(text)
    with pytest.raises(RoadsceneError, match=cause):
        read_words(tmp_path / "words.toml")


def test_words_alone_teach_nothing(tmp_path, checkpoint, table):
    words = {"sun": {"shining": ["a sun"], "hidden": ["no sun"]}}
    with pytest.raises(RoadsceneError, match="no image has a label for sun"):
        teach(words, [table], tmp_path / "out", str(checkpoint), [table], TrainSettings())
    assert not (tmp_path / "out").exists()


def test_a_rare_class_is_found_and_a_few_labels_undo_the_bias_of_words():
    random = np.random.default_rng(0)
    is_rare, directions = random.random(3000) < 0.01, np.eye(32)[:2]
    pool = (random.normal(0, 0.01, (3000, 32)) + 0.06 * np.outer(is_rare, directions[1])).astype(np.float32)
    from_words = head_from_words(pool, directions)
    rows = shortlist(pool, list(map(str, range(3000))), [from_words], per_class=5)
    labels = np.full(3000, NO_LABEL)
    labels[rows] = is_rare[rows]
    guessed = fit_head(pool, labels, directions, shortlisted=True).probabilities(pool).argmax(1)
    assert len(rows) <= 30 and is_rare[rows].sum() >= 5
    assert from_words.probabilities(pool).argmax(1)[~is_rare].mean() > 0.3
    assert guessed[~is_rare].mean() < 0.02 and guessed[is_rare].mean() > 0.5


def test_rare_classes_are_favoured_only_as_far_as_accuracy_allows():
    random = np.random.default_rng(0)
    is_rare = random.random(20_000) < 0.05
    evidence = random.normal(2 * is_rare, 1)
    logits = np.column_stack([np.zeros(20_000), 2 * evidence - 2 + np.log(0.05 / 0.95)])  # the true log odds
    results = []
    for points in (0, 2):
        shift = shift_for_rare_classes(logits, np.eye(2)[is_rare.astype(int)], np.array([0.95, 0.05]), points)
        guessed = (logits + shift).argmax(1)
        results.append((np.mean(guessed == is_rare), guessed[is_rare].mean()))
    (best_accuracy, plain_recall), (accuracy, recall) = results
    assert best_accuracy - 0.023 < accuracy < best_accuracy and recall > plain_recall + 0.2


def test_a_head_that_only_gives_the_commonest_class_is_said_to_have_learned_nothing():
    schema, truth = Schema.of({"work_zone": ["no", "yes"]}), (np.arange(16) >= 3).astype(int)
    (useless,) = head_scores(schema, np.tile([0.4, 0.6], (16, 1)), truth[:, None])
    (perfect,) = head_scores(schema, np.eye(2)[truth], truth[:, None])
    assert "no better than the commonest class" in str(useless) and "saying yes scores 50.0% and 81.2%" in str(useless)
    assert perfect.has_learned and "mean recall 100.0%" in str(perfect)


def test_held_out_images_of_one_class_move_no_threshold():
    logits, truth = np.random.default_rng(0).normal((9, 0), 1, (500, 2)), np.tile([0.997, 0.003], (500, 1))
    assert not shift_for_rare_classes(logits, truth, np.array([0.98, 0.02]), 2).any()


def test_the_stored_teacher_labels_as_it_did_when_it_taught(taught):
    labels = read_examples(taught[0] / "teacher-labels.csv")
    schema, heads = heads_of(ModelFolder(taught[0]))
    guesses = heads["sun"].probabilities(Teacher(TEACHER).see([example.path for example in labels])).argmax(1)
    assert [schema.attributes["sun"][guess] for guess in guesses] == [example.labels["sun"] for example in labels]
    assert heads["sun"].shares.sum() == pytest.approx(1) and len(set(guesses)) == 2
