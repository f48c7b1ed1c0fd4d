"""The daemon inside another program, and what it says of pictures that it does not know."""

import queue

import numpy as np
import pytest
from msgspec.structs import replace
from support import PATIENCE_S, drive, picture

from roadscene.core.errors import RoadsceneError
from roadscene.core.settings import load_settings
from roadscene.export.bundle import write_bundle
from roadscene.models import manifest as files
from roadscene.models.checkpoint import Extras
from roadscene.models.familiarity import Familiarity
from roadscene.models.manifest import ModelFolder
from roadscene.runtime.embedded import EmbeddedDaemon
from roadscene.runtime.settings import DaemonSettings


@pytest.fixture(scope="module")
def wary(bundle, tmp_path_factory):
    """The tiny model has seen too few images to be given a line for what is no road scene."""
    model = ModelFolder(bundle)
    extras = Extras.of(model)
    extras.contents[files.FAMILIARITY] = Familiarity.of(model)._replace(unrecognised_from=30).as_file()
    return write_bundle(model, tmp_path_factory.mktemp("wary"), extras).path


def test_pushed_frames_come_back_with_their_stamps_and_one_that_is_no_road_is_not_valid(wary, start):
    heard, noise = queue.Queue(), np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    where = {"state": start.folder / "state", "publish": f"ipc://{start.folder}/labels", "backend": "openvino"}

    def on_frame(frame, note):
        if note is not None:
            heard.put((frame, note))

    with EmbeddedDaemon(["Front"], model=wary, on_frame=on_frame, **where) as daemon:

        def labelled(image, number):
            daemon.push("front", image, stamp_ns=1_700_000_000 * 10**9 + number, note=number)
            frame, note = heard.get(timeout=PATIENCE_S)
            assert (note, frame.stamp_ns % 10**9) == (number, number)
            return frame

        frames = [labelled(image, number) for number, image in enumerate(drive("red", 10))]
        assert sum(frame.familiar for frame in frames) >= 8 and frames[-1].attributes["road"].label == "red"
        teal = labelled(picture("teal"), 10)
        assert teal.valid and teal.familiar is False
        unknown = labelled(noise, 11)
        assert (unknown.valid, unknown.reason, unknown.attributes["road"].probs) == (False, "unrecognised", None)
        assert labelled(picture("red"), 12).valid
        assert daemon.status().cameras["front"].shares.classes["road"]["red"] > 0
        assert daemon.control.label({"road": "red"}, origin="map", last_s=60).frames
        for camera, image, cause in (("rear", noise, "no camera 'rear'"), ("front", noise / 255, "BGR bytes")):
            with pytest.raises(RoadsceneError, match=cause):
                daemon.push(camera, image)


def test_a_daemon_that_cannot_start_raises_its_error(start):
    where = {"state": start.folder / "state", "publish": f"ipc://{start.folder}/labels"}
    with pytest.raises(RoadsceneError, match="has no model"), EmbeddedDaemon(model="nowhere", **where):
        pass


def test_smoothing_goes_by_the_attribute_then_the_model_then_the_rest(bundle, tmp_path):
    model = replace(ModelFolder(bundle).manifest, settling_s={"road": 3.0})

    def holds(text):
        (tmp_path / "daemon.toml").write_text(text)
        smoothing = load_settings(DaemonSettings, tmp_path / "daemon.toml").smoothing
        return [own.hold_s for own in smoothing.by_attribute(model).values()]

    assert holds("") == [3.0, 0.4] and holds("smoothing.hold_s = 1") == [1, 1]
    assert holds('[smoothing.attributes."Road Type"]\nhold_s = 9') == [3.0, 9]
    with pytest.raises(RoadsceneError, match="use one of: road, road_type"):
        holds("[smoothing.attributes.raod]\nhold_s = 9")
