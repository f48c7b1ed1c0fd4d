"""The Python client. It needs only ZeroMQ and the message types."""

from ...core.errors import RoadsceneError
from ..messages import Deleted, Labelled, Loaded, Outcome, Scene, Status
from .commands import Control
from .connection import Keys
from .subscriber import AsyncSubscriber, Subscriber

__all__ = [
    "AsyncSubscriber",
    "Control",
    "Deleted",
    "Keys",
    "Labelled",
    "Loaded",
    "Outcome",
    "RoadsceneError",
    "Scene",
    "Status",
    "Subscriber",
]
