"""The tables of faults.md."""

from .rows import Rows, recorded, table


@table
def campaign() -> Rows:
    found = recorded("faults")
    kills, damage, large = found["kills"], found["damaged files"], found["large buffer"]
    yield ["What", "How many"]
    yield ["Kills", kills["among quick promotions"] + kills["in a real update"]]
    yield ["Labels acknowledged between them", f"{kills['labels']:,}"]
    yield ["Promotions, and rollbacks", f"{kills['promoted']}, and {kills['rollback']}"]
    loads = found["kills during loads"]
    yield [
        "Kills during loads, and restarts on the new model",
        f"{loads['kills']}, and {loads['restarted on the new model']}",
    ]
    yield [f"Ways of damaging {damage['files']} state files", damage["cases"]]
    yield from ([f"Seconds with {large['frames']:,} frames: {what}", took] for what, took in large["seconds"].items())


@table
def endurance() -> Rows:
    run = recorded("faults")["endurance"]
    yield ["Frames so far", "Resident MB", "Open files", "Threads", "Median latency, ms", "Buffer on disk, MB"]
    for tenth in (1, 2, 4, 6, 8, 10):
        yield [
            f"{int(round(run['frames'] * tenth / 10, -4)):,}",
            *(f"{v:.3g}" for v in run["phases"][tenth - 1].values()),
        ]
