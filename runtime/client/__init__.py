"""The Python client. It needs only ZeroMQ and the message types."""

from ...core.errors import RoadsceneError
from ..messages import Labelled, Outcome, Scene, Status
from .commands import Control
from .connection import Keys
from .subscriber import AsyncSubscriber, Subscriber

__all__ = [
    "AsyncSubscriber",
    "Control",
    "Keys",
    "Labelled",
    "Outcome",
    "RoadsceneError",
    "Scene",
    "Status",
    "Subscriber",
]
