"""Maps the arrays of an HDF5 or npz episode to LeRobot features: the layouts of Clapboard, ALOHA and others."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.arrays.reader import ArrayClip, StoredArray, StoredEpisode, is_channels_last
from clapboard.dataset.arrays.schema import ARRAYS_FORMAT_VERSION
from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.lerobot.metadata import generate_value_names
from clapboard.dataset.model import MAX_CHANNEL_COUNT, CameraShape, Column, DatasetSpec, Episode, RowSubtasks
from clapboard.dataset.video.clips import decode_image
from clapboard.errors import ClapboardError, format_choices, require_known_version
from clapboard.export.convert.color_order import require_gray_images
from clapboard.export.convert.feature_keys import (
    apply_key_mapping,
    find_source_keys,
    format_key_mapping,
    require_state_sources,
)
from clapboard.export.convert.robomimic import is_robomimic_episode, parse_robomimic_episode
from clapboard.rig.timing import ImageTiming

FEATURES_BY_ARRAY_NAME = {
    **dict.fromkeys(("states", "state", "observations/qpos", STATE), STATE),
    **dict.fromkeys(("actions", ACTION), ACTION),
    "observations/qvel": "observation.velocity",
    "observations/effort": "observation.effort",
    "rewards": "next.reward",
    "dones": "next.done",
}
# The group is the camera's name.
CAMERA_ARRAY_PATTERN = re.compile(r"(?:observations?[/.])?images?(?:[/._](.+))?")
CAMERA_KEY_PREFIX = "observation.image"
# LeRobot passes features with this prefix to no policy.
EXTRA_KEY_PREFIX = "extra."
TASK_ATTRIBUTES = ("language_instruction", "task", "instruction", "prompt")
# Mobile ALOHA's record_episodes.py stores the length of each JPEG in this array. It passes the camera's RGB to
# cv2.imencode, which expects BGR, so its JPEGs have red and blue swapped.
ALOHA_JPEG_LENGTHS_ARRAY = "compress_len"
# The same limit as that of --fps.
MAX_FPS = 1000


@dataclass(frozen=True)
class ArrayOverrides:
    """Command-line options, which take precedence over what a file stores."""

    fps: float | None = None
    task: str | None = None
    # None if the user did not choose.
    swap_red_blue: bool | None = None
    # The arrays to concatenate as the state.
    state_arrays: tuple[str, ...] = ()


class ConvertedEpisode(NamedTuple):
    """An episode, the spec that it conforms to, and warnings about what was excluded or assumed."""

    spec: DatasetSpec
    episode: Episode
    warnings: list[str]


def convert_stored_episode(stored: StoredEpisode, overrides: ArrayOverrides) -> ConvertedEpisode:
    """Read the numeric arrays of `stored` as features, and wrap its image arrays as clips.

    An invalid array raises ClapboardError if it maps to a known feature, and is otherwise excluded with a warning.
    """
    declared_features = _parse_declared_features(stored)
    known_keys = {name: entry["feature"] for name, entry in declared_features.items() if entry.get("feature")}
    state_arrays, is_upside_down = overrides.state_arrays, False
    warnings: list[str] = []
    if not declared_features and is_robomimic_episode(stored):
        stored, known_keys, default_state_arrays, is_upside_down, warnings = parse_robomimic_episode(stored)
        state_arrays = state_arrays or default_state_arrays
    keys = {name: known_keys.get(name) or _infer_feature_key(name, array) for name, array in stored.arrays.items()}
    if not declared_features and STATE not in keys.values():
        state_arrays = state_arrays or find_source_keys(STATE, stored.arrays)
    if state_arrays:
        require_state_sources(state_arrays, stored.arrays, stored.label)
        keys |= {name: _format_extra_key(name) for name in keys if name in state_arrays or keys[name] == STATE}
        warnings.append(format_key_mapping(STATE, state_arrays))
    action_array = next((stored.arrays[name] for name, key in keys.items() if key == ACTION), None)
    if action_array is None and not declared_features:
        raise ClapboardError(
            f"{stored.label} has no array 'actions'.", advice=format_choices("actions", stored.arrays, "arrays")
        )
    length = (action_array or next(iter(stored.arrays.values()))).shape[0]

    columns, values, cameras = {}, {}, {}
    clips: dict[str, Any] = {}
    for name, array in stored.arrays.items():
        if name == ALOHA_JPEG_LENGTHS_ARRAY or name.startswith("stats/"):
            continue
        key = keys[name]
        is_extra = key.startswith(EXTRA_KEY_PREFIX) and name not in state_arrays
        is_camera = key.startswith(CAMERA_KEY_PREFIX)
        try:
            _validate_array(name, array, length, is_camera)
        except ClapboardError as error:
            if not is_extra:
                raise ClapboardError(f"{stored.label}: {error.cause}", error.advice) from None
            warnings.append(f"Excluded: {error.cause}")
            continue
        if key in columns or key in cameras:
            raise ClapboardError(f"{stored.label} has two arrays for {key}.", advice=f"Remove '{name}' or the other.")
        if is_camera:
            is_aloha_jpeg = array.holds_encoded_images and ALOHA_JPEG_LENGTHS_ARRAY in stored.arrays
            swap_red_blue = is_aloha_jpeg != bool(overrides.swap_red_blue)
            cameras[key] = _read_camera_shape(array)
            clips[key] = ArrayClip(
                array.path,
                cameras[key],
                0,
                length,
                array=array,
                swap_red_blue=swap_red_blue,
                is_upside_down=is_upside_down,
            )
            if array.holds_encoded_images and not is_aloha_jpeg and overrides.swap_red_blue is None:
                require_gray_images(clips[key], stored.label)
            if is_aloha_jpeg and swap_red_blue:
                warnings.append(
                    "JPEGs are read in the color order of ALOHA's recorder. If red looks blue, add --swap-red-blue."
                )
        else:
            columns[key] = _build_column(key, array, declared_features.get(name, {}).get("names"))
            values[key] = array.read_all()
            if is_extra and name not in declared_features:
                warnings.append(f"'{name}' becomes {key}, which no policy reads or learns.")

    robot_type = str(stored.attributes.get("robot_type") or "") or None
    spec = DatasetSpec(_resolve_fps(stored, overrides), robot_type, columns, cameras)
    tasks = _resolve_tasks(stored, overrides, length)
    # Another tool's take_id may not be unique across files, so only Clapboard's own is used.
    take_id = str(stored.attributes.get("take_id", "")) if declared_features else ""
    episode = Episode(
        task=tasks[0],
        length=length,
        values=values,
        clips=clips,
        success=bool(stored.attributes.get("success", True)),
        held_out=stored.attributes.get("split") == "val",
        row_tasks=tasks if len(tasks) > 1 else None,
        take_id=take_id or None,
        image_timing=_parse_image_timing(stored) if declared_features else None,
        subtasks=_parse_subtasks(stored, length) if declared_features else (),
    )
    if state_arrays:
        spec, episode = apply_key_mapping(spec, episode, {STATE: tuple(keys[name] for name in state_arrays)})
    return ConvertedEpisode(spec, episode, warnings)


def _parse_declared_features(stored: StoredEpisode) -> dict[str, dict[str, Any]]:
    """Return the "feature" and "names" that a Clapboard export declares by array, or {} for another tool's file."""
    version, features = stored.attributes.get("format_version"), stored.attributes.get("features")
    if not isinstance(version, int) or not isinstance(features, str):
        return {}
    require_known_version(version, ARRAYS_FORMAT_VERSION, stored.label)
    try:
        return {name: dict(entry) for name, entry in json.loads(features).items() if name in stored.arrays}
    except (ValueError, TypeError, AttributeError):
        raise ClapboardError(f"The attribute 'features' of {stored.label} is corrupt.", "Export it again.") from None


