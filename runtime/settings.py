"""The daemon's config file."""

import re
from typing import Annotated, Literal

from msgspec import Meta, structs

from ..core.errors import RoadsceneError
from ..core.settings import Count, Fraction, NonNegative, Positive, Settings, Whole
from ..models.manifest import Manifest
from ..models.schema import canonical
from .messages import DEFAULT_ENDPOINT

_UNITS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

Rate = Annotated[float, Meta(ge=0.01, le=1000)]  # labelled frames a second, for each camera


class CameraSettings(Settings, frozen=True):
    stall_s: Positive = 0.7  # a live camera that gives no frame for this long is not valid
    frozen_s: Positive = 1.0  # nor is one that repeats a frame for this long
    folder_fps: Positive = 10
    refuse_unrecognised: bool = True  # False labels even a picture that the model takes for no road scene


class MountSettings(Settings, frozen=True):
    """What makes one camera's picture upright, in the order that it is applied."""

    rotate: Annotated[float, Meta(ge=-360, le=360)] = 0  # degrees, clockwise
    flip: Literal["horizontal", "vertical"] | None = None
    crop: tuple[Fraction, Fraction, Fraction, Fraction] = (0, 0, 1, 1)  # left, top, right and bottom edge

    def __post_init__(self) -> None:
        left, top, right, bottom = self.crop
        if left >= right or top >= bottom:
            raise ValueError("crop is [left, top, right, bottom], each from 0 to 1, such as [0, 0, 1, 0.8]")


class OneCameraSettings(MountSettings, frozen=True):
    rate: Rate | None = None  # in place of the daemon's


class OwnSmoothingSettings(Settings, frozen=True):
    """One attribute's, in place of the general ones."""

    time_constant_s: NonNegative | None = None
    hold_s: NonNegative | None = None
    min_confidence: Fraction | None = None


class SmoothingSettings(Settings, frozen=True):
    time_constant_s: NonNegative = 0.4
    hold_s: NonNegative = 0.4  # how long another class must lead before it takes over
    min_confidence: Fraction = 0.4
    attributes: dict[str, OwnSmoothingSettings] = {}

    def by_attribute(self, model: Manifest) -> "dict[str, SmoothingSettings]":
        """An attribute's own settings come first. Then the model's, unless a general time has been changed."""
        own = {canonical(name): structs.asdict(settings) for name, settings in self.attributes.items()}
        if unknown := [name for name in own if name not in model.schema.attributes]:
            known = ", ".join(model.schema.attributes)
            raise RoadsceneError(f"[smoothing.attributes.{unknown[0]}] names no attribute; use one of: {known}")
        usual = SmoothingSettings()
        has_usual_times = (self.time_constant_s, self.hold_s) == (usual.time_constant_s, usual.hold_s)
        result = {}
        for name in model.schema.attributes:
            slow_s = model.settling_s.get(name) if has_usual_times else None
            changes = {} if slow_s is None else {"time_constant_s": slow_s, "hold_s": slow_s}
            changes |= {key: value for key, value in own.get(name, {}).items() if value is not None}
            result[name] = structs.replace(self, **changes)
        return result


class ControlSettings(Settings, frozen=True):
    endpoint: str | None = None  # served as well as the state folder's own socket
    group: str | None = None  # may use an IPC endpoint


class CurveSettings(Settings, frozen=True):
    secret_key: str | None = None  # the daemon's .key_secret file
    clients: str | None = None  # a folder of the .key files that may connect
    publisher: bool = True


class BufferSettings(Settings, frozen=True):
    quota_mb: Whole = 2000  # 0 keeps no frames
    free_floor_mb: Whole = 1000
    spacing_s: NonNegative = 1.0
    max_age: str | None = None  # such as `30d`; it deletes labelled frames too
    pictures: bool = True  # False keeps only each frame's features


class UpdateSettings(Settings, frozen=True):
    every: str = "24h"  # or `never`
    cron: str | None = None  # in place of `every`, in local time
    min_new_labels: Count = 100
    only_parked: bool = False
    strengths: Annotated[tuple[NonNegative, ...], Meta(min_length=1)] = (0.03, 0.1, 0.3, 1.0)
    epochs: Count = 4
    max_loss_points: NonNegative = 2.0
    memory_mb: Count = 6000
    time_limit_s: Positive = 3600
    keep_versions: Count = 5
    align: bool = True  # fit each camera whose pictures are unfamiliar
    teacher_frames: Whole = 500  # most that the bundle's teacher labels for one update


class DaemonSettings(Settings, frozen=True):
    sources: tuple[str, ...] = ()
    model: str | None = None
    state: str | None = None
    publish: str = DEFAULT_ENDPOINT
    backend: str = "auto"
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0  # for a CPU back end; 0 is one a core
    loop: bool = False
    rate: Rate | None = None  # None labels every frame
    metrics: str | None = None  # HOST:PORT for Prometheus
    camera: CameraSettings = CameraSettings()
    cameras: dict[str, OneCameraSettings] = {}  # by camera name
    smoothing: SmoothingSettings = SmoothingSettings()
    control: ControlSettings = ControlSettings()
    curve: CurveSettings = CurveSettings()
    buffer: BufferSettings = BufferSettings()
    update: UpdateSettings = UpdateSettings()
    topics: tuple[str, ...] = ()  # of a recording; empty is all its image topics
    trusted_keys: tuple[str, ...] = ()  # files of public keys; with any, only a bundle that one has signed will run

    def of_camera(self, camera: str) -> OneCameraSettings:
        by_name = {canonical(name): own for name, own in self.cameras.items()}
        own = by_name.get(camera, OneCameraSettings())
        return structs.replace(own, rate=own.rate or self.rate)


def seconds_in(duration: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([a-z]*)", duration.strip().lower())
    if not match or match[2] not in _UNITS or float(match[1]) == 0:
        raise RoadsceneError(f"{duration!r} is not a length of time; write it like 30s, 5m, 24h or 7d")
    return float(match[1]) * _UNITS[match[2]]
