"""The node: the whole daemon, with image topics as its cameras."""

import logging
import sys
from contextlib import ExitStack, suppress
from functools import partial

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.executors import ExternalShutdownException, MultiThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Classification

from roadscene.core.errors import RoadsceneError
from roadscene.data.recordings.names import camera_name
from roadscene.models.schema import canonical
from roadscene.runtime.embedded import EmbeddedDaemon
from roadscene.runtime.messages import Frame

from . import messages
from .services import add_services

DAEMON_PARAMETERS = {"config": "", "model": "", "state": "", "publish": "", "backend": "", "rate": 0.0}
_SPARE_THREADS = 4  # beside one for each camera


class SceneNode(Node):
    def __init__(self, stack: ExitStack) -> None:
        super().__init__("roadscene")
        self.topics = topics_by_camera(self.declare_parameter("cameras", ["front=image_raw"]).value)
        given = {
            name: self.declare_parameter(name, default).value or None for name, default in DAEMON_PARAMETERS.items()
        }
        is_reliable = self.declare_parameter("reliable", False).value
        self._publishers_by_topic: dict[tuple[str, str], object] = {}
        self._unreadable: dict[str, str] = {}
        self.daemon = stack.enter_context(EmbeddedDaemon(list(self.topics), on_frame=self.publish, **given))

        reliability = ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
        newest_only = QoSProfile(depth=1, reliability=reliability, durability=DurabilityPolicy.VOLATILE)
        for camera, topic in self.topics.items():
            kind = CompressedImage if topic.endswith("/compressed") else Image
            group = MutuallyExclusiveCallbackGroup()
            self.create_subscription(kind, topic, partial(self.receive, camera), newest_only, callback_group=group)
        self._add_publishers()
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_timer(1.0, self._publish_diagnostics)
        add_services(self, self.daemon.control)

    def _add_publishers(self) -> None:
        """A model that is loaded later may bring more attributes."""
        for camera in self.topics:
            for attribute in self.daemon.schema.attributes:
                if (camera, attribute) not in self._publishers_by_topic:
                    topic = f"~/{_token(camera)}/{_token(attribute)}"
                    self._publishers_by_topic[camera, attribute] = self.create_publisher(Classification, topic, 10)

    def receive(self, camera: str, message: Image | CompressedImage) -> None:
        def picture() -> object:
            image = messages.picture_of(message)
            self._unreadable.pop(camera, None)
            return image

        try:
            self.daemon.push(camera, picture, messages.stamp_ns_of(message.header), message.header)
        except RoadsceneError as error:
            self._unreadable[camera] = f"{self.topics[camera]}: {error}"

    def publish(self, frame: Frame, header: object) -> None:
        """On the daemon's thread. While a camera is silent there is no image, and so the header has the time alone."""
        for attribute, reading in frame.attributes.items():
            publisher = self._publishers_by_topic.get((frame.camera, attribute))
            if publisher is not None and rclpy.ok():
                header = header or Header(stamp=self.get_clock().now().to_msg())
                publisher.publish(messages.classification(header, reading))

    def _publish_diagnostics(self) -> None:
        self.daemon.raise_if_failed()
        self._add_publishers()
        entries = messages.diagnostics(self.get_name(), self.daemon.status(), self._unreadable)
        self._diagnostics.publish(
            DiagnosticArray(header=Header(stamp=self.get_clock().now().to_msg()), status=list(entries))
        )


def topics_by_camera(entries: list[str]) -> dict[str, str]:
    topics: dict[str, str] = {}
    for entry in entries:
        name, _, topic = (part.strip() for part in entry.rpartition("="))
        name = canonical(name) or camera_name(topic, topics)
        if name in topics:
            raise RoadsceneError(f"two cameras are named {name!r}; name each, as in `rear=/rear/image_raw`")
        topics[name] = topic
    return topics


def _token(name: str) -> str:
    """No part of a topic's name may begin with a digit."""
    return f"n{name}" if name[0].isdigit() else name


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("roadscene").setLevel(logging.INFO)
    rclpy.init()
    try:
        with ExitStack() as stack, suppress(KeyboardInterrupt, ExternalShutdownException):
            node = SceneNode(stack)
            rclpy.spin(node, MultiThreadedExecutor(len(node.topics) + _SPARE_THREADS))
    except RoadsceneError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
