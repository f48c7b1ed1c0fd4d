"""Videos and recordings, written by other projects' libraries, as they come off a vehicle."""

import base64
import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import zstandard
from footage import FRAMES, ROS2_FORMS, START_NS, STEP_NS, write_bag, write_video
from hypothesis import given
from hypothesis import strategies as st
from mcap.writer import Writer as McapWriter
from support import as_json, drive, picture, roadscene

from roadscene.core.errors import RoadsceneError
from roadscene.data.footage import footage_in, frames_of
from roadscene.data.raw_pictures import raw_to_bgr
from roadscene.data.segments import by_camera
from roadscene.data.tables import read_table


def read(path, **how):
    complaints = []
    (found,) = footage_in([path])
    return [(frame, frame.image()) for frame in frames_of(found, complaints.append, **how)], complaints


@pytest.mark.parametrize("form", ["ros1", "ros1 LZ4", "ros1 BZ2", *ROS2_FORMS])
def test_each_image_topic_of_a_bag_is_a_camera(tmp_path, form):
    frames, complaints = read(write_bag(tmp_path / ("drive.bag" if "ros1" in form else "drive"), form))
    assert [frame.camera for frame, _ in frames] == ["front", "rear"] * FRAMES and not complaints
    last, image = frames[-2]
    assert np.array_equal(image, picture("red", seed=FRAMES - 1)) and frames[-1][1][..., 0].mean() > 150
    assert (last.number, last.stamp_ns, last.position) == (19, START_NS + 19 * STEP_NS, (48.0, 11.019))
    assert last.seconds == pytest.approx(1.9)


