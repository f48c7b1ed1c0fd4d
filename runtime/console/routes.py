"""What the console's page can ask for. Every request names the store that the page was opened on."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...core.errors import RoadsceneError
from ..troubles import SURVIVABLE
from .browsing import Search, Sweep, browse, correct_all, withdraw_all
from .store import Answer, Instant, Store
from .vehicle import TIMELINE_S, Vehicle

MAX_REQUEST_BYTES = 64 << 10
ANOTHER_STORE = "This page was opened on another round or vehicle, so nothing is saved from it. Reload it."
MOST_WIDTH = 1200

T = TypeVar("T", bound=msgspec.Struct)
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Nothing(msgspec.Struct):
    pass


class _OnePicture(msgspec.Struct):
    key: str
    width: Annotated[int, msgspec.Meta(ge=16, le=MOST_WIDTH)] = 896


class _OneLabel(msgspec.Struct):
    key: str
    label: _Number


class _Undo(msgspec.Struct):
    given_at: Instant


class _Camera(msgspec.Struct):
    camera: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class _Version(msgspec.Struct):
    version: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class _Batch(msgspec.Struct):
    batch: _Number


def routes(store: Store, vehicle: Vehicle | None) -> list[Route]:
    def get(name: str, kind: type[T], perform: Callable[[T], Any]) -> Route:
        return _route("GET", name, kind, perform, store.name)

    def post(name: str, kind: type[T], perform: Callable[[T], Any]) -> Route:
        return _route("POST", name, kind, perform, store.name)

    about = {"store": store.name, "vehicle": bool(vehicle), "timeline_s": TIMELINE_S}
    found = [
        _route("GET", "about", _Nothing, lambda _: about, None),
        get("attributes", _Nothing, lambda _: store.attributes()),
        get("questions", _Nothing, lambda _: store.questions()),
        get("picture", _OnePicture, lambda given: store.picture(given.key)),
        get("jpeg", _OnePicture, lambda given: store.jpeg(given.key, given.width)),
        get("browse", Search, lambda search: browse(store, search)),
        post("answer", Answer, store.answer),
        post("undo", _Undo, lambda given: store.undo(given.given_at)),
        post("withdraw", _OneLabel, lambda given: store.withdraw([(given.key, given.label)])),
        post("correct_all", Sweep, lambda sweep: correct_all(store, sweep)),
        post("withdraw_all", Sweep, lambda sweep: withdraw_all(store, sweep)),
    ]
    if vehicle:
        found += [
            get("view", _Nothing, lambda _: vehicle.view()),
            get("camera", _Camera, lambda given: vehicle.jpeg(given.camera)),
            get("timeline", _Camera, lambda given: vehicle.timeline(given.camera)),
            get("history", _Nothing, lambda _: vehicle.commands.history()),
            get("status", _Nothing, lambda _: vehicle.commands.status()),
            post("update", _Nothing, lambda _: vehicle.start_update()),
            post("cancel", _Nothing, lambda _: vehicle.commands.cancel_update()),
            post("rollback", _Version, lambda given: vehicle.commands.rollback(given.version)),
            post("put_back", _Batch, lambda given: vehicle.commands.put_back([given.batch])),
        ]
    return found


def _route(method: str, name: str, kind: type[T], perform: Callable[[T], Any], store_name: str | None) -> Route:
    """Bytes go out as a JPEG, and all else as JSON."""

    async def endpoint(request: Request) -> Response:
        if store_name and request.query_params.get("store") != store_name:
            return _json({"error": ANOTHER_STORE}, 409)
        try:
            result = await run_in_threadpool(perform, await _arguments(request, kind))
        except (*SURVIVABLE, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return _json({"error": str(error)}, 400)
        return Response(result, media_type="image/jpeg") if isinstance(result, bytes) else _json(result)

    return Route(f"/api/{name}", endpoint, methods=[method])


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def _arguments(request: Request, kind: type[T]) -> T:
    if request.method != "POST":
        given = {name: value for name, value in request.query_params.items() if name != "store"}
        return msgspec.convert(given, kind, strict=False)
    if int(request.headers.get("content-length", MAX_REQUEST_BYTES + 1)) > MAX_REQUEST_BYTES:
        raise RoadsceneError("a request must state its length, and that is at most 64 KiB")
    return msgspec.json.decode(await request.body() or b"{}", type=kind)
