"""The console's routes, and the server that runs them."""

import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ...core.errors import RoadsceneError
from ..troubles import SURVIVABLE
from .guard import HEADERS, Guard
from .labelling import Labelling
from .vehicle import TIMELINE_S, Vehicle

MAX_REQUEST_BYTES = 64 << 10


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    labels: dict[str, str | None] = {}
    camera: str = ""
    version: str | None = None


def serve(labelling: Labelling, vehicle: Vehicle | None, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Until interrupted. Without a vehicle, the page only labels."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RoadsceneError(f"cannot listen on {host} port {port}: {error.strerror}; see --host and --port") from error
    address, port = listener.getsockname()[:2]
    guard = Guard(address)
    shown = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
    announce(f"http://{shown}:{port}/?token={guard.token}")

    async def guarded(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
        response = guard.intercept(request) or await handle(request)
        response.headers.update(HEADERS)
        return response

    routes = [*_labelling_routes(labelling), *(_vehicle_routes(vehicle) if vehicle else ())]
    routes.append(_route("GET", "about", lambda _: {"vehicle": bool(vehicle), "timeline_s": TIMELINE_S}))
    page = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    app = Starlette(routes=[*routes, page], middleware=[Middleware(BaseHTTPMiddleware, dispatch=guarded)])
    config = uvicorn.Config(app, log_level="error", proxy_headers=False, timeout_graceful_shutdown=1)
    with vehicle.sampling() if vehicle else nullcontext():
        uvicorn.Server(config).run([listener])


def _labelling_routes(labelling: Labelling) -> list[Route]:
    turn = threading.Lock()
    return [
        _route("GET", "questions", lambda _: labelling.questions()),
        _route("GET", "picture", lambda given: labelling.picture(given.id)),
        _route("POST", "answer", lambda given: labelling.answer(given.id, given.labels), turn),
        _route("POST", "undo", lambda given: labelling.undo(given.id), turn),
    ]


def _vehicle_routes(vehicle: Vehicle) -> list[Route]:
    return [
        _route("GET", "view", lambda given: vehicle.view(given.camera or None)),
        _route("GET", "timeline", lambda given: vehicle.timeline(given.camera)),
        _route("GET", "history", lambda _: vehicle.commands.history()),
        _route("GET", "status", lambda _: vehicle.commands.status()),
        _route("POST", "update", lambda _: vehicle.commands.update()),
        _route("POST", "rollback", lambda given: vehicle.commands.rollback(given.version)),
    ]


def _route(
    method: str, name: str, perform: Callable[[Arguments], Any], turn: AbstractContextManager[Any] | None = None
) -> Route:
    """Bytes go out as a JPEG, and all else as JSON."""

    def in_turn(given: Arguments) -> Any:
        with turn or nullcontext():
            return perform(given)

    async def endpoint(request: Request) -> Response:
        try:
            result = await run_in_threadpool(in_turn, await _arguments(request))
        except (*SURVIVABLE, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return Response(msgspec.json.encode({"error": str(error)}), 400, media_type="application/json")
        if isinstance(result, bytes):
            return Response(result, media_type="image/jpeg")
        return Response(msgspec.json.encode(result), media_type="application/json")

    return Route(f"/api/{name}", endpoint, methods=[method])


async def _arguments(request: Request) -> Arguments:
    if request.method != "POST":
        return msgspec.convert(dict(request.query_params), Arguments, strict=False)
    if int(request.headers.get("content-length", MAX_REQUEST_BYTES + 1)) > MAX_REQUEST_BYTES:
        raise RoadsceneError("a request must state its length, and that is at most 64 KiB")
    return msgspec.json.decode(await request.body() or b"{}", type=Arguments)