@pytest.mark.parametrize("form", ["ros1", "ros1 LZ4", "sqlite", "mcap"])
def test_a_recording_cut_short_gives_what_it_holds(tmp_path, form):
    if form == "mcap":
        with (file := tmp_path / "drive.mcap").open("wb") as opened:
            write_foxglove(opened, chunk_size=5000)
    else:
        bag = write_bag(tmp_path / ("drive.bag" if "ros1" in form else "drive"), form)
        file = bag if bag.is_file() else next(bag.glob("*.db3"))
    os.truncate(file, file.stat().st_size * 6 // 10)
    frames, complaints = read(file)
    assert 8 <= len(frames) < 2 * FRAMES and "cut short" in complaints[0]


def test_a_split_bag_that_lost_its_description_is_one_recording(tmp_path):
    (bag := tmp_path / "card/drive").mkdir(parents=True)
    for part, number in enumerate((2, 10)):
        written = write_bag(tmp_path / f"part{part}", "mcap", first=part * FRAMES)
        (bag / f"drive_{number}.mcap.zstd").write_bytes(zstandard.compress(next(written.glob("*.mcap")).read_bytes()))
    frames, _ = read(tmp_path / "card", topics=["/rear/image/compressed"], every_s=1)
    assert [(frame.camera, frame.number) for frame, _ in frames] == [("rear", n) for n in (0, 10, 20, 30)]
    with pytest.raises(RoadsceneError, match=r"no pictures on side; its image topics are: /front/image_raw"):
        read(bag, topics=["side"])


def write_foxglove(file, **how):
    writer = McapWriter(file, **how)
    writer.start()
    channel = writer.register_channel("/image", "json", writer.register_schema("foxglove.CompressedImage", "", b""))
    for number, image in enumerate(drive("green", FRAMES)):
        data = base64.b64encode(cv2.imencode(".jpg", image)[1]).decode()
        message = {"timestamp": {"sec": 1_700_000_000, "nsec": number * 10**7}, "format": "jpeg", "data": data}
        writer.add_message(channel, number, json.dumps(message).encode(), number)
    writer.finish()


def test_foxgloves_json_is_read_whatever_the_file_is_called(tmp_path):
    with (tmp_path / "drive.mp4").open("wb") as file:
        write_foxglove(file)
    frames, complaints = read(tmp_path / "drive.mp4")
    assert len(frames) == FRAMES and frames[3][0].stamp_ns == START_NS + 3 * 10**7 and not complaints


def test_foxgloves_protobuf_is_read(tmp_path):
    from google.protobuf import descriptor_pb2, message_factory

    files = descriptor_pb2.FileDescriptorSet()
    described = files.file.add(name="i.proto", package="foxglove", syntax="proto3").message_type.add(
        name="CompressedImage"
    )
    described.field.add(name="data", number=2, type=descriptor_pb2.FieldDescriptorProto.TYPE_BYTES)
    described.field.add(name="format", number=3, type=descriptor_pb2.FieldDescriptorProto.TYPE_STRING)
    kind = message_factory.GetMessages(list(files.file))["foxglove.CompressedImage"]
    with (tmp_path / "drive.mcap").open("wb") as file:
        writer = McapWriter(file)
        writer.start()
        schema = writer.register_schema("foxglove.CompressedImage", "protobuf", files.SerializeToString())
        message = kind(data=cv2.imencode(".png", picture())[1].tobytes(), format="png").SerializeToString()
        writer.add_message(writer.register_channel("/cam", "protobuf", schema), START_NS, message, START_NS)
        writer.finish()
    ((frame, image),), _ = read(tmp_path / "drive.mcap")
    assert np.array_equal(image, picture()) and frame.stamp_ns == START_NS


@pytest.fixture(scope="module")
def small_recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    return [write_bag(folder / "a.bag", "ros1 LZ4"), next(write_bag(folder / "b", "mcap").glob("*.mcap"))]


@given(st.integers(0, 1), st.floats(0, 1), st.binary(min_size=1, max_size=8))
def test_any_damage_is_survived_or_refused(small_recordings, which, where, junk):
    content, damaged = bytearray(small_recordings[which].read_bytes()), small_recordings[0].with_name("damaged.bag")
    at = int(where**4 * (len(content) - 8))
    content[at : at + len(junk)] = junk
    damaged.write_bytes(content)
    try:
        assert len(read(damaged)[0]) <= 2 * FRAMES
    except RoadsceneError as error:
        assert "damaged.bag" in str(error)


@pytest.mark.parametrize(
    "encoding", ["rgb8", "bgr8", "rgba8", "mono8", "mono16", "yuv422", "yuyv", "bayer_rggb8", "bayer_grbg8"]
)
def test_raw_encodings_with_padded_rows(encoding):
    blue, green, red = colour = (200, 200, 200) if "mono" in encoding else (30, 90, 220)
    luma, u, v = 16 + 0.257 * red + 0.504 * green + 0.098 * blue, 82, 189  # of that colour, by BT.601
    two_by_two = {
        "rgb8": [[red, green, blue] * 2] * 2,
        "bgr8": [[blue, green, red] * 2] * 2,
        "rgba8": [[red, green, blue, 255] * 2] * 2,
        "mono8": [[200, 200]] * 2,
        "mono16": [[0, 200, 0, 200]] * 2,
        "yuv422": [[u, luma, v, luma]] * 2,
        "yuyv": [[luma, u, luma, v]] * 2,
        "bayer_rggb8": [[red, green], [green, blue]],
        "bayer_grbg8": [[green, red], [blue, green]],
    }[encoding]
    rows = np.pad(np.tile(np.array(two_by_two).astype(np.uint8), (3, 4)), [(0, 0), (0, 6)])
    image = raw_to_bgr(rows.tobytes(), encoding, width=8, height=6, step=rows.shape[1])
    assert image.shape == (6, 8, 3) and np.abs(image.astype(int) - colour).max() <= 6
    with pytest.raises(RoadsceneError, match="no 8 x 7 picture"):
        raw_to_bgr(rows.tobytes(), encoding, 8, 7, rows.shape[1])


def test_a_video_with_a_hole_gives_the_rest_and_says_so(tmp_path):
    content = bytearray(write_video(tmp_path / "hole.mp4", drive("red", 100)).read_bytes())
    start, size = len(content) // 3, len(content) // 12  # over a frame's edge, or it might decode as other pixels
    content[start : start + size] = bytes(size)
    (tmp_path / "hole.mp4").write_bytes(content)
    frames, complaints = read(tmp_path / "hole.mp4")
    assert 70 < len(frames) < 100 and frames[-1][0].seconds > 3.8 and "is damaged from" in complaints[0]


@pytest.mark.parametrize("key_frame_every", ["10", "25", "250"])
def test_one_frame_a_second_is_the_frame_of_that_second(tmp_path, key_frame_every):
    counting = [np.full((72, 96, 3), 2 * number, np.uint8) for number in range(110)]
    frames, _ = read(write_video(tmp_path / "a.mp4", counting, g=key_frame_every, sc_threshold="0"), every_s=1)
    assert [int(frame.seconds + 0.02) for frame, _ in frames] == [0, 1, 2, 3, 4]
    every_frame, _ = read(tmp_path / "a.mp4")
    assert all(np.array_equal(image, every_frame[frame.number][1]) for frame, image in frames)


def test_a_folder_of_odd_videos_is_read_whole_and_nothing_is_passed_over_silently(tmp_path, bundle):
    write_video(tmp_path / "00001.MTS", drive("red", 5))
    write_video(tmp_path / "camera.hevc", drive("red", 5), "libx265")
    write_video(tmp_path / "a.mp4", drive("red", 5)).rename(tmp_path / os.fsdecode(b"M\xfcnchen.mp4"))
    (tmp_path / "notes.txt").touch()
    done = roadscene("classify", tmp_path, "--model", bundle, "--json")
    assert len(done.stdout.splitlines()) == 15 and "notes.txt" in done.stderr


def test_a_card_is_one_drive_for_each_of_its_cameras(tmp_path, start):
    for name, road in (("120000_F", "red"), ("120000_R", "blue"), ("120004_F", "green"), ("120004_R", "blue")):
        write_video(tmp_path / f"20240101_{name}.mp4", drive(road, 10))
    (tmp_path / "20240101_120008_F.mp4").write_bytes(bytes(100))
    cv2.imwrite(str(tmp_path / "thumb.jpg"), picture())
    daemon = start(tmp_path)
    seen = [m for m in daemon.to_the_end() if m["valid"]]
    front = [max((probs := m["attributes"]["road"]["probs"]), key=probs.get) for m in seen if m["camera"] == "front"]
    assert front[0] == "red" and front[-1] == "green" and "blue" not in front and len(front) < len(seen)
    assert "thumb.jpg" in daemon.log.read_text() and "120008_F.mp4 is damaged" in daemon.log.read_text()
    assert by_camera([Path("1_morning.mp4"), Path("2_evening.mp4")]).keys() == {None}


def test_a_recording_is_played_with_its_own_time_and_a_log_labels_it_afterwards(tmp_path, start):
    daemon = start(write_bag(tmp_path / "drive", "sqlite"), config="buffer.spacing_s = 0.01")
    seen = {m["camera"]: m for m in daemon.to_the_end() if m["valid"]}
    assert [seen[camera]["attributes"]["road"]["label"] for camera in ("front", "rear")] == ["red", "blue"]
    assert seen["front"]["stamp_ns"] == START_NS + (FRAMES - 1) * STEP_NS
    state = ["--state", daemon.state]
    spans = [
        "From;To;Road;camera",
        "2023-11-14T22:13:20Z;2023-11-14T23:13:20.950+01:00;Red;front",
        "1600000000;1600000001;red;",
    ]
    (tmp_path / "log.csv").write_text("\n".join(spans))
    done = as_json("label", "--table", tmp_path / "log.csv", "--origin", "sensor", *state)
    roadscene("label", "road=blue", "--from", 1700000001, "--to", 1700000009, "--camera", "rear", *state)
    roadscene("buffer", "export", tmp_path / "out", *state)
    rows = [cells for _, cells in read_table(tmp_path / "out/labels.csv")]
    assert done["spans"] == 1 and done["frames"] == sum(row["road"] == "red" for row in rows) > 0
    for row in rows:
        is_first_second = row["captured_at"].startswith("2023-11-14T22:13:20")
        expected = {("front", True): "red", ("rear", False): "blue"}.get((row["captured_camera"], is_first_second), "")
        assert row["road"] == expected
