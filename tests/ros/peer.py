"""The rest of a vehicle: Cyclone DDS plays the cameras and hears the node, and rclpy calls its services.

It starts the node, and prints what it saw as JSON. test_node.py runs it where there is only loopback.
"""

import json
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import cv2
import rclpy
from cyclonedds.domain import DomainParticipant
from cyclonedds.idl import IdlStruct
from cyclonedds.idl.types import byte, float64, int32, sequence, uint8, uint32
from cyclonedds.pub import DataWriter
from cyclonedds.qos import Policy, Qos
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.parameter import Parameter
from std_srvs.srv import SetBool, Trigger

from roadscene.runtime.client import Subscriber

PATIENCE_S = 120


@dataclass
class Header(IdlStruct, typename="std_msgs::msg::dds_::Header_"):
    sec: int32
    nanosec: uint32
    frame_id: str


@dataclass
class Image(IdlStruct, typename="sensor_msgs::msg::dds_::Image_"):
    header: Header
    height: uint32
    width: uint32
    encoding: str
    is_bigendian: uint8
    step: uint32
    data: sequence[uint8]


@dataclass
class CompressedImage(IdlStruct, typename="sensor_msgs::msg::dds_::CompressedImage_"):
    header: Header
    format: str
    data: sequence[uint8]


@dataclass
class Hypothesis(IdlStruct, typename="vision_msgs::msg::dds_::ObjectHypothesis_"):
    class_id: str
    score: float64


@dataclass
class Classification(IdlStruct, typename="vision_msgs::msg::dds_::Classification_"):
    header: Header
    results: sequence[Hypothesis]


@dataclass
class KeyValue(IdlStruct, typename="diagnostic_msgs::msg::dds_::KeyValue_"):
    key: str
    value: str


@dataclass
class DiagnosticStatus(IdlStruct, typename="diagnostic_msgs::msg::dds_::DiagnosticStatus_"):
    level: byte
    name: str
    message: str
    hardware_id: str
    values: sequence[KeyValue]


@dataclass
class DiagnosticArray(IdlStruct, typename="diagnostic_msgs::msg::dds_::DiagnosticArray_"):
    header: Header
    status: sequence[DiagnosticStatus]


class Vehicle:
    def __init__(self, pictures, node):
        self.pictures, self.node, self.count, self.encoding = pictures, node, 0, "rgb8"
        self.participant, sensor_data = DomainParticipant(), Qos(Policy.Reliability.BestEffort)
        self.front = DataWriter(self.participant, Topic(self.participant, "rt/front/image_raw", Image), sensor_data)
        rear = Topic(self.participant, "rt/rear/image_raw/compressed", CompressedImage)
        self.rear = DataWriter(self.participant, rear, sensor_data)

    def reader(self, topic, kind):
        return DataReader(self.participant, Topic(self.participant, f"rt/{topic}", kind))

    def film(self):
        self.count += 1
        red, blue = (cv2.imread(str(self.pictures / f"{road}{self.count % 8}.png")) for road in ("red", "blue"))
        padded = cv2.copyMakeBorder(red[..., ::-1], 0, 0, 0, 2, cv2.BORDER_CONSTANT)
        size = (*red.shape[:2], self.encoding, 0, padded.strides[0])
        self.front.write(Image(Header(1_700_000_000, self.count, "front_lens"), *size, padded.tobytes()))
        jpeg = cv2.imencode(".jpg", blue)[1].tobytes()
        self.rear.write(CompressedImage(Header(1_700_000_000, self.count, "rear_lens"), "jpeg", jpeg))

    def film_until(self, found):
        deadline = time.monotonic() + PATIENCE_S
        while not (result := found()):
            assert time.monotonic() < deadline and self.node.poll() is None, "the node did not answer"
            self.film()
            time.sleep(0.03)
        return result

    def hear(self, reader, wanted):
        return self.film_until(lambda: next((m for m in reader.take(10) if hasattr(m, "header") and wanted(m)), None))

    def call(self, caller, kind, name, **fields):
        client = caller.create_client(kind, f"/roadscene/{name}")
        self.film_until(client.service_is_ready)
        future = client.call_async(kind.Request(**fields))
        self.film_until(lambda: rclpy.spin_once(caller, timeout_sec=0) or future.done())
        return future.result()


def main(model, folder):
    parameters = {"model": model, "state": f"{folder}/state", "publish": f"ipc://{folder}/labels"}
    parameters["cameras"] = "[/front/image_raw, back=/rear/image_raw/compressed]"
    options = [word for name, value in parameters.items() for word in ("-p", f"{name}:={value}")]
    node = subprocess.Popen([sys.executable, "-m", "roadscene_ros.node", "--ros-args", *options])
    try:
        vehicle, seen = Vehicle(Path(folder), node), {}
        for camera in ("front", "back"):
            heard = vehicle.hear(vehicle.reader(f"roadscene/{camera}/road", Classification), lambda m: m.results)
            seen[camera] = [heard.results[0].class_id, heard.header.frame_id, heard.header.sec]
            assert 0 < heard.header.nanosec <= vehicle.count
        with Subscriber(parameters["publish"]) as subscriber:
            scene = vehicle.film_until(lambda: (s := subscriber.latest("road", wait_s=0)) and s.valid and s)
            seen["zeromq"] = [scene.label, scene.stamp_ns // 10**9]

        rclpy.init()
        caller = rclpy.create_node("caller")
        for name, road in (("label", "red"), ("bad label", "pink")):
            given = [Parameter(key, value=value).to_parameter_msg() for key, value in (("road", road), ("last_s", 60))]
            result = vehicle.call(caller, SetParametersAtomically, "label", parameters=given).result
            seen[name] = [result.successful, result.reason]
        for name, kind, fields in (
            ("park", SetBool, {"data": True}),
            ("update", Trigger, {}),
            ("rollback", Trigger, {}),
        ):
            response = vehicle.call(caller, kind, name, **fields)
            seen[name] = [response.success, response.message]

        vehicle.encoding = "16UC1"
        report = vehicle.hear(vehicle.reader("diagnostics", DiagnosticArray), lambda m: m.status[1].level == 2)
        seen["diagnostics"] = {status.name: status.message for status in report.status}
        node.send_signal(signal.SIGINT)
        seen["exit"] = node.wait(20)
        print(json.dumps(seen))
    finally:
        node.kill()


main(*sys.argv[1:])
