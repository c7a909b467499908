"""The vocabulary of pose sources: frames, rotation forms, and the location of a URDF."""

import json
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from clapboard.common.files.user_files import parse_yaml, read_text
from clapboard.errors import ClapboardError
from clapboard.rig.base_model import ConfigSection

# Defined in `naming`, which datasets import without loading pydantic.
from clapboard.rig.naming import POSITION_NAMES as POSITION_NAMES
from clapboard.rig.naming import ROTATION_NAMES as ROTATION_NAMES
from clapboard.rig.naming import RotationForm as RotationForm
from clapboard.rig.naming import format_delta_name as format_delta_name

DeltaFrame = Literal["base", "tool"]

TF_TOPIC = "/tf"
JOINT_STATES_TOPIC = "/joint_states"
MAX_URDF_BYTES = 4 << 20


class FramePair(ConfigSection):
    """Two frames of the TF tree, or two links of a URDF."""

    parent: str = Field(min_length=1, description="The frame that the pose is expressed in, such as `base_link`.")
    child: str = Field(min_length=1, description="The frame whose pose is read, such as `tool0`.")

    @field_validator("parent", "child")
    @classmethod
    def _normalize_frame(cls, frame: str) -> str:
        return normalize_frame(frame)


def normalize_frame(frame: str) -> str:
    """Return `frame` without the leading slash that ROS 1 allowed, as tf2 does."""
    return frame.removeprefix("/")


def classify_urdf(urdf: str) -> Literal["xml", "file", "topic"]:
    """Return what the value of a source's `urdf` key is. A topic name cannot contain a dot, and a file name has one."""
    if urdf.lstrip().startswith("<"):
        return "xml"
    return "file" if "." in urdf else "topic"


def inline_urdf_files(rig_text: str, rig_path: Path) -> str:
    """Return `rig_text` with each `urdf` file name, which is relative to `rig_path`, replaced by that file's XML.

    Recordings and datasets embed the rig, and so retain the kinematics when the file is later moved or edited.
    """
    root = parse_yaml(rig_text, str(rig_path)).root
    for node in sorted(_find_urdf_file_nodes(root), key=lambda node: -node.start_mark.index):
        path = rig_path.parent / Path(node.value).expanduser()
        if classify_urdf(xml := read_text(path, MAX_URDF_BYTES)) != "xml":
            raise ClapboardError(f"{path} is not XML.", f"Give 'urdf' in {rig_path} the path of a URDF file.")
        anchor = f"&{node.anchor} " if node.anchor else ""
        rig_text = f"{rig_text[: node.start_mark.index]}{anchor}{json.dumps(xml)}{rig_text[node.end_mark.index :]}"
    return rig_text


def _find_urdf_file_nodes(node: Node | None) -> set[ScalarNode]:
    """Return the YAML nodes at or below `node` that give `urdf` a file name."""
    if isinstance(node, SequenceNode):
        return {match for child in node.value for match in _find_urdf_file_nodes(child)}
    matches: set[ScalarNode] = set()
    for key, value in node.value if isinstance(node, MappingNode) else ():
        if key.value == "urdf" and isinstance(value, ScalarNode) and classify_urdf(value.value) == "file":
            matches.add(value)
        matches |= _find_urdf_file_nodes(value)
    return matches
