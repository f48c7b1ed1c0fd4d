"""`run`, `watch` and `demo`."""

import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import NewProcessNeededError, RoadsceneError
from ..runtime.messages import DEFAULT_ENDPOINT
from .options import Backend, Config, Json, Model, Rate, Sources, State, Topics

_STOP_WITHIN_S = 1.7


def run(
    source: Sources = None,
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    model: Model = None,
    state: State = None,
    publish: Annotated[str | None, Option(metavar="ENDPOINT", help=f"{DEFAULT_ENDPOINT} by default.")] = None,
    backend: Backend = None,
    loop: Annotated[bool, Option("--loop", help="Play files again when they end.")] = False,
    rate: Rate = None,
    topic: Topics = None,
    trust: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A public key. With any, only a signed bundle will run.")
    ] = None,
    config: Config = None,
) -> None:
    """The daemon: read cameras, publish labels, and learn on the way."""
    from ..core.settings import load_settings, overridden
    from ..runtime.settings import DaemonSettings

    settings = overridden(
        load_settings(DaemonSettings, config),
        sources=[*(source or ()), *(more or ())] or None,
        model=model,
        state=state and str(state),
        publish=publish,
        backend=backend,
        loop=loop or None,
        rate=rate,
        topics=topic or None,
        trusted_keys=[str(key) for key in trust] if trust else None,
    )
    stop = _stop_on_signals()
    os.umask(0o077)

    from ..runtime.daemon import Daemon

    # Python's own shutdown would wait for a GPU that has failed, or crash a thread that is inside OpenCV.
    try:
        Daemon(settings, stop).run()
    except NewProcessNeededError as error:
        logging.error("error: %s", error)
        os._exit(1)
    os._exit(0)


def watch(
    attributes: Annotated[list[str] | None, Argument(metavar="[ATTRIBUTE]...", help="All of them by default.")] = None,
    connect: Annotated[str, Option(metavar="ENDPOINT", help="Where the daemon publishes.")] = DEFAULT_ENDPOINT,
    json: Json = False,
    server_key: Annotated[Path | None, Option(metavar="FILE", help="For CURVE: the daemon's .key file.")] = None,
    client_key: Annotated[Path | None, Option(metavar="FILE", help="For CURVE: your .key_secret file.")] = None,
) -> None:
    """Show a daemon's labels as they come: a live table, or JSON Lines."""
    from ..runtime.client import Keys
    from .watching import Watcher

    if bool(server_key) != bool(client_key):
        raise RoadsceneError("CURVE needs both --server-key and --client-key")
    watcher = Watcher(connect, attributes or [], Keys(server_key, client_key) if server_key and client_key else None)
    if json:
        watcher.print_json()
    else:
        watcher.show(f"roadscene at {connect}", lambda: True)


def demo() -> None:
    """Run the daemon on a built-in rendered drive, and show its labels."""
    import subprocess
    import tempfile

    from ..export.on_demand import ROADSCENE, ready
    from ..models.manifest import ModelFolder
    from ..runtime.capture.sources import RENDERED
    from .watching import Watcher

    ready(ModelFolder.named("starter"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
        endpoint = f"ipc://{folder}/labels"
        command = [*ROADSCENE, "run", "--source", RENDERED, "--state", f"{folder}/state", "--publish", endpoint]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                Watcher(endpoint, []).show("A rendered drive, not real footage", lambda: daemon.poll() is None)
            finally:
                daemon.terminate()
            log = daemon.communicate()[1].strip()
    if daemon.returncode:
        raise RoadsceneError(log.rpartition("\n")[2].removeprefix("error: "))
    print("Next, on your own video: `roadscene run --source drive.mp4`, and `roadscene watch` in another terminal.")


def _stop_on_signals() -> threading.Event:
    """A signal ends the daemon in time even while a library holds the main thread, building an engine, say."""
    stop = threading.Event()
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)

    def wait() -> None:
        os.read(heard, 1)
        stop.set()
        threading.Event().wait(_STOP_WITHIN_S)
        os._exit(0)

    threading.Thread(target=wait, name="signals", daemon=True).start()
    return stop
