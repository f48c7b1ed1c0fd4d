"""The node's services. They use standard types, so that the package needs no build of its own messages."""

from collections.abc import Callable

from rcl_interfaces.srv import SetParametersAtomically
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.parameter import Parameter
from std_srvs.srv import SetBool, Trigger

from roadscene.core.settings import from_options
from roadscene.models.schema import CANNOT_TELL
from roadscene.runtime.client import Control, Labelled, RoadsceneError
from roadscene.runtime.messages import LabelRequest

_NOT_ATTRIBUTES = ("origin", "camera", "last_s", "from_time", "to_time")


def add_services(node: Node, control: Control) -> None:
    group = ReentrantCallbackGroup()  # an update takes minutes, and pictures must go on meanwhile

    def label(request: SetParametersAtomically.Request, response: SetParametersAtomically.Response) -> object:
        given = {entry.name: Parameter.from_parameter_msg(entry).value for entry in request.parameters}

        def perform() -> str:
            fields = {"origin": "ros"} | {name: given.pop(name) for name in _NOT_ATTRIBUTES if name in given}
            labels = {name: None if value == CANNOT_TELL else value for name, value in given.items()}
            done = control.send(from_options(LabelRequest, {"labels": labels, **fields}), Labelled)
            return f"label {done.id} is on {done.frames} frames"

        response.result.successful, response.result.reason = _outcome(perform)
        return response

    def park(request: SetBool.Request, response: SetBool.Response) -> object:
        response.success, response.message = _outcome(lambda: control.parked(request.data) or "")
        return response

    def trigger(command: Callable) -> Callable:
        def perform() -> str:
            outcome = command()
            return f"{outcome.outcome}: {outcome.reason}. In use: {outcome.version}"

        def serve(_: Trigger.Request, response: Trigger.Response) -> object:
            response.success, response.message = _outcome(perform)
            return response

        return serve

    node.create_service(SetParametersAtomically, "~/label", label, callback_group=group)
    node.create_service(SetBool, "~/park", park, callback_group=group)
    node.create_service(Trigger, "~/update", trigger(control.update), callback_group=group)
    node.create_service(Trigger, "~/rollback", trigger(control.rollback), callback_group=group)


def _outcome(perform: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, perform()
    except RoadsceneError as error:
        return False, str(error)
