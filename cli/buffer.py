"""`buffer import`, `export`, `queue`, `labels` and `purge`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from .options import Data, Json, Split, State, open_state
from .output import print_json, print_table

app = Typer(help="Move frames and labels in and out of the vehicle's buffer.", rich_markup_mode=None)

Folder = Annotated[Path, Argument(metavar="DIR", help="A new folder for the pictures and their table.")]


@app.command("import")
def import_(data: Data, split: Split = None, state: State = None) -> None:
    """Add labelled images. A test split is never taken."""
    from ..runtime.buffer.exchange import import_data

    changed, present = import_data(open_state(state), data, split)
    print(f"imported {changed} labelled frames" + (f"; {present} were there already" if present else ""))


@app.command()
def export(out: Folder, state: State = None) -> None:
    """Write out every frame, with its labels."""
    from ..runtime.buffer.exchange import TABLE, export_frames

    print(f"wrote {export_frames(open_state(state), out)} frames and {out / TABLE}")


@app.command()
def queue(out: Folder, budget: Annotated[int, Option(metavar="N", min=1)] = 100, state: State = None) -> None:
    """Write out the frames most worth labelling, with a table to fill in and import."""
    from ..runtime.buffer.exchange import TABLE, export_queue

    count = export_queue(open_state(state), out, budget)
    print(f"wrote {count} frames; fill in {out / TABLE}, then give it to `roadscene buffer import`")


@app.command()
def labels(state: State = None, json: Json = False) -> None:
    """List the labels, with the IDs that `label --withdraw` takes."""
    records = open_state(state).buffer().label_records()
    if json:
        print_json([record._asdict() for record in records])
        return
    rows = [
        (
            r.id,
            time.strftime("%F %T", time.localtime(r.time)),
            r.origin,
            r.frames,
            " ".join(map("=".join, r.labels.items())),
        )
        for r in records
    ]
    print_table(("id", "time", "origin", "frames", "labels"), *rows)


@app.command()
def purge(state: State = None) -> None:
    """Delete every frame and label. The model's versions stay."""
    print(f"deleted {open_state(state).buffer().purge()} frames")
