"""Everything that crosses a socket. A published message is one frame: the topic, a space, and a JSON object."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, json, structs

from ..data.trials import Trial

VERSION = 1
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5556"
LONGEST_SPAN_S = 1e9  # thirty years

_encode = json.Encoder().encode


class Header(Struct, kw_only=True):
    v: int = VERSION
    run: str  # changes at each start
    camera: str
    seq: int  # counts this run's captured frames, so a gap is a drop
    captured_ns: int  # the daemon's monotonic clock
    time: float  # Unix seconds
    latency_ms: float  # from capture to send
    model: str
    valid: bool
    reason: str | None = None  # why it is not valid
    interval_ms: float = 0.0  # between this camera's messages, where it has a rate; 0 where every frame is labelled
    stamp_ns: int | None = None  # the source's own time for the frame
    familiar: bool | None = None  # whether the picture is like what this version has learned from


class Reading(Struct):
    """One attribute of one frame. All four are null where the frame is not valid."""

    label: str | None = None  # smoothed; null when unsure
    confidence: float | None = None  # the smoothed probability of the leading class
    probs: dict[str, float] | None = None  # this frame's, calibrated
    since_ns: int | None = None  # when this label began


class Scene(Header, kw_only=True):
    """Topic `scene/CAMERA/ATTRIBUTE`."""

    attribute: str
    label: str | None
    confidence: float | None
    probs: dict[str, float] | None
    since_ns: int | None


class Frame(Header, kw_only=True):
    """Topic `frame/CAMERA`."""

    attributes: dict[str, Reading]


class SetAside(Struct):
    """A batch of labels that updates pass over, since everything else says otherwise."""

    batch: int
    source: str
    reason: str


class Outcome(Struct, kw_only=True):
    """An entry of the history."""

    outcome: Literal["promoted", "rejected", "skipped", "rollback"]
    reason: str
    version: str  # in use afterwards
    time: float
    seconds: float = 0.0
    strength: float | None = None  # of the trial that was promoted
    trials: list[Trial] = []
    pruned: list[str] = []  # versions that this promotion pushed past update.keep_versions
    aligned: list[str] = []  # cameras that it fitted
    teacher_labels: int = 0  # frames that the teacher labelled for it
    set_aside: list[SetAside] = []  # batches that it set aside
    at_fault: list[int] = []  # batches whose labels may be why it was rejected


class Event(Struct):
    """Topic `event`."""

    kind: str
    time: float
    detail: dict[str, Any]


class Shares(Struct):
    """Of a camera's last ten minutes of pictures."""

    classes: dict[str, dict[str, float]] = {}  # by attribute, of its smoothed labels
    unsure: dict[str, float] = {}  # by attribute
    unfamiliar: float | None = None  # null where the model cannot say
    unrecognised: float | None = None  # no road scene at all; these count as unfamiliar too


class CameraStatus(Struct):
    state: str  # `ok`, or why its frames are not valid
    rate: float  # labelled frames a second
    frames: int
    drops: int
    latency_ms: dict[str, float]  # p50, p90 and p99 of recent frames
    detail: str | None = None  # the state in words, with the mend, unless it is `ok`
    shares: Shares = field(default_factory=Shares)


class BufferStatus(Struct):
    frames: int = 0
    labelled: int = 0
    bytes: int = 0


class Losses(Struct):
    """What has left the buffer against the user's will, since it was made or purged."""

    dropped_labelled: int = 0  # labelled frames that went for want of room
    damaged: int = 0  # frames that damage to the file destroyed
    damaged_labelled: int = 0  # those of them that had a label


class UpdateStatus(Struct):
    state: Literal["idle", "running", "paused"] = "idle"
    parked: bool = False
    new_labels: int = 0  # frames labelled since the last attempt
    last: Outcome | None = None  # without its trials
    waiting_labels: int = 0  # frames labelled since the version in use was made; each update tries them all
    set_aside: list[SetAside] = []
    stage: str | None = None  # of the update that is running, in words
    seconds: float | None = None  # that it has run for


class Status(Struct, kw_only=True):
    """Topic `status`."""

    running: bool
    run: str | None = None
    model: str
    backend: str | None = None
    precision: str | None = None
    buffer: BufferStatus
    losses: Losses = field(default_factory=Losses)
    update: UpdateStatus
    cameras: dict[str, CameraStatus] = {}
    troubles: dict[str, str] = {}  # by part of the daemon
    release: str | None = None  # the name that the bundle was exported with
    loading: str | None = None  # a model whose engines are being built, to take this one's place
    paused: bool = False  # the buffer keeps no new frame


