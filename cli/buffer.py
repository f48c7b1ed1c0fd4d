"""The `buffer` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ..models.schema import CANNOT_TELL
from .options import Data, From, Json, Last, OneCamera, Split, State, To, commands_on, open_state
from .output import local_time, print_json, print_table

app = Typer(
    help="Move frames and labels in and out of the vehicle's buffer, pause it, or delete from it.",
    rich_markup_mode=None,
)

Folder = Annotated[Path, Argument(metavar="DIR", help="A new folder for the pictures and their table.")]


@app.command("import")
def import_(data: Data, split: Split = None, state: State = None, json: Json = False) -> None:
    """Add labelled images, as one batch. A test split is never taken."""
    from ..runtime.buffer.importing import import_data

    vehicle = open_state(state)
    done = import_data(vehicle.buffer(), vehicle.line().factory, data, split, vehicle.settings().backend)
    if json:
        print_json(done)
        return
    parts = [f"imported {done.labelled} labelled frames"]
    if done.unchanged:
        parts.append(f"{done.unchanged} were there already")
    if done.still_withdrawn:
        parts.append(f"{done.still_withdrawn} have had their labels withdrawn since the export")
    if done.batch:
        parts.append(f"`roadscene label --withdraw-batch {done.batch}` takes them back")
    print("; ".join(parts))


@app.command()
def export(out: Folder, state: State = None) -> None:
    """Write out every frame, with its labels."""
    from ..runtime.buffer.exporting import TABLE, export_frames

    vehicle = open_state(state)
    count = export_frames(vehicle.buffer(), vehicle.line().factory.schema.attributes, out)
    print(f"wrote {count} frames and {out / TABLE}")
    if left := vehicle.buffer().frames.count_without_picture():
        print(f"{left} more are kept as features only, and have no picture to write")


@app.command()
def queue(out: Folder, budget: Annotated[int, Option(metavar="N", min=1)] = 100, state: State = None) -> None:
    """Write out the frames most worth labelling, with a table to fill in and import."""
    from ..runtime.buffer.exporting import TABLE, export_frames
    from ..runtime.buffer.labelling_queue import labelling_queue

    vehicle = open_state(state)
    buffer, factory = vehicle.buffer(), vehicle.line().factory
    frames = list(labelling_queue(buffer, factory, *vehicle.open_model(), budget))
    count = export_frames(buffer, factory.schema.attributes, out, only=frames)
    print(f"wrote {count} frames; fill in {out / TABLE}, then give it to `roadscene buffer import`")


@app.command()
def labels(state: State = None, json: Json = False) -> None:
    """List the labels, with the IDs that `label --withdraw` takes."""
    records = open_state(state).buffer().labels.records()
    if json:
        print_json([record._asdict() for record in records])
        return
    rows = []
    for record in records:
        said = " ".join(f"{attribute}={name or CANNOT_TELL}" for attribute, name in record.labels.items())
        rows.append((record.id, local_time(record.time), record.origin, record.frames, said, record.batch))
    print_table(("id", "time", "origin", "frames", "labels", "batch"), *rows)


@app.command()
def batches(state: State = None, json: Json = False) -> None:
    """List the imports, spans and sittings at the console, with the IDs that `label --withdraw-batch` takes."""
    records = open_state(state).buffer().labels.batches()
    if json:
        print_json([record._asdict() for record in records])
        return
    rows = [(record.id, local_time(record.time), record.source, record.labels, record.frames) for record in records]
    print_table(("id", "time", "source", "labels", "frames"), *rows)


@app.command()
def trim(state: State = None) -> None:
    """Agree to a lower quota: delete the labelled frames that no longer fit, the commonest first."""
    print(f"deleted {open_state(state).buffer().trim()} labelled frames")


@app.command()
def purge(state: State = None) -> None:
    """Delete every frame and label, from every file. The model's versions stay."""
    from ..runtime.privacy.erasing import erase_all

    count = erase_all(open_state(state))
    print("deleted every frame" if count is None else f"deleted {count} frames")


@app.command()
def delete(
    last: Last = None,
    from_: From = None,
    to: To = None,
    camera: OneCamera = None,
    state: State = None,
    json: Json = False,
) -> None:
    """Delete the frames of a span of time with their labels, from every file."""
    from ..core.settings import from_options
    from ..runtime.control.spans import span_fields
    from ..runtime.messages import DeleteRequest

    request = from_options(DeleteRequest, {"camera": camera, **span_fields(last, from_, to)})
    done = commands_on(state).delete(request)
    if json:
        print_json(done)
    else:
        print(done)


@app.command()
def strip(state: State = None) -> None:
    """Delete every picture, from every file. The frames' features and labels stay, and are still learned from."""
    from ..runtime.privacy.erasing import erase_pictures

    print(f"deleted {erase_pictures(open_state(state))} pictures")


@app.command()
def pause(state: State = None) -> None:
    """Keep no new frame until `resume`, even after a restart. Labels are still published."""
    commands_on(state).set_paused(True)
    print("paused: no new frame is kept")


@app.command()
def resume(state: State = None) -> None:
    """Keep frames again."""
    commands_on(state).set_paused(False)
    print("resumed")