def _parse_image_timing(stored: StoredEpisode) -> ImageTiming:
    """Return the timing of an episode that Clapboard exported. Release 0.1.0 stored none, and had only `exposure`."""
    try:
        ages_ms = json.loads(stored.attributes.get("image_age_ms", "{}"))
        content = {"timing": stored.attributes.get("timing", "exposure"), "image_ages_ms": ages_ms}
        return TypeAdapter(ImageTiming).validate_python(content)
    except (ValueError, TypeError):
        raise ClapboardError(f"The timing attributes of {stored.label} are corrupt.", "Export it again.") from None


def _parse_subtasks(stored: StoredEpisode, length: int) -> RowSubtasks:
    """Return the subtasks of an episode of `length` rows that Clapboard exported."""
    with suppress(ValueError, TypeError):
        subtasks = tuple((int(row), str(name)) for row, name in json.loads(stored.attributes.get("subtasks", "[]")))
        if all(row < next_row for row, next_row in pairwise([-1, *(row for row, _ in subtasks), length])):
            return subtasks
    raise ClapboardError(f"The attribute 'subtasks' of {stored.label} is corrupt.", "Export it again.")


def _infer_feature_key(array_name: str, array: StoredArray) -> str:
    """Return the feature key for `array_name`. An unknown name gets `EXTRA_KEY_PREFIX`."""
    if match := CAMERA_ARRAY_PATTERN.fullmatch(array_name):
        return f"observation.images.{(match[1] or 'main').replace('/', '_')}"
    if array_name in FEATURES_BY_ARRAY_NAME:
        return FEATURES_BY_ARRAY_NAME[array_name]
    if array.holds_color_pixels and "image" in array_name:  # Such as openpi's `wrist_image`.
        return f"observation.images.{array_name.replace('/', '_')}"
    return _format_extra_key(array_name)