class Labelled(Struct):
    """The reply to `label` and `withdraw`."""

    id: int
    frames: int
    outranked: int = 0  # frames on which a person's label holds in its place


class Loaded(Struct):
    """The reply to `load`."""

    version: str  # in use afterwards
    release: str | None
    previous: str  # the version that it replaced
    notes: list[str] = []


class Deleted(Struct):
    """The reply to `delete`."""

    frames: int
    labelled: int  # those of them that had a label
    damaged_copies: int = 0  # of the buffer, which went whole

    def __str__(self) -> str:
        copies = f", and {self.damaged_copies} damaged copies of the buffer" if self.damaged_copies else ""
        return f"deleted {self.frames} frames, {self.labelled} of them labelled{copies}"


class View(Struct):
    """The reply to `view`, which the console asks."""

    status: Status
    frames: dict[str, Frame]  # each camera's newest message
    jpeg: bytes | None


_Name = Annotated[str, Meta(min_length=1, max_length=200)]
_Time = Annotated[float, Meta(ge=0, le=1e11)]
_Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Request(Struct, tag_field="op", forbid_unknown_fields=True, omit_defaults=True):
    pass


class LabelRequest(_Request, tag="label"):
    labels: Annotated[dict[_Name, _Name | None], Meta(min_length=1)]  # null is "cannot tell"
    origin: _Name = "unknown"
    camera: _Name | None = None
    last_s: Annotated[float, Meta(gt=0, le=LONGEST_SPAN_S)] | None = None
    from_ns: _Number | None = None
    to_ns: _Number | None = None
    from_time: _Time | None = None  # Unix seconds, by the source's own clock where it has one
    to_time: _Time | None = None


class DeleteRequest(_Request, tag="delete"):
    """Its span is given as a label's is."""

    camera: _Name | None = None
    last_s: Annotated[float, Meta(gt=0, le=LONGEST_SPAN_S)] | None = None
    from_ns: _Number | None = None
    to_ns: _Number | None = None
    from_time: _Time | None = None
    to_time: _Time | None = None


class PauseRequest(_Request, tag="pause"):
    pass


class ResumeRequest(_Request, tag="resume"):
    pass


class LoadRequest(_Request, tag="load"):
    model: Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]  # on the daemon's machine


class SaveLogbookRequest(_Request, tag="save_logbook"):
    pass


class WithdrawRequest(_Request, tag="withdraw"):
    id: _Number | None = None
    ids: list[_Number] = []
    batches: list[_Number] = []
    origins: list[_Name] = []


class ParkedRequest(_Request, tag="parked"):
    value: bool


class UpdateRequest(_Request, tag="update"):
    wait: bool = True


class CancelRequest(_Request, tag="cancel"):
    pass


class PutBackRequest(_Request, tag="put_back"):
    batches: list[_Number]


class RollbackRequest(_Request, tag="rollback"):
    version: _Name | None = None


class StatusRequest(_Request, tag="status"):
    pass


class ViewRequest(_Request, tag="view"):
    picture_of: _Name | None = None


Request = (
    LabelRequest
    | WithdrawRequest
    | PutBackRequest
    | ParkedRequest
    | UpdateRequest
    | CancelRequest
    | RollbackRequest
    | LoadRequest
    | PauseRequest
    | ResumeRequest
    | DeleteRequest
    | SaveLogbookRequest
    | StatusRequest
    | ViewRequest
)


def scenes_of(frame: Frame) -> list[Scene]:
    header = structs.asdict(frame)
    readings = header.pop("attributes")
    return [Scene(**header, attribute=name, **structs.asdict(reading)) for name, reading in readings.items()]


def encode(topic: str, message: Struct) -> bytes:
    return b"%b %b" % (topic.encode(), _encode(message))


def payload(frame: bytes) -> bytes:
    return frame.partition(b" ")[2]


def json_schema() -> dict[str, object]:
    """Of each topic's message and of the control requests, under `$defs`."""
    kinds = [Scene, Frame, Status, Event, Outcome, Labelled, Loaded, Deleted, Request]
    references, definitions = json.schema_components(kinds)
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "anyOf": list(references), "$defs": definitions}
