"""What each policy requires of a dataset, and the command that trains it."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.layout import get_camera_name
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.splits import select_last_episodes_per_task
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.naming import infer_camera_role

ENVIRONMENT_STATE = "observation.environment_state"
EVALUATION_INTERVAL_STEPS = 1000
# The Hub limits a repository name to 96 characters.
MAX_REPO_NAME_LENGTH = 80


class CameraSlots(NamedTuple):
    """The names of a pretrained model's camera inputs."""

    scene: str
    left_wrist: str
    right_wrist: str


@dataclass(frozen=True)
class PolicyRequirements:
    """The constraints that one policy places on a dataset."""

    # The Hub name of the pretrained model that training starts from.
    checkpoint: str | None = None
    # None if the policy takes any cameras under the dataset's own names.
    cameras: CameraSlots | None = None
    # The limit on the width of both the state and the action.
    max_dimensions: int | None = None
    requires_equal_image_sizes: bool = False
    # The number of rows at the end of each episode at which no training sample starts.
    dropped_row_count: int = 0
    # A trainer that reads LeRobot v2.1 and uses every episode of a dataset needs one dataset for each split.
    requires_split_datasets: bool = False
    requires_camera: bool = False
    supports_relative_actions: bool = False


PI_CAMERAS = CameraSlots("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
# The keys of openpi's AlohaInputs, which maps them to PI_CAMERAS.
OPENPI_CAMERAS = CameraSlots("cam_high", "cam_left_wrist", "cam_right_wrist")
SMOLVLA_CAMERAS = CameraSlots("camera1", "camera2", "camera3")
POLICIES = {
    "act": PolicyRequirements(),
    "diffusion": PolicyRequirements(requires_equal_image_sizes=True, dropped_row_count=7),
    "smolvla": PolicyRequirements("lerobot/smolvla_base", SMOLVLA_CAMERAS, max_dimensions=32),
    "pi0": PolicyRequirements("lerobot/pi0_base", PI_CAMERAS, max_dimensions=32, supports_relative_actions=True),
    "pi05": PolicyRequirements("lerobot/pi05_base", PI_CAMERAS, max_dimensions=32, supports_relative_actions=True),
    "openpi": PolicyRequirements(cameras=OPENPI_CAMERAS, max_dimensions=32, requires_split_datasets=True),
    "groot": PolicyRequirements(dropped_row_count=15, requires_split_datasets=True, requires_camera=True),
}


def get_policy_requirements(policy_name: str) -> PolicyRequirements:
    """Return the requirements of `policy_name`. Raises ClapboardError if it is not in `POLICIES`."""
    if policy_name not in POLICIES:
        raise ClapboardError(
            f"'{policy_name}' is not a known policy.", advice=format_choices(policy_name, POLICIES, "policies")
        )
    return POLICIES[policy_name]


def validate_policy_compatibility(policy_name: str, spec: DatasetSpec, training_lengths: Sequence[int] = ()) -> None:
    """Raise ClapboardError if the policy cannot train on the dataset. No image is read, so it runs before encoding."""
    if incompatibilities := list_policy_incompatibilities(policy_name, spec, training_lengths):
        raise ClapboardError("\n  ".join([f"{policy_name} cannot train on this dataset:", *incompatibilities]))


def list_policy_incompatibilities(
    policy_name: str, spec: DatasetSpec, training_lengths: Sequence[int] = ()
) -> list[str]:
    """Return a message, with its fix, for each requirement of the policy that the dataset does not meet.

    `training_lengths` has the row count of each training episode. If it is empty, lengths are not checked.
    """
    policy = get_policy_requirements(policy_name)
    messages = []
    for key in (ACTION, STATE):
        if key not in spec.columns:
            messages.append(f"It needs the feature '{key}'. Add it to the rig.")
        elif spec.columns[key].width == 1 and not policy.requires_split_datasets:
            messages.append(f"{key} has one value, which LeRobot loads as a scalar. Give it at least two in the rig.")
        elif policy.max_dimensions and spec.columns[key].width > policy.max_dimensions:
            messages.append(
                f"{key} has {spec.columns[key].width} values, and it takes {policy.max_dimensions}. "
                f"Choose some with --joints from: {', '.join(spec.columns[key].names or ())}."
            )
    if depth_cameras := [key for key, shape in spec.cameras.items() if shape.depth]:
        messages.append(f"It cannot read depth ({', '.join(depth_cameras)}). Export without --depth.")
    color_cameras = {key: shape for key, shape in spec.cameras.items() if not shape.depth}
    if not color_cameras and (policy.cameras or policy.requires_camera):
        messages.append("It needs a camera. Add one to the rig.")
    elif not color_cameras and ENVIRONMENT_STATE not in spec.columns:
        messages.append(f"It needs a camera or {ENVIRONMENT_STATE}. Add one to the rig.")
    if policy.cameras and len(color_cameras) > len(policy.cameras):
        messages.append(
            f"It takes {len(policy.cameras)} cameras, and would ignore the rest of {', '.join(color_cameras)}. "
            "Export with a --rig that has fewer."
        )
    if policy.requires_equal_image_sizes and len(set(color_cameras.values())) > 1:
        sizes = ", ".join(f"{key} is {shape.width}x{shape.height}" for key, shape in color_cameras.items())
        messages.append(f"It needs cameras of one size, and {sizes}. Give them the same `resize` in the rig.")
    if training_lengths and max(training_lengths) <= policy.dropped_row_count:
        messages.append(f"It needs episodes of more than {policy.dropped_row_count} rows. Record longer takes.")
    return messages


def assign_camera_slots(policy_name: str, spec: DatasetSpec) -> dict[str, str]:
    """Map each color camera's feature key to a camera input of the policy's pretrained model.

    A camera that has an input's name gets that input. The others get the input for their role (scene, left wrist or
    right wrist) if it is unused, and otherwise any unused one. The result is empty if the policy has no fixed inputs.
    """
    slots = get_policy_requirements(policy_name).cameras
    if slots is None:
        return {}
    keys = [key for key, shape in spec.cameras.items() if not shape.depth]
    assignments = {key: get_camera_name(key) for key in keys if get_camera_name(key) in slots}
    for key in keys:
        role = infer_camera_role(key)
        wrist_slot = slots.right_wrist if role.side == "right" else slots.left_wrist
        preferred_slot = wrist_slot if role.is_on_wrist else slots.scene
        if key not in assignments and preferred_slot not in assignments.values():
            assignments[key] = preferred_slot
    unused_slots = [slot for slot in slots if slot not in assignments.values()]
    assignments |= zip([key for key in keys if key not in assignments], unused_slots, strict=False)
    return {key: assignments[key] for key in keys if key in assignments}


def format_training_command(
    policy_name: str,
    dataset_directory: Path,
    spec: DatasetSpec,
    tasks: Sequence[str] = (),
    held_out: Sequence[bool] = (),
    validation_fraction: float = 0,
    policy_options: Sequence[str] = (),
) -> str:
    """Return a `lerobot-train` shell command that trains on the training episodes only, and uploads nothing.

    `tasks` and `held_out` have one entry per episode. `validation_fraction` is the one that made the split.
    `policy_options` are further arguments of the command.
    """
    policy = get_policy_requirements(policy_name)
    arguments = [
        "lerobot-train",
        f"--dataset.repo_id={build_local_repo_id(dataset_directory)}",
        f"--dataset.root={dataset_directory}",
        *_build_split_options(tasks, held_out, validation_fraction),
        f"--policy.path={policy.checkpoint}" if policy.checkpoint else f"--policy.type={policy_name}",
        *policy_options,
    ]
    model_keys = {key: f"observation.images.{slot}" for key, slot in assign_camera_slots(policy_name, spec).items()}
    if rename_map := {key: model_key for key, model_key in model_keys.items() if key != model_key}:
        arguments.append(f"--rename_map={json.dumps(rename_map)}")
    return shlex.join([*arguments, "--policy.push_to_hub=false", "--trackio.enable=false"])


def build_local_repo_id(dataset_directory: Path) -> str:
    """Return "local/<directory name>". LeRobot requires a Hub-style name even for a local dataset."""
    name = re.sub("[^A-Za-z0-9]+", "_", dataset_directory.resolve().name)[:MAX_REPO_NAME_LENGTH].strip("_")
    return f"local/{name or 'dataset'}"


def _build_split_options(tasks: Sequence[str], held_out: Sequence[bool], validation_fraction: float) -> list[str]:
    """Return the `lerobot-train` options that keep the held-out episodes out of training."""
    held_out_indices = [index for index, is_held_out in enumerate(held_out) if is_held_out]
    if not held_out_indices:
        return []
    if select_last_episodes_per_task(tasks, validation_fraction) == set(held_out_indices):
        return [f"--dataset.eval_split={validation_fraction}", f"--eval_steps={EVALUATION_INTERVAL_STEPS}"]
    return [f"--dataset.exclude_episodes={json.dumps(held_out_indices, separators=(',', ':'))}"]
