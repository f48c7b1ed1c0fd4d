"""What the ROS 2 node adds to a 720p frame: `build/ros-stack/bin/python benchmarks/ros_node.py`, after .ci/ros-stack.

That is its own work on the image, and one message for each of the starter's attributes. rclpy's own conversion of the
incoming message, which any Python subscriber pays, is timed apart. Run it under `unshare --net` to keep it off the LAN.
"""

import array
import sys
from types import SimpleNamespace

import numpy as np
import rclpy
import rig
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import Image
from vision_msgs.msg import Classification

from roadscene.engines.timing import timed
from roadscene.models.manifest import ModelFolder
from roadscene.runtime.messages import Reading

sys.path.insert(0, str(rig.HERE.parent / "ros"))
from roadscene_ros import messages
from roadscene_ros.node import SceneNode

if __name__ == "__main__":
    rclpy.init()
    node, attributes = rclpy.create_node("timing"), ModelFolder.named("starter").schema.attributes
    publishers = {("front", name): node.create_publisher(Classification, name, 10) for name in attributes}
    listeners = [node.create_subscription(Classification, name, lambda _: None, 10) for name in attributes]
    frame = SimpleNamespace(camera="front", attributes=dict.fromkeys(attributes, Reading("clear", 0.9)))
    stand_in = SimpleNamespace(_publishers_by_topic=publishers)
    for encoding, channels in (("bgr8", 3), ("rgb8", 3), ("yuv422", 2), ("bayer_rggb8", 1)):
        pixels = array.array("B", np.random.default_rng(0).bytes(720 * 1280 * channels))
        image = Image(height=720, width=1280, step=1280 * channels, encoding=encoding, data=pixels)
        serialized = serialize_message(image)

        def own_work(image: Image = image) -> None:
            messages.picture_of(image)
            SceneNode.publish(stand_in, frame, image.header)

        figures = {"node_ms": np.median(timed(own_work, 200))}
        figures["rclpy_ms"] = np.median(timed(lambda given=serialized: deserialize_message(given, Image), 200))
        rig.record("ros_node", encoding, {name: float(value) for name, value in figures.items()})
