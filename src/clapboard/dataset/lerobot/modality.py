"""Builds GR00T's meta/modality.json, which names slices of the state and the action."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.column_names import iter_pose_columns
from clapboard.dataset.lerobot.layout import get_camera_name
from clapboard.dataset.model import DatasetSpec
from clapboard.rig.naming import find_side, is_gripper_name

# The rotation forms that GR00T reads as an end-effector pose, and the name of each in its `ActionFormat`.
POSE_FORMATS = {"rotation_vector": "XYZ_ROTVEC", "rot6d_rows": "XYZ_ROT6D"}


def build_modality(spec: DatasetSpec) -> dict[str, Any]:
    """Return the content of modality.json for `spec`. Depth cameras are omitted."""
    modality: dict[str, Any] = {
        section: _build_slices(spec.columns[key].names or (key,))
        for section, key in (("state", STATE), ("action", ACTION))
        if key in spec.columns
    }
    modality["video"] = {
        get_camera_name(key): {"original_key": key} for key, shape in spec.cameras.items() if not shape.depth
    }
    modality["annotation"] = {"human.task_description": {"original_key": "task_index"}}
    return modality


def _build_slices(joint_names: Sequence[str]) -> dict[str, dict[str, int]]:
    """Return one slice per pose, and per run of other joints of the same body part.

    A part's later slices get their start as a suffix.
    """
    # A pose's first column tells two adjacent poses apart.
    parts: list[tuple[str, int | None]] = [(_infer_body_part(name), None) for name in joint_names]
    for pose in iter_pose_columns(joint_names):
        if pose.rotation in POSE_FORMATS:
            side = find_side(joint_names[pose.start])
            parts[pose.start : pose.stop] = [(f"{side}_eef" if side else "eef", pose.start)] * (pose.stop - pose.start)
    slices: dict[str, dict[str, int]] = {}
    start = 0
    for (body_part, _), joints in groupby(parts):
        end = start + len(list(joints))
        slices[f"{body_part}_{start}" if body_part in slices else body_part] = {"start": start, "end": end}
        start = end
    return slices


def _infer_body_part(joint_name: str) -> str:
    """Return "single_arm" or "gripper", or "left_arm", "right_gripper" and so on if `joint_name` has a side."""
    side = find_side(joint_name)
    if is_gripper_name(joint_name):
        return f"{side}_gripper" if side else "gripper"
    return f"{side or 'single'}_arm"
