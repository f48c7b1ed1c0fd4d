"""`index` and `find`."""

import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ..core.errors import RoadsceneError
from .options import Backend, Json, Model, Out, Topics
from .output import Complaints, print_json, print_table

if TYPE_CHECKING:
    import pyarrow

    from ..drives.index.folder import IndexFolder
    from ..drives.index.search import Query

ALIKE_BY_DEFAULT = 20


def index(
    out: Out,
    paths: Annotated[list[Path] | None, Argument(metavar="PATH...", help="Videos, recordings or folders.")] = None,
    model: Model = None,
    every: Annotated[str | None, Option(metavar="TIME", help="Between the frames labelled; 1s by default.")] = None,
    topic: Topics = None,
    teacher: Annotated[bool, Option("--teacher", help="Keep the teacher's embeddings, for `find --words`.")] = False,
    ray: Annotated[bool, Option("--ray", help="Spread the files over a running Ray cluster.")] = False,
    summary: Annotated[bool, Option("--summary", help="Print the hours of each combination of classes.")] = False,
    by: Annotated[list[str] | None, Option(metavar="ATTRIBUTE", help="For --summary; else the first three.")] = None,
    backend: Backend = None,
    json: Json = False,
) -> None:
    """Label recorded drives into a Parquet data set. Run again, it does only what is new."""
    from ..drives.index import search
    from ..drives.index.folder import IndexFolder

    if not paths and not summary:
        raise RoadsceneError("give the drives to index, or --summary")
    folder, complain = IndexFolder(out), Complaints()
    if paths:
        from ..data.footage import footage_in
        from ..drives.index import indexing

        files, record = footage_in(paths), indexing.record_for(folder, model, every, topic, teacher)
        new = indexing.index(files, folder, record, complain, backend or "auto", ray)
        done = {"new": new, "parts": len(folder.parts())}
        if json and not summary:
            print_json(done)
        elif not json:
            print(f"indexed {new} new sources; {out} has {done['parts']} parts", file=sys.stderr if summary else None)
    if summary:
        rows = search.summary(folder, by or [])
        if json:
            print_json(rows)
        elif rows:
            print_table(list(rows[0]), *([cell if cell is not None else "unsure" for cell in r.values()] for r in rows))
    if complain.count:
        raise Exit(1)


def find(
    folder: Annotated[Path, Argument(metavar="DIR", help="An index.")],
    terms: Annotated[list[str] | None, Argument(metavar="[ATTRIBUTE=CLASS]...", help="Or CLASS,CLASS.")] = None,
    since: Annotated[str | None, Option(metavar="DATE", help="Such as 2026-05-01, or 30d for that long ago.")] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="Likewise.")] = None,
    camera: Annotated[str | None, Option(metavar="NAME", help="All cameras by default.")] = None,
    at_least: Annotated[str | None, Option(metavar="TIME", help="The shortest stretch to give.")] = None,
    unfamiliar: Annotated[bool, Option("--unfamiliar", help="Only what the model is not familiar with.")] = False,
    like: Annotated[Path | None, Option(metavar="IMAGE", help="Those most like this picture.")] = None,
    words: Annotated[str | None, Option(metavar="TEXT", help="Those that best match this description.")] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="All by default; 20 with --like or --words.")] = None,
    clips: Annotated[Path | None, Option(metavar="DIR", help="Cut them out as videos.")] = None,
    pool: Annotated[Path | None, Option(metavar="DIR", help="Save their frames, for `teach`.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Show them on a page of thumbnails.")] = None,
    json: Json = False,
) -> None:
    """Stretches of an index that match all terms."""
    from ..drives.index.folder import IndexFolder
    from ..drives.index.search import Query
    from ..models.manifest import refuse_occupied
    from ..runtime.settings import seconds_in

    opened, complain = IndexFolder(folder), Complaints()
    shortest_s = seconds_in(at_least) if at_least else 0
    query = Query(Query.terms_of(terms or [], opened), camera, _date(since), _date(until), unfamiliar, shortest_s)
    for out in filter(None, (clips, pool, html)):
        refuse_occupied(out)
    stretches = _as_lines(_search(opened, query, like, words, limit))
    if json:
        print_json(*stretches)
    elif stretches:
        keys = ["path", "camera", "start_s", "end_s", "time", *["score"] * ("score" in stretches[0])]
        print_table(keys, *([stretch[key] for key in keys] for stretch in stretches))
    else:
        print("nothing matches")

    if clips or pool or html:
        from ..drives.index import outputs

        if clips:
            outputs.write_clips(stretches, clips, complain)
        if pool:
            outputs.write_pool(stretches, pool, opened.record().every_s, complain)
        if html:
            title = " ".join([*(terms or ()), words or "", like.name if like else "", "unfamiliar" * unfamiliar])
            outputs.write_page(stretches, html, title.strip() or "Every drive", complain)
    if complain.count:
        raise Exit(1)


def _search(
    folder: "IndexFolder", query: "Query", like: Path | None, words: str | None, limit: int | None
) -> "pyarrow.Table":
    from ..drives.index import search

    if like and words:
        raise RoadsceneError("give --like or --words, not both")
    if not like and not words:
        return search.find(folder, query).slice(0, limit)

    from ..drives.index import likeness

    column, scorer = likeness.to_picture(folder, like) if like else likeness.to_words(folder, words or "")
    return search.find_alike(folder, query, column, scorer, limit or ALIKE_BY_DEFAULT)


def _as_lines(stretches: "pyarrow.Table") -> list[dict[str, Any]]:
    """Column by column, which is many times as fast as row by row."""
    import numpy as np

    names = [
        name
        for name in ("path", "camera", "start_s", "end_s", "latitude", "longitude", "score")
        if name in stretches.column_names
    ]
    columns = {
        name: stretches[name].cast("string" if name in ("path", "camera") else "float64").to_pylist() for name in names
    }
    columns["time"] = np.datetime_as_string(stretches["time"].to_numpy(), "s", timezone="UTC").tolist()
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def _date(text: str | None) -> float | None:
    from ..runtime.control.spans import unix_seconds
    from ..runtime.settings import seconds_in

    if text is None:
        return None
    return time.time() - seconds_in(text) if re.fullmatch(r"[\d.]+ *[a-z]+", text.strip()) else unix_seconds(text)
