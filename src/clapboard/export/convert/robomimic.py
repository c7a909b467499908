"""The HDF5 layout of robomimic, which LIBERO, MimicGen and RoboCasa share: one group per episode under `data`."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from clapboard.dataset.arrays.reader import StoredEpisode
from clapboard.errors import ClapboardError

OBSERVATION_PREFIX = "obs/"
# The sets of arrays under `obs/` that can be the state, in order of preference. The first is the state of LIBERO
# policies in LeRobot and openpi, and the third is robomimic's default.
_STATE_ARRAY_SETS = (
    ("ee_states", "gripper_states"),
    ("ee_pos", "ee_ori", "gripper_states"),
    ("robot{}_eef_pos", "robot{}_eef_quat", "robot{}_gripper_qpos"),
    ("robot{}_joint_pos", "robot{}_gripper_qpos"),
    ("joint_states", "gripper_states"),
)
_MAX_ROBOT_COUNT = 4
# The poses of the scene's objects, which a real robot cannot measure.
_OBJECT_ARRAY = "obs/object"
_CAMERA_SUFFIX_PATTERN = re.compile(r"_(rgb|image)$")
_VALIDATION_MASKS = {"valid", "val"}


class RobomimicEpisode(NamedTuple):
    """An episode without the arrays that import excludes, and with its settings under Clapboard's attribute names."""

    stored: StoredEpisode
    # The feature keys of the arrays under `obs/` that are not extra columns, apart from the state.
    feature_keys: dict[str, str]
    # In column order.
    state_arrays: tuple[str, ...]
    is_upside_down: bool
    warnings: list[str]


def is_robomimic_episode(stored: StoredEpisode) -> bool:
    """Return whether `stored` has robomimic's layout, where `states` is the simulator's state and not the robot's."""
    return stored.masks is not None


def parse_robomimic_episode(stored: StoredEpisode) -> RobomimicEpisode:
    """Return the cameras, state, frame rate, task and split that `stored` has in robomimic's layout."""
    if not any(name.startswith(OBSERVATION_PREFIX) for name in stored.arrays):
        raise ClapboardError(
            f"{stored.label} has no observations under 'obs'.",
            "Render them from the simulator's states first, with robomimic's dataset_states_to_obs.py.",
        )
    arrays = {name: array for name, array in stored.arrays.items() if not name.startswith("next_obs/")}
    warnings = []
    if arrays.pop("states", None):
        warnings.append("Excluded: 'states' is the simulator's internal state, which a robot cannot measure.")
    is_libero = "macros_image_convention" in stored.attributes
    feature_keys = {}
    for name, array in list(arrays.items()):
        if not name.startswith(OBSERVATION_PREFIX):
            continue
        short_name, has_pixels = name.removeprefix(OBSERVATION_PREFIX).replace("/", "_"), len(array.shape) > 2
        if has_pixels and is_libero and "depth" in short_name:
            warnings.append(f"Excluded: '{name}' is OpenGL's depth buffer, which is not in meters.")
            del arrays[name]
        elif _CAMERA_SUFFIX_PATTERN.search(short_name) or array.holds_color_pixels or (has_pixels and "depth" in name):
            feature_keys[name] = "observation.images." + _CAMERA_SUFFIX_PATTERN.sub("", short_name)
    if not feature_keys and _OBJECT_ARRAY in arrays:
        feature_keys[_OBJECT_ARRAY] = "observation.environment_state"
    vector_names = [
        name
        for name, array in arrays.items()
        if name.startswith(OBSERVATION_PREFIX) and name not in {*feature_keys, _OBJECT_ARRAY} and len(array.shape) <= 2
    ]
    if is_upside_down := stored.attributes.get("macros_image_convention") == "opengl":
        warnings.append("Images are rotated by 180 degrees, as LeRobot and openpi do when they evaluate on LIBERO.")
    episode = replace(stored, arrays=arrays, attributes=_read_settings(stored) | stored.attributes)
    return RobomimicEpisode(episode, feature_keys, _select_state_arrays(vector_names), is_upside_down, warnings)


def _select_state_arrays(names: list[str]) -> tuple[str, ...]:
    """Return the first known set of state arrays in `names`, for every robot that has it, or else all of `names`."""
    for templates in _STATE_ARRAY_SETS:
        sets = ([OBSERVATION_PREFIX + name.format(robot) for name in templates] for robot in range(_MAX_ROBOT_COUNT))
        if selected := [name for array_set in sets if set(array_set) <= set(names) for name in array_set]:
            return tuple(dict.fromkeys(selected))
    return tuple(names)


def _read_settings(stored: StoredEpisode) -> dict[str, Any]:
    """Return the `fps`, `language_instruction` and `split` that the JSON attributes and the masks give."""
    task = _find_json_value(stored, "problem_info", "language_instruction") or _find_json_value(
        stored, "ep_meta", "lang"
    )
    if isinstance(task, list):  # Some LIBERO files store it in pieces.
        task = "".join(map(str, task))
    settings = {
        "fps": _find_json_value(stored, "env_args", "env_kwargs", "control_freq"),
        "language_instruction": task.strip('"') if isinstance(task, str) else None,
        "split": "val" if _VALIDATION_MASKS & set(stored.masks or ()) else None,
    }
    return {name: value for name, value in settings.items() if value}


def _find_json_value(stored: StoredEpisode, attribute: str, *keys: str) -> Any:
    """Return the value at `keys` in the JSON text of `attribute`, or None if it is absent or invalid."""
    try:
        value = json.loads(stored.attributes[attribute])
        for key in keys:
            value = value[key]
    except (KeyError, TypeError, ValueError, RecursionError):
        return None
    return value
