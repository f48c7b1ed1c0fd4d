"""Deleting frames from every file of a state folder."""

import time
from collections.abc import Collection
from contextlib import suppress

from ...core.errors import RoadsceneError
from ...models.schema import canonical
from ..buffer.buffer import Buffer, Span
from ..buffer.features import features_of
from ..messages import Deleted, DeleteRequest
from ..state import State
from ..updates.workbench import Workbench
from ..versions.line import lines_in

_UPDATE_ENDS_WITHIN_S = 5.0


def erase(state: State, buffer: Buffer, frames: Collection[int]) -> Deleted:
    """With their labels. A damaged copy of the buffer cannot be edited, so it goes whole."""
    labelled = buffer.db.write(lambda: buffer.frames.delete(frames))
    copies = buffer.db.remove_damaged_copies()
    buffer.db.empty_the_journal()
    _forget_what_the_teacher_saw(state)
    return Deleted(len(frames), labelled, copies)


def erase_span(state: State, buffer: Buffer, request: DeleteRequest) -> Deleted:
    now_ns = time.monotonic_ns()
    span, camera = Span.of(request, now_ns), request.camera and canonical(request.camera)
    known = {*state.settings().camera_names, *(frame.camera for frame in buffer.frames.listed() if frame.camera)}
    if camera and camera not in known:
        raise RoadsceneError(f"this vehicle has no camera {camera!r}; use one of: {', '.join(sorted(known))}")
    frames = buffer.frames_in(span, camera)
    if request.last_s and request.last_s * 1e9 > now_ns:  # it reaches back to before this boot
        frames |= buffer.frames_in(Span(time.time_ns() - int(request.last_s * 1e9), time.time_ns(), True), camera)
    if frames:
        _cancel_the_update(state)
    return erase(state, buffer, frames)


def erase_all(state: State) -> int | None:
    """Returns how many frames there were, unless damage hides that."""
    count = state.buffer().purge()
    _cancel_the_update(state)
    _forget_what_the_teacher_saw(state)
    return count


def erase_pictures(state: State) -> int:
    """Each frame keeps its features, which are computed first where it has none. Returns how many pictures went."""
    buffer, (backend, _) = state.buffer(), state.open_model()
    frames = buffer.frames.with_picture()
    kept = [frame for frame, _ in features_of(buffer, frames, backend, state.line().factory.architecture)]
    buffer.db.write(lambda: buffer.frames.drop_pictures(kept))
    erase(state, buffer, set(frames) - set(kept))  # those whose features are not finite
    return len(frames)


def _cancel_the_update(state: State) -> None:
    """One that is running has frames in its memory, and would go on to learn from them."""
    line, deadline = state.line(), time.monotonic() + _UPDATE_ENDS_WITHIN_S
    if line.is_updating:
        with suppress(RoadsceneError, OSError):
            Workbench(line).cancel()
        while line.is_updating and time.monotonic() < deadline:
            time.sleep(0.05)


def _forget_what_the_teacher_saw(state: State) -> None:
    for line in lines_in(state.lines):
        Workbench(line).remove_embeddings()
