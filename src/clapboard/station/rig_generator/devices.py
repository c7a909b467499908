"""Generates a rig from the live graph, and adds connected devices for the features that the graph lacks."""

import os
from typing import Any

from clapboard.common.names import ACTION, STATE
from clapboard.devices.arms.models import ARM_MODELS, GRIPPER_JOINT
from clapboard.devices.discovery import (
    DEFAULT_SYSTEM_PATHS,
    DeviceInfo,
    SystemPaths,
    find_cameras,
    find_pedals,
    find_serial_ports,
)
from clapboard.errors import ClapboardError
from clapboard.rig.devices import DEFAULT_ARM_JOINTS
from clapboard.rig.features import is_camera_key
from clapboard.station.graph_snapshot import GraphSnapshot
from clapboard.station.rig_generator.arms import DetectedArm, detect_arms
from clapboard.station.rig_generator.generator import DEFAULT_FPS, generate_rig
from clapboard.station.rig_generator.yaml_writer import GeneratedRig, RigEntry

NO_PERMISSION_COMMENT = "You have no permission to open it: `clapboard doctor` gives the fix."
GUESSED_ROLE_COMMENT = (
    "WHICH ARM LEADS IS A GUESS, since no calibration file matches. Unplug one arm to see which port disappears, "
    "correct the ports, then run `clapboard calibrate arm`."
)
# Converts a fraction of a joint's range to LeRobot's percent.
PERCENT_SCALE = {"scale": 100}


def generate_live_rig(snapshot: GraphSnapshot, system_paths: SystemPaths = DEFAULT_SYSTEM_PATHS) -> GeneratedRig:
    """Return a rig for the topics in `snapshot` and the devices under `system_paths`. Raises if it has no feature."""
    origin = f"the live graph on ROS domain {os.environ.get('ROS_DOMAIN_ID') or 0}"
    topics, graph_error = list(snapshot.samples.values()), ""
    try:
        rig = generate_rig(topics, origin, is_live=True)
    except ClapboardError as error:
        graph_error = str(error) if any(map(len, topics)) else f"Nothing is published in {origin}."
        rig = GeneratedRig(["Generated from the connected devices. Names are heuristic: review them."], DEFAULT_FPS)
    cameras = find_cameras(system_paths)
    if any(map(is_camera_key, rig.features)):
        rig.header_comments += [
            f"{camera.path} ({camera.name}) is not used, since a running driver may have it open." for camera in cameras
        ]
    else:
        _add_cameras(rig, cameras)
    if STATE not in rig.features:
        _add_arms(rig, detect_arms(find_serial_ports(system_paths), rig.header_comments))
    if not rig.features:
        # The first header comment only names the origin. The others explain why each port was not used.
        lines = [graph_error, "No camera or servo arm is connected either.", *rig.header_comments[1:]]
        raise ClapboardError("\n".join([*lines, "Start the robot's drivers, connect its devices, or give a bag."]))
    _add_pedals(rig, find_pedals(system_paths))
    return rig


def _format_device_comment(device: DeviceInfo, *remarks: str) -> str:
    """Return the rig file's comment for `device`: its name, `remarks`, and advice if it cannot be opened."""
    sentences = [f"{device.name}.", *remarks]
    if not device.is_accessible:
        sentences.append(NO_PERMISSION_COMMENT)
    return " ".join(sentences)


def _add_cameras(rig: GeneratedRig, cameras: list[DeviceInfo]) -> None:
    """Add a device and a feature for each of `cameras`, before the rig's other features."""
    features = {}
    for number, camera in enumerate(cameras, 1):
        name = f"camera_{number}"
        topic = f"{name}/image_raw/compressed"
        settings = {"type": "camera", "path": str(camera.path), "topic": topic}
        rig.devices[name] = RigEntry(settings, [_format_device_comment(camera)])
        comment = f"{camera.name}: rename it after its view."
        if number == 1:
            comment += " The first camera is the lead camera: put a fixed one first."
        features[f"observation.images.{name}"] = [RigEntry({"topic": topic}, [comment])]
    rig.features = features | rig.features


