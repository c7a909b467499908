"""Formats the modality configuration of GR00T N1.7, which says how to read each slice of meta/modality.json."""

import shlex
from collections.abc import Collection

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.column_names import is_rate_name, iter_pose_columns
from clapboard.dataset.lerobot.modality import POSE_FORMATS, build_modality
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.training.relative_actions import find_wrapping_columns
from clapboard.rig.naming import is_gripper_name, strip_position_suffix

CONFIG_FILE = "groot_config.py"
CONFIG_TEMPLATE = """\
from gr00t.configs.data.embodiment_configs import register_modality_config
from gr00t.data.embodiment_tags import EmbodimentTag
from gr00t.data.types import ActionConfig, ActionFormat, ActionRepresentation, ActionType, ModalityConfig

config = {{
    "video": ModalityConfig(delta_indices=[0], modality_keys={video!r}),
    "state": ModalityConfig(delta_indices=[0], modality_keys={state!r}),
    "action": ModalityConfig(delta_indices=list(range(16)), modality_keys={action!r}, action_configs=[
{action_configs}
    ]),
    "language": ModalityConfig(delta_indices=[0], modality_keys=["annotation.human.task_description"]),
}}
register_modality_config(config, embodiment_tag=EmbodimentTag.NEW_EMBODIMENT)"""


def format_groot_config(spec: DatasetSpec, wrapping_names: Collection[str] = ()) -> str:
    """Return the Python source of the modality configuration for a dataset with a state and an action.

    A slice of joints stays absolute if one of them is in `wrapping_names`.
    """
    modality = build_modality(spec)
    state_slices, action_slices = (
        {part: names[bounds["start"] : bounds["end"]] for part, bounds in modality[section].items()}
        for section, names in (("state", _list_joint_names(spec, STATE)), ("action", _list_joint_names(spec, ACTION)))
    )
    wrapping_joints = set(map(strip_position_suffix, wrapping_names))
    action_configs = [
        _format_action_config(names, state_slices.get(part), wrapping_joints) for part, names in action_slices.items()
    ]
    return CONFIG_TEMPLATE.format(
        **{section: list(modality[section]) for section in ("video", "state", "action")},
        action_configs="\n".join(f"        {config}," for config in action_configs),
    )


def _list_joint_names(spec: DatasetSpec, key: str) -> list[str]:
    return [strip_position_suffix(name) for name in spec.columns[key].names or (key,)]


def _format_action_config(names: list[str], state_names: list[str] | None, wrapping_joints: set[str]) -> str:
    """Return the `ActionConfig` of the slice with the columns `names`, whose state slice has `state_names`.

    GR00T subtracts joints, and composes the poses of `POSE_FORMATS`. Every other slice stays absolute.
    """
    poses = list(iter_pose_columns(names))
    pose_format = POSE_FORMATS.get(poses[0].rotation) if poses else None
    is_joint_space = not poses and not any(
        is_gripper_name(name) or is_rate_name(name) or name in wrapping_joints for name in names
    )
    representation = "RELATIVE" if names == state_names and (pose_format or is_joint_space) else "ABSOLUTE"
    return (
        f"ActionConfig(ActionRepresentation.{representation}, ActionType.{'EEF' if pose_format else 'NON_EEF'}, "
        f"ActionFormat.{pose_format or 'DEFAULT'})"
    )


def format_groot_instructions(dataset: Dataset) -> str:
    """Return the configuration for the training `dataset`, and the command that trains with it."""
    command = [
        *("uv", "run", "python", "gr00t/experiment/launch_finetune.py"),
        *("--base-model-path", "nvidia/GR00T-N1.7-3B", "--dataset-path", str(dataset.directory.absolute())),
        *("--embodiment-tag", "NEW_EMBODIMENT", "--modality-config-path", CONFIG_FILE, "--output-dir", "checkpoints"),
    ]
    header = f"# Save this as {CONFIG_FILE} in the Isaac-GR00T directory:"
    return "\n".join(
        [header, format_groot_config(dataset.spec, find_wrapping_columns(dataset)), "# Then run:", shlex.join(command)]
    )


def format_groot_server_command() -> str:
    """Return the command that serves a checkpoint of the training run of `format_groot_instructions`."""
    return (
        "uv run python gr00t/eval/run_gr00t_server.py --model-path checkpoints/checkpoint-STEP "
        "--embodiment-tag NEW_EMBODIMENT --host 127.0.0.1"
    )
