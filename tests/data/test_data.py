import json
from collections import Counter

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import picture

from roadscene.core.errors import RoadsceneError
from roadscene.data.examples import check_examples, classes_in, read_examples, read_for, take_split
from roadscene.data.images import images_in, read_image
from roadscene.data.splits import hold_out, training_splits
from roadscene.data.tables import edit_table, read_table, write_table
from roadscene.models.schema import Schema, canonical

CLEAN = "path,split,group,time_of_day,junction\nin/a.jpg,train,x,dawn_dusk,none\nin/b.jpg,test,y,night,na\n"
SAVED = {
    "bom": "\ufeff" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "title": "Drive of 3 May; second try,,,,\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "spaces": CLEAN.replace(",", " , "),
    "typed": 'Path,Split,Group,Time of Day,JUNCTION,\nin/a.jpg,Train,X,"Dawn/Dusk",None,\nin/b.jpg,TEST,y,Night,NA,',
    "windows paths": CLEAN.replace("in/", ".\\in\\"),
}


def read(folder, text, name="t.csv", **how):
    (folder / name).write_bytes(text.encode())
    return [(e.path, e.split, e.group, e.labels) for e in read_examples(folder / name, **how)]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, way):
    assert read(tmp_path, SAVED[way]) == [
        (tmp_path / "in/a.jpg", "train", "x", {"time_of_day": "dawn_dusk", "junction": "none"}),
        (tmp_path / "in/b.jpg", "test", "y", {"time_of_day": "night", "junction": "na"}),
    ]


def test_what_is_no_label(tmp_path):
    text = "path,w\na,\nb,-1\nc,Undefined\nd,1"
    assert [row[3] for row in read(tmp_path, text)] == [{}, {}, {}, {"w": "1"}]
    assert read(tmp_path, text, keep_undefined=True)[2][3] == {"w": "undefined"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,w\na,b", "`path` column"),
        ("path,w,W\na,b,c", "two columns named 'w'"),
        ("path,w\na,b,c", "row 2: more cells"),
        ("path,w\n\n,b", "row 3: no usable path"),
        ("path,split,w\na,tets,b", "row 2: unknown split"),
        ("path,split,w\na,train,b\n./a,test,b", "row 3: this image is in test and in train"),
        ("path,split,group,w\na,train,g,b\nb,val,g,b", "row 3: group 'g' is in val and in train"),
        ("path,w\na,b\na,c", "row 3: w is c, but b"),
        ("path,w\n", "lists no images"),
    ],
)
def test_a_bad_table_is_refused_with_its_row(tmp_path, text, cause):
    with pytest.raises(RoadsceneError, match=cause):
        read(tmp_path, text)


@given(st.lists(st.sampled_from(["path", ",", ";", '"', "\n", "\r", "a", "\0", "split", "..", "-1", "é"]), max_size=30))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    try:
        assert all(row[0].is_absolute() for row in read(tmp_path_factory.getbasetemp(), "path," + "".join(pieces)))
    except RoadsceneError as error:
        assert "t.csv" in str(error)