def _format_extra_key(array_name: str) -> str:
    # LeRobot's merge treats any key that contains "image" as a camera.
    return EXTRA_KEY_PREFIX + array_name.replace("/", ".").replace("image", "img")


def _validate_array(name: str, array: StoredArray, length: int, is_camera: bool) -> None:
    """Raise ClapboardError unless `array` has `length` rows, and a dtype and shape that its kind of feature allows."""
    if array.is_pickled:
        raise ClapboardError(f"'{name}' is pickled, and unpickling can run code.", "Save it as a numeric array.")
    if array.shape[:1] != (length,):
        raise ClapboardError(
            f"'{name}' has the shape {list(array.shape)}, and the episode has {length} rows.",
            advice="Give every array one row per step.",
        )
    cause = f"'{name}' is {array.dtype} {list(array.shape)}."
    if is_camera and not (length and _has_image_layout(array)):
        raise ClapboardError(cause, advice="Store images as uint8 [rows, height, width, 3].")
    if not is_camera and not (array.dtype.kind in "fiub" and len(array.shape) <= 2 and 0 not in array.shape):
        raise ClapboardError(cause, advice="Store numbers as [rows, values].")


def _has_image_layout(array: StoredArray) -> bool:
    """Return whether each row of `array` can be an image: a byte string, a padded row of bytes, or pixels."""
    row_shape = array.shape[1:]
    if not row_shape:
        return array.dtype.kind in "OSV"
    if len(row_shape) == 1:
        return bool(array.dtype == np.uint8)
    has_channel_axis = len(row_shape) == 3 and min(row_shape[0], row_shape[2]) <= MAX_CHANNEL_COUNT
    return array.dtype.kind in "fu" and (len(row_shape) == 2 or has_channel_axis)


def _read_camera_shape(array: StoredArray) -> CameraShape:
    """Return the shape of the images in `array`, decoding the first if they are encoded.

    A single channel of any dtype but uint8 is depth.
    """
    image_shape = array.shape[1:]
    with translate_read_errors(array.path):
        if array.holds_encoded_images:
            image_shape = decode_image(np.asarray(next(array.iter_rows(0, 1))).tobytes()).shape
        if is_channels_last(image_shape):
            height, width, channels = (*image_shape, 1)[:3]
        else:
            channels, height, width = image_shape
        is_depth = channels == 1 and array.dtype != np.uint8
        is_color = array.holds_encoded_images or array.dtype.kind == "f" or array.dtype == np.uint8
        if min(height, width) < 2 or not (is_depth or is_color):
            raise ValueError(f"{array.name} is {array.dtype} {list(array.shape)}, not uint8 [rows, height, width, 3]")
    return CameraShape(width, height, is_depth)


def _build_column(key: str, array: StoredArray, declared_names: list[str] | None) -> Column:
    """Return the names and dtype of the numeric feature `key`. Values without a full set of names are numbered."""
    width = math.prod(array.shape[1:])
    is_policy_feature = key.startswith(("observation", "action"))
    if is_policy_feature:
        dtype = "float32"
    elif array.dtype == np.float64 and key.startswith(EXTRA_KEY_PREFIX):
        # An extra column may hold timestamps, which need the precision.
        dtype = "float64"
    else:
        dtype = {"f": "float32", "b": "bool"}.get(array.dtype.kind, "int64")
    names = tuple(declared_names or array.value_names)
    if len(names) == width:
        return Column(names, dtype)
    return Column(generate_value_names(key, width) if is_policy_feature or width > 1 else None, dtype)


def _resolve_fps(stored: StoredEpisode, overrides: ArrayOverrides) -> float:
    """Return `overrides.fps`, or else the stored frame rate. Raises ClapboardError if neither is valid."""
    fps = overrides.fps or stored.attributes.get("fps")
    if not isinstance(fps, int | float) or not 0 < fps <= MAX_FPS:
        raise ClapboardError(f"{stored.label} has no valid frame rate.", advice="Give --fps; ALOHA records at 50.")
    return fps


def _resolve_tasks(stored: StoredEpisode, overrides: ArrayOverrides, length: int) -> tuple[str, ...]:
    """Return one task for the whole episode, or one for each of its `length` rows if they differ."""
    stored_task = next((stored.attributes[name] for name in TASK_ATTRIBUTES if name in stored.attributes), "")
    task_value = overrides.task or stored_task
    tasks = tuple(task_value) if isinstance(task_value, list) else (task_value,)
    if not tasks or not all(isinstance(task, str) and task.strip() for task in tasks):
        cause = f"{stored.label} has no language_instruction."
        if stored.arrays.keys() & set(TASK_ATTRIBUTES):
            cause = f"{stored.label} has a language_instruction that is pickled, which is never read."
        raise ClapboardError(cause, advice="Give --task.")
    return tasks if len(tasks) == length and len(set(tasks)) > 1 else tasks[:1]