def _add_pedals(rig: GeneratedRig, pedals: list[DeviceInfo]) -> None:
    usage = "A tap starts or stops a take, and a hold discards it. For three pedals, see docs/guide/devices.md."
    for number, pedal in enumerate(pedals, 1):
        name = "pedal" if len(pedals) == 1 and "pedal" not in rig.devices else f"pedal_{number}"
        rig.devices[name] = RigEntry({"type": "pedal", "path": str(pedal.path)}, [_format_device_comment(pedal, usage)])


def _add_arms(rig: GeneratedRig, arms: list[DetectedArm]) -> None:
    """Add each follower with a leader of the same model. If there is no such pair, add the leaders as hand-guided."""
    unpaired_leaders = [arm for arm in arms if arm.role == "leader"]
    pairs: list[tuple[DetectedArm, DetectedArm]] = []
    for follower in (arm for arm in arms if arm.role == "follower"):
        if leader := next((arm for arm in unpaired_leaders if arm.model == follower.model), None):
            unpaired_leaders.remove(leader)
            pairs.append((follower, leader))
        else:
            rig.header_comments.append(f"The follower on {follower.port} is not used, since no leader is connected.")
    if pairs:
        for arm in unpaired_leaders:
            rig.header_comments.append(f"The arm on {arm.port} is not used, since it has no follower.")
        first_follower, _ = pairs[0]
        robot_type = f"{ARM_MODELS[first_follower.model].family}_follower"
        rig.robot_type = f"bi_{robot_type}" if len(pairs) == 2 else robot_type
        rig.features |= {STATE: [], ACTION: []}
        for prefix, (follower, leader) in zip(_generate_arm_prefixes(len(pairs)), pairs, strict=True):
            rig.features[ACTION] += _add_arm_device(rig, leader, prefix)
            rig.features[STATE] += _add_arm_device(rig, follower, prefix)
    elif unpaired_leaders:
        rig.features[STATE] = []
        for prefix, arm in zip(_generate_arm_prefixes(len(unpaired_leaders)), unpaired_leaders, strict=True):
            rig.features[STATE] += _add_arm_device(rig, arm, prefix)
        comment = "No follower was found, so the arm is guided by hand, and each row's action is the next row's state."
        rig.features.setdefault(ACTION, [RigEntry({"from": "next_state"}, [comment])])


def _generate_arm_prefixes(arm_count: int) -> list[str]:
    """Return the prefix for the names of each of `arm_count` arms or pairs of arms."""
    if arm_count == 1:
        return [""]
    if arm_count == 2:
        return ["left_", "right_"]
    return [f"arm{number}_" for number in range(1, arm_count + 1)]


def _add_arm_device(rig: GeneratedRig, arm: DetectedArm, prefix: str) -> list[RigEntry]:
    """Add the device for `arm`, and return sources for its joints in the names and units of lerobot-record."""
    topic = f"{prefix}{arm.role}/joint_states"
    settings: dict[str, Any] = {
        "type": "arm",
        "model": arm.model,
        "role": arm.role,
        "port": str(arm.port),
        "topic": topic,
    }
    if arm.role == "follower":
        settings["commands"] = f"{prefix}leader/joint_states"
    if arm.calibration_id:
        settings["id"] = arm.calibration_id
    if arm.joints != DEFAULT_ARM_JOINTS:
        settings["joints"] = arm.joints
    comments = []
    if not arm.calibration_id and arm.model != "gello":
        comments.append(GUESSED_ROLE_COMMENT)
    if prefix:
        comments.append("The sides, and the pairing of leaders with followers, are guesses.")
    rig.devices[f"{prefix}{arm.role}"] = RigEntry(settings, comments)

    body_joints = [joint for joint in arm.joints if joint != GRIPPER_JOINT]
    body_conversion = {"convert": "rad_to_deg"} if ARM_MODELS[arm.model].joint_unit == "angle" else PERCENT_SCALE
    return [
        RigEntry(
            {"topic": topic, "joints": joints, "names": [f"{prefix}{joint}.pos" for joint in joints], **conversion}
        )
        for joints, conversion in ((body_joints, body_conversion), ([GRIPPER_JOINT], PERCENT_SCALE))
        if joints
    ]