def test_bad_images_and_slips_are_all_reported_with_their_rows(tmp_path):
    jpeg = cv2.imencode(".jpg", picture())[1].tobytes()
    for name, content in {"a": jpeg, "b": jpeg[: len(jpeg) // 2], "c": b"", "d": bytes(500), "f": jpeg}.items():
        (tmp_path / name).write_bytes(content)
    read(tmp_path, "path,w\na,rainy\nb,rainy\nc,rainy\nd,dry\ne,dry\nf,rainyy")
    examples = read_examples(tmp_path / "t.csv")
    with pytest.raises(RoadsceneError) as refusal:
        check_examples(examples, Schema.of(classes_in(examples, Schema({}))))
    lines = str(refusal.value).splitlines()
    assert [line.split("row ")[1][0] for line in lines] == list("34567")
    assert "No such file" in lines[3] and "'rainyy'; use one of: dry, rainy" in lines[4]


def test_folders(tmp_path):
    for name in ("Train/Time of Day/Night/1.JPG", "Test/Time of Day/Dawn-Dusk/2.png", "Train/.DS_Store", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    examples = read_examples(tmp_path)
    assert [(e.split, e.labels["time_of_day"]) for e in examples] == [("test", "dawn_dusk"), ("train", "night")]
    assert take_split(examples, None, tmp_path) == examples[:1]
    with pytest.raises(RoadsceneError, match="no val split"):
        take_split(examples, "val", tmp_path)


def test_bdd100ks_json(tmp_path):
    (image := tmp_path / "images/100k/val/b1-c2.jpg").parent.mkdir(parents=True)
    image.touch()
    (tmp_path / "labels").mkdir()
    attributes = {"weather": "undefined", "scene": "city street", "timeofday": "dawn/dusk"}
    text = json.dumps([{"name": image.name, "attributes": attributes, "labels": [{"category": "car"}]}])
    assert read(tmp_path, text, "labels/bdd100k_labels_images_val.json") == [
        (image, None, "b1", {"scene": "city_street", "time_of_day": "dawn_dusk"})
    ]


@pytest.mark.parametrize("form", ["list", "scalabel", "one file an image"])
def test_each_form_of_bdd100ks_test_labels_is_a_test_split(tmp_path, form):
    (image := tmp_path / "images/100k/test/b1c66a42-6f7d68ca.jpg").parent.mkdir(parents=True)
    image.touch()
    frame = {"name": image.name, "attributes": {"weather": "clear", "checked": True}}
    name, content = {
        "list": ("det_test.json", [frame]),
        "scalabel": ("scalabel_test.json", {"frames": [frame], "config": {}}),
        "one file an image": (
            f"100k/test/{image.stem}.json",
            frame | {"name": image.stem, "frames": [{"objects": []}]},
        ),
    }[form]
    (listing := tmp_path / "labels" / name).parent.mkdir(parents=True)
    listing.write_text(json.dumps(content))
    (example,) = read_examples(listing.parent if form == "one file an image" else listing)
    assert (example.path, example.split, example.labels) == (image, "test", {"weather": "clear"})


def test_signs_keep_classes_apart_and_needless_zeros_do_not():
    apart = ["<100m", ">100m", "100m", "<=100m", ">= 100m", "5", "-5", "5+", "50", "5.5", "1,000", "1"]
    assert len({canonical(name) for name in apart}) == len(apart) and canonical("<100m") == "under_100m"
    for alike in (["1", "1.0", "1.00", "1,0"], ["0", "0.0"], ["10", "10.0"], ["2.5", "2.50"], ["3-way", "3 way"]):
        assert len({canonical(name) for name in alike}) == 1, alike


@given(st.text(st.sampled_from("a1 0.,<>=+-_/")))
def test_a_published_name_stays_as_it_is(name):
    assert canonical(canonical(name)) == canonical(name)


def test_columns_that_hold_no_classes_are_not_learned(tmp_path):
    rows = [f"{n},{'ab'[n % 2]},{'xy'[n % 2]},{'???' * (n == 3)},see note {n},{'pq'[n % 2]}" for n in range(20)]
    read(tmp_path, "\n".join(["path,w,Annotator,remarks,what I saw,batch", *rows]))
    assert training_splits([tmp_path / "t.csv"]).train[0].labels.keys() == {"w", "batch"}
    assert training_splits([tmp_path / "t.csv"], ignore=["Batch"]).train[0].labels.keys() == {"w"}
    assert read_for(Schema.of({"w": "ab"}), tmp_path / "t.csv")[0].labels == {"w": "a"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_real_label_outranks_the_teachers(tmp_path, order):
    read(tmp_path, "\n".join(["path,origin,w,v", *["a,teacher,wet,near", "a,,dry,"][::order]]))
    (example,) = read_examples(tmp_path / "t.csv")
    assert (example.labels, example.model_labelled) == ({"w": "dry", "v": "near"}, ("v",))


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_a_deep_picture_gives_the_eight_bit_one(tmp_path, bits):
    cv2.imwrite(str(tmp_path / "deep.tiff"), picture().astype(np.uint16) << (bits - 8))
    assert np.array_equal(read_image(tmp_path / "deep.tiff"), picture())


def test_a_folder_that_links_to_itself_gives_each_image_once(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("in/a.png", "beside.png"):
        (tmp_path / name).touch()
    (tmp_path / "in/again").symlink_to(".")
    (tmp_path / "in/up").symlink_to("..")
    assert images_in(tmp_path / "in") == [tmp_path / "in/a.png"]


def test_validation_is_carved_by_group_and_test_is_never_taken(tmp_path):
    rows = [f"{n},{'test' if n >= 90 else 'train'},g{n // 3},{'ab'[n // 3 % 2]}" for n in range(99)]
    read(tmp_path, "\n".join(["path,split,group,w", *rows]))
    train, val, _ = training_splits([tmp_path / "t.csv"])
    assert (len(train), len(val)) == (78, 12) and not {e.group for e in train} & {e.group for e in val}


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from("xyz"))), st.floats(0.1, 0.5))
def test_holding_out_leaves_every_class_something_to_train_on(items, share):
    held = hold_out([(group, {"w": label}) for group, label in items], share)
    assert {label for group, label in items if not held[group]} == set(Counter(label for _, label in items))


@given(st.text())
def test_canonical_names_are_safe_in_a_topic(name):
    assert not set(canonical(name)) & set(" /\n=")


def test_a_cell_that_looks_like_a_formula_stays_text(tmp_path):
    write_table(tmp_path / "t.csv", ["path", "origin"], [["-a.png", "=1+1"]])
    assert "'-a.png,'=1+1" in (tmp_path / "t.csv").read_text()
    assert list(read_table(tmp_path / "t.csv")) == [(2, {"path": "-a.png", "origin": "=1+1"})]


def test_editing_a_table_keeps_its_title_its_delimiter_and_its_other_cells(tmp_path):
    table = tmp_path / "round.csv"
    table.write_text('Round 1\nPath;Road Type;\na.png;;"two\nlines"\n\nb.png;Dirt;no name\n')
    (first, _), _ = read_table(table)
    edit_table(table, {first: {"road_type": "=x", "lane": "left"}})
    expected = 'Round 1\nPath;Road Type;;lane\na.png;\'=x;"two\nlines";left\nb.png;Dirt;no name\n'
    assert table.read_text(encoding="utf-8-sig") == expected
