"""The names of Clapboard's own topics and services.

All but `DIAGNOSTICS_TOPIC` are relative. They resolve in the station's ROS namespace, so stations that share a network
do not receive each other's marks or status messages.
"""

import re

# diagnostic_msgs/DiagnosticArray, shared by all stations.
DIAGNOSTICS_TOPIC = "/diagnostics"
# std_msgs/String: a `Mark` as JSON.
MARKS_TOPIC = "clapboard/marks"
# std_msgs/String: a `RecorderStatus` as JSON.
RECORDER_STATUS_TOPIC = "clapboard/recorder"
# std_msgs/String: a `FollowerStatus` as JSON.
FOLLOWER_STATUS_TOPIC = "clapboard/followers"
# std_msgs/String: a `ControlState` as JSON.
CONTROL_TOPIC = "clapboard/control"
# std_msgs/Empty: a request to switch control between the policy and the operator.
HANDOVER_TOPIC = "clapboard/handover"
# std_msgs/String: a `CheckpointState` as JSON.
CHECKPOINT_TOPIC = "clapboard/policy/checkpoint"
# std_msgs/String: a `PlanMessage` as JSON.
POLICY_PLAN_TOPIC = "clapboard/policy/plan"
# sensor_msgs/JointState: the action that is due at its stamp, in the dataset's names and units. frame_id is the control
# epoch.
POLICY_ACTION_TOPIC = "clapboard/policy/action"
# The prefix and a follower's device name form the name of its std_srvs/SetBool arming service.
ARM_SERVICE_PREFIX = "clapboard/arm/"
# A rollout's arbiter offers an arming service too, under this name.
ARBITER_NAME = "policy"


def get_operator_topic(command_topic: str) -> str:
    """Return the topic that the operator's device publishes on during a rollout, in place of `command_topic`."""
    return f"{command_topic}/operator"


def get_diagnostic_name(namespace: str, device_name: str) -> str:
    """Return a device's `DiagnosticStatus.name`, which includes `namespace` because all stations share the topic."""
    return f"{namespace.rstrip('/')}/clapboard/{device_name}"


def get_camera_info_topic(image_topic: str) -> str:
    """Return the CameraInfo topic that belongs to `image_topic`.

    The result is `cam/camera_info` for each of `cam/image_raw`, `cam/image_raw/compressed` and `cam/compressed`.
    """
    return re.sub(r"(/image\w*)?(/compressed)?$", "", image_topic) + "/camera_info"
