"""Checks of the rig's LeRobot devices. A robot is never connected, because that may move it."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress

from clapboard.devices.lerobot.follower import build_axes
from clapboard.devices.lerobot.proxy import DeviceDescription, DeviceProxy
from clapboard.errors import ClapboardError
from clapboard.interpreter.discovery import find_lerobot_python
from clapboard.interpreter.worker_process import WorkerLostError
from clapboard.rig.devices import LeRobotDevice
from clapboard.rig.model import Rig
from clapboard.station.doctor.arms import check_joint_names
from clapboard.station.doctor.findings import Finding


def check_lerobot_devices(devices: Mapping[str, LeRobotDevice], rig: Rig) -> Iterator[Finding]:
    """Check `devices`, whose nodes are not running, in one worker, since importing LeRobot takes seconds."""
    if not devices:
        return
    descriptions: dict[str, DeviceDescription] = {}
    try:
        with closing(DeviceProxy(find_lerobot_python(rig.lerobot_python))) as proxy:
            for name, device in devices.items():
                try:
                    description = descriptions[name] = proxy.create_device(device)
                    yield from check_joint_names(name, device.topic, description.state_names, rig)
                    yield from _check_cameras(name, device, description, rig)
                    yield _check_device(name, device, description, proxy, rig)
                except ClapboardError as error:
                    yield Finding("device", "error", name, str(error))
                    if isinstance(error, WorkerLostError):
                        return
    except ClapboardError as error:
        yield Finding("device", "error", ", ".join(devices), str(error))
    yield from _check_commands(devices, descriptions)


def _check_device(
    name: str, device: LeRobotDevice, description: DeviceDescription, proxy: DeviceProxy, rig: Rig
) -> Finding:
    """Validate a robot's limits and type, or read a leader or camera once. Raises ClapboardError on failure."""
    type_name = device.config["type"]
    if device.role == "follower":
        build_axes(device, description)
        if rig.robot_type != description.robot_type:
            message = f"LeRobot merges only datasets of one robot type. Write 'robot_type: {description.robot_type}'."
            return Finding("device", "warning", name, message)
        return Finding("device", "ok", name, f"LeRobot accepts this {type_name}. It is connected when it is armed.")
    try:
        proxy.connect()
        proxy.read()
    finally:
        with suppress(ClapboardError):
            proxy.disconnect()
    return Finding("device", "ok", name, f"The {type_name} responds.")


def _check_cameras(name: str, device: LeRobotDevice, description: DeviceDescription, rig: Rig) -> Iterator[Finding]:
    """Yield an error for each feature topic below the device's name that nothing in the rig publishes."""
    topics = [device.topic]
    topics += [device.get_image_topic(name, key, is_depth) for key, is_depth in description.is_depth_by_camera.items()]
    other_topics = {getattr(other, "topic", None) for other in rig.devices.values()}
    for camera in rig.cameras.values():
        if camera.topic.startswith(f"{name}/") and camera.topic not in {*topics, *other_topics}:
            message = f"A feature reads {camera.topic}, which it lacks. Use one of: {', '.join(dict.fromkeys(topics))}."
            yield Finding("content", "error", name, message)


def _check_commands(
    devices: Mapping[str, LeRobotDevice], descriptions: Mapping[str, DeviceDescription]
) -> Iterator[Finding]:
    """Yield an error for each robot whose leader lacks one of its actions."""
    names_by_topic = {devices[name].topic: description.state_names for name, description in descriptions.items()}
    for name, description in descriptions.items():
        leader_names = names_by_topic.get(devices[name].commands or "", description.action_names)
        if missing_names := [action for action in description.action_names if action not in leader_names]:
            message = f"Its leader has no {', '.join(missing_names)}. Use a leader with the same action names."
            yield Finding("content", "error", name, message)
