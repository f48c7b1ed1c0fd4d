"""What `find` can make of its stretches: clips, a pool of images for `teach`, and a page of thumbnails."""

import base64
import os
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from ...core.errors import RoadsceneError
from ...core.progress import track
from ...core.storage import atomic, write_atomic
from ...data.footage import frames_of
from ...data.images import to_jpeg
from ...data.tables import write_table
from ...data.timed_frame import USUAL_INTERVAL_S, Complain, TimedFrame
from ...models.schema import canonical

MOST_ON_A_PAGE = 500
_THUMBNAIL_WIDTH = 320
_MILLISECOND = Fraction(1, 1000)

Stretch = dict[str, Any]


def write_clips(stretches: Sequence[Stretch], out: Path, complain: Complain) -> None:
    """H.264, encoded afresh so that each begins on its own first frame."""
    import av

    for number, stretch in enumerate(track(stretches, len(stretches), "cutting"), 1):
        frames = _frames(stretch, complain)
        if (first := next(frames, None)) is None:
            continue
        with atomic(out / f"{_name(number, stretch)}.mp4") as partial, av.open(str(partial), "w") as container:
            stream = container.add_stream("libx264", round(1 / (first[0].interval_s or USUAL_INTERVAL_S)) or 1)
            encoder = stream.codec_context
            encoder.height, encoder.width = (side - side % 2 for side in first[1].shape[:2])
            encoder.options = {"preset": "veryfast"}
            encoder.time_base, last_ms = _MILLISECOND, -1
            for frame, image in chain([first], frames):
                picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24")
                picture.pts = last_ms = max(round(1000 * (frame.seconds - first[0].seconds)), last_ms + 1)
                picture.time_base = _MILLISECOND
                container.mux(stream.encode(picture))
            container.mux(stream.encode())


def write_pool(stretches: Sequence[Stretch], out: Path, every_s: float, complain: Complain) -> None:
    """With `pool.csv`, in which each stretch is a group."""
    rows = []
    for number, stretch in enumerate(track(stretches, len(stretches), "saving"), 1):
        for frame, image in _frames(stretch, complain, every_s):
            name = f"{_name(number, stretch)}-{frame.number:06}.jpg"
            write_atomic(out / name, cv2.imencode(".jpg", image)[1].tobytes())
            rows.append([name, _name(number, stretch)])
    write_table(out / "pool.csv", ["path", "group"], rows)


def write_page(stretches: Sequence[Stretch], out: Path, title: str, complain: Complain) -> None:
    cards = []
    for stretch in track(stretches[:MOST_ON_A_PAGE], min(len(stretches), MOST_ON_A_PAGE), "thumbnails"):
        _, image = next(_frames(stretch, complain), (None, None))
        jpeg = None if image is None else base64.b64encode(to_jpeg(image, _THUMBNAIL_WIDTH)).decode()
        cards.append(stretch | {"jpeg": jpeg})
    page = jinja2.Template(Path(__file__).with_name("page.html").read_text(), autoescape=True)
    write_atomic(out, page.render(title=title, cards=cards, total=len(stretches)).encode())


def _frames(stretch: Stretch, complain: Complain, every_s: float = 0.0) -> Iterator[tuple[TimedFrame, np.ndarray]]:
    path = Path(stretch["path"])
    if not path.exists():  # its name may have had bytes that are not UTF-8
        path = Path(os.fsdecode(re.sub(rb"\\x(..)", lambda found: bytes.fromhex(found[1].decode()), bytes(path))))
    start_s, end_s = stretch["start_s"] - 0.002, stretch["end_s"] - 0.002
    try:
        if not path.exists():
            raise RoadsceneError(f"{stretch['path']} is no longer there")
        for frame in frames_of(path, complain, every_s=every_s, from_s=max(start_s, 0)):
            if frame.camera not in (None, stretch["camera"]) or frame.seconds < start_s:
                continue
            if frame.seconds >= end_s and frame.interval_s:
                return
            if (image := frame.image()) is not None:
                yield frame, image
    except RoadsceneError as error:
        complain(str(error))


def _name(number: int, stretch: Stretch) -> str:
    return f"{number:04}-{canonical(Path(stretch['path']).stem)[:40]}-{stretch['camera']}-{stretch['start_s']:.0f}s"
