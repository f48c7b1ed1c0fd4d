"""Spans of wall-clock time as people and loggers write them, one at a time or in a table."""

import re
from datetime import datetime
from pathlib import Path

from ...core.errors import RoadsceneError, refuse_if_any
from ...core.settings import from_options
from ...data.tables import read_table
from ...models.schema import CANNOT_TELL, Schema
from ..messages import LONGEST_SPAN_S, LabelRequest
from ..settings import seconds_in

_SPAN_COLUMNS = {"from", "to", "camera"}
_LATEST_S = 1e11  # a larger number counts milliseconds, microseconds or nanoseconds


def unix_seconds(text: str) -> float:
    """From an ISO 8601 date, which is local unless it names its zone, or from a Unix time."""
    text = text.strip()
    try:
        if re.fullmatch(r"\d{9,19}([.,]\d+)?", text):
            seconds = float(text.replace(",", "."))
            while seconds >= _LATEST_S:
                seconds /= 1000
            return seconds
        return datetime.fromisoformat(re.sub("[zZ]$", "+00:00", text)).timestamp()
    except (ValueError, OverflowError) as error:
        raise RoadsceneError(f"{text!r} is no date; write it like 2026-05-01T08:30:00, or in Unix seconds") from error


def span_fields(last: str | None, from_date: str | None, to_date: str | None) -> dict[str, float]:
    """Of a request, from the command line's options."""
    if last and not from_date and not to_date:
        return {"last_s": min(seconds_in(last), LONGEST_SPAN_S)}
    if from_date and to_date and not last:
        return {"from_time": unix_seconds(from_date), "to_time": unix_seconds(to_date)}
    raise RoadsceneError("give either --last, or both --from and --to")


def read_spans(table: Path, origin: str, camera: str | None, schema: Schema) -> list[LabelRequest]:
    """Columns `from` and `to`, one for each attribute, and perhaps `camera`. Every bad row is reported."""
    from ...data.examples import NOT_ATTRIBUTES  # which brings in OpenCV, and a plain `label` must start quickly

    requests, problems = [], []
    for line, cells in read_table(table, needed_column="from"):
        said = {name: cell for name, cell in cells.items() if cell and name not in _SPAN_COLUMNS | NOT_ATTRIBUTES}
        try:
            labels = schema.checked({name: None if cell == CANNOT_TELL else cell for name, cell in said.items()})
            from_time, to_time = unix_seconds(cells["from"]), unix_seconds(cells.get("to", ""))
            if from_time > to_time:
                raise RoadsceneError("it ends before it begins")
            fields = {"origin": cells.get("origin") or origin, "camera": cells.get("camera") or camera}
            if labels:
                span = {"from_time": from_time, "to_time": to_time}
                requests.append(from_options(LabelRequest, {"labels": labels, **fields, **span}))
        except RoadsceneError as error:
            problems.append(f"{table} row {line}: {error}")
    refuse_if_any(problems)
    if not requests:
        raise RoadsceneError(f"{table} has no label; give it a column for one of: {', '.join(schema.attributes)}")
    return requests
