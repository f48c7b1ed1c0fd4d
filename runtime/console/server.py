"""The console's web server."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from ...core.errors import RoadsceneError
from .guard import HEADERS, Guard
from .routes import routes
from .store import Store
from .vehicle import Vehicle


def serve(store: Store, vehicle: Vehicle | None, host: str, port: int, announce: Callable[[str], None]) -> None:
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

    page = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    app = Starlette(
        routes=[*routes(store, vehicle), page], middleware=[Middleware(BaseHTTPMiddleware, dispatch=guarded)]
    )
    config = uvicorn.Config(app, log_level="error", proxy_headers=False, timeout_graceful_shutdown=1)
    with vehicle.sampling() if vehicle else nullcontext():
        uvicorn.Server(config).run([listener])
