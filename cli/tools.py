"""`console`, `doctor` and `bench`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..core.errors import RoadsceneError
from .options import Backend, Config, Json, Model, Rate, Sources, State, open_state
from .output import print_json, print_table


def console(
    state: State = None,
    table: Annotated[Path | None, Option("--round", metavar="FILE", help="A table of `refine` or `teach`.")] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs the printed token.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="8556 by default; 0 takes a free one.")] = 8556,
) -> None:
    """A web page for live labels, labelling and versions."""
    from ..runtime.console.buffer_store import BufferStore
    from ..runtime.console.round_store import RoundStore
    from ..runtime.console.server import serve
    from ..runtime.console.vehicle import Vehicle

    if table and state:
        raise RoadsceneError("give --round or --state, not both")

    def announce(address: str) -> None:
        print(f"The console is at {address}", flush=True)

    if table:
        serve(RoundStore(table), None, host, port, announce)
    else:
        vehicle = Vehicle(open_state(state))
        serve(BufferStore(vehicle.state), vehicle, host, port, announce)


def doctor(
    source: Sources = None,
    model: Model = None,
    state: State = None,
    backend: Backend = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Check this machine for what `run` would need, and say how to mend each failure."""
    from ..core.settings import load_settings, overridden
    from ..runtime.diagnostics.doctor import examine
    from ..runtime.settings import DaemonSettings

    flags = {"sources": source or None, "model": model, "state": state and str(state), "backend": backend}
    findings = list(examine(overridden(load_settings(DaemonSettings, config), **flags)))
    healthy = all(finding.result != "failed" for finding in findings)
    if json:
        print_json({"ok": healthy, "checks": findings})
    else:
        print_table(*((finding.result, finding.check, finding.detail) for finding in findings))
    raise Exit(0 if healthy else 1)


def bench(
    model: Model = None,
    backend: Annotated[str | None, Option(metavar="NAME", help="By default, each that runs here.")] = None,
    cameras: Annotated[int, Option(metavar="N", min=1, max=16)] = 1,
    frames: Annotated[int, Option(metavar="N", min=1, help="How many to time; 100 by default.")] = 100,
    rate: Rate = None,
    json: Json = False,
) -> None:
    """Time the model alone, and from a decoded 1080p frame to a subscriber. Measure what a drive costs."""
    import tempfile

    from ..export.on_demand import export_in_child, ready
    from ..models.manifest import ModelFolder
    from ..runtime.diagnostics import bench

    bundle = ready(ModelFolder.named(model or "starter"))
    with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
        if bundle.manifest.kind != "bundle":
            bundle = export_in_child(bundle, Path(folder) / "bundle")
        results = bench.bench(bundle, backend, cameras, frames, rate)
    if json:
        conditions = {"architecture": bundle.architecture.name, "cameras": cameras, "frames": frames, "rate": rate}
        print_json(conditions | {"results": results})
        return
    rows = []
    for result in results:
        alone, whole = result.model_only, result.end_to_end
        times = [f"{ms:.2f}" for ms in (alone.median_ms, alone.p99_ms, whole.median_ms, whole.p99_ms)]
        rows.append((result.backend, *times, result.processor_s_a_minute))
    print(f"{bundle.architecture.name}. Milliseconds for {cameras} x 1080p.")
    labelling = f"at {rate:g} Hz" if rate else "every frame"
    print(f"Processor seconds for a minute of {cameras} x 720p30, labelling {labelling}.")
    print_table(("back end", "model only", "p99", "frame to subscriber", "p99", "processor seconds"), *rows)
