"""Removes personal names, host names, local paths and free text from what is uploaded."""

import getpass
import json
import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from clapboard.dataset.sidecar.model import Sidecar

REDACTED_TEXT = "withheld"
# These rig keys define the features. The others describe the station, and are not uploaded.
PUBLIC_RIG_KEYS = ("format_version", "robot_type", "fps", "features", "gaps")
PUBLIC_SIDECAR_FIELDS = {"format_version", "clapboard_version", "content_version", "format", "spec", "timing"}
PUBLIC_RECORDING_FIELDS = {
    "content_id",
    "start_ns",
    "is_clapboard_recording",
    "rig_index",
    "rotation_references",
    "image_age_ms",
}
LOCAL_PATH_PATTERN = re.compile(r"(?<![\w/.])(?:/(?:home|Users|root|mnt|media|tmp)/|[A-Z]:\\+Users\\|~/)[^\s\"]+")


def compile_private_name_pattern(sidecar: Sidecar) -> re.Pattern[str]:
    """Return a pattern that matches the host name, the user name and each operator in `sidecar`, as whole words."""
    host_name = socket.gethostname()
    names = {_get_home_directory().name, host_name, host_name.partition(".")[0]}
    # A container may run as a user ID that has no name.
    with suppress(KeyError, OSError):
        names.add(getpass.getuser())
    names |= {episode.meta.get("operator", "") for episode in sidecar.episodes}
    # Any separator matches, because a ROS name has an underscore where a host name has a hyphen.
    patterns = ["[^a-z0-9]".join(map(re.escape, re.split("[-_. ]", name))) for name in names if name.strip()]
    alternatives = "|".join(sorted(patterns, key=len, reverse=True))
    return re.compile(f"(?<![a-z0-9])(?:{alternatives})(?![a-z0-9])", re.IGNORECASE)


def _get_home_directory() -> Path:
    return Path(os.environ.get("HOME", "/"))


def find_local_path(texts: Iterable[str], dataset_directory: Path) -> str | None:
    """Return the first of `texts` with a path in a home, mount or temporary directory, or beside the dataset."""
    # A directory directly under the root, such as /data, is too generic to identify anyone.
    directories = (_get_home_directory(), dataset_directory.resolve().parent)
    prefixes = [f"{directory}/" for directory in directories if len(directory.parts) > 2]
    for text in texts:
        if LOCAL_PATH_PATTERN.search(text) or any(prefix in text for prefix in prefixes):
            return text
    return None


def redact_sidecar(sidecar: Sidecar) -> bytes:
    """Return the JSON of `sidecar` for upload. It keeps outcomes, timestamps, latencies and feature definitions.

    Fields are selected by allowlist. Recordings and robots are numbered instead of named.
    """
    private_names = compile_private_name_pattern(sidecar)
    content = sidecar.model_dump(mode="json", include=PUBLIC_SIDECAR_FIELDS)
    content["rigs"] = [
        _redact_topics({key: rig[key] for key in PUBLIC_RIG_KEYS if key in rig}, private_names) for rig in sidecar.rigs
    ]
    content["recordings"] = [
        {
            "name": f"recording_{index}",
            **recording.model_dump(include=PUBLIC_RECORDING_FIELDS),
            "true_stamps": [private_names.sub(REDACTED_TEXT, topic) for topic in recording.shared_clock_topics],
            "latency": {camera: latency.model_dump(exclude={"note"}) for camera, latency in recording.latency.items()},
        }
        for index, recording in enumerate(sidecar.recordings)
    ]
    # A robot ID is often a host name. A number still distinguishes the robots.
    robot_aliases: dict[str, str] = {}
    content["episodes"] = []
    for episode in sidecar.episodes:
        meta = {}
        if robot_id := episode.meta.get("robot_id"):
            meta["robot_id"] = robot_aliases.setdefault(robot_id, f"robot_{len(robot_aliases)}")
        non_text = {key: value for key, value in episode.model_dump().items() if not isinstance(value, str | dict)}
        content["episodes"].append({**non_text, "task": episode.task, "meta": meta})
    return json.dumps(content, indent=1).encode()


def _redact_topics(value: Any, private_names: re.Pattern[str]) -> Any:
    """Return a copy of the JSON `value` with `private_names` replaced in the value of every "topic" key.

    A URDF is omitted, since it can have local paths, network addresses and serial numbers.
    """
    if isinstance(value, list):
        return [_redact_topics(item, private_names) for item in value]
    if isinstance(value, dict):
        return {
            key: private_names.sub(REDACTED_TEXT, item) if key == "topic" else _redact_topics(item, private_names)
            for key, item in value.items()
            if key != "urdf"
        }
    return value
