"""Forward kinematics: the pose model of two links of a URDF, whose inputs are joint positions."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from lxml import etree
from scipy.spatial.transform import Rotation
from urdf_parser_py.urdf import Joint

from clapboard.common.arrays import Floats, Ints
from clapboard.common.files.user_files import read_text
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.features import Source
from clapboard.rig.poses import MAX_URDF_BYTES, FramePair, classify_urdf
from clapboard.timeline.poses.frame_tree import Edge, find_chain
from clapboard.timeline.poses.models import ChainLink, PoseModel, StaticFactor
from clapboard.timeline.poses.transforms import RPY_AXES, Poses

SUPPORTED_JOINT_TYPES = ("fixed", "revolute", "continuous", "prismatic")
# The attributes of each element of a joint that kinematics uses. The parser prints a warning for any unknown one.
KINEMATIC_ATTRIBUTES = {
    "origin": ("xyz", "rpy"),
    "axis": ("xyz",),
    "parent": ("link",),
    "child": ("link",),
    "mimic": ("joint", "multiplier", "offset"),
}
DEFAULT_AXIS = (1.0, 0.0, 0.0)
MAX_CACHED_MODELS = 16


@dataclass(frozen=True)
class JointFactor:
    """A moving joint, whose position is `multiplier * inputs[:, column] + offset`, in radians or meters."""

    origin: Poses
    # A unit vector.
    axis: Floats
    is_prismatic: bool
    column: int
    multiplier: float
    offset: float

    def compute_poses(self, inputs: Floats, times_ns: Ints) -> Poses:
        motion = np.outer(inputs[:, self.column] * self.multiplier + self.offset, self.axis)
        if self.is_prismatic:
            return self.origin[np.zeros(len(motion), np.int64)] @ Poses(motion, Rotation.identity(len(motion)))
        positions = np.repeat(self.origin.positions, len(motion), axis=0)
        return Poses(positions, self.origin.rotations * Rotation.from_rotvec(motion))


def format_urdf_origin(source: Source) -> str:
    """Return the name of the URDF of `source`, to start an error message."""
    return f"The URDF on {source.description_topic}" if source.description_topic else "The rig's URDF"


def load_configured_urdf(source: Source) -> str:
    """Return the XML that `source.urdf` holds or, for a rig that was not loaded from a file, the file that it names."""
    urdf = source.urdf or ""
    return read_text(Path(urdf).expanduser(), MAX_URDF_BYTES) if classify_urdf(urdf) == "file" else urdf


@lru_cache(MAX_CACHED_MODELS)
def build_urdf_model(xml: str, frames: FramePair, origin: str) -> tuple[PoseModel, tuple[str, ...]]:
    """Return the model of the pose `frames` in the URDF `xml`, and the joint name of each of its input columns.

    Raises ClapboardError if the URDF is invalid or lacks the chain. `origin` names the URDF in errors.
    """
    joints = _parse_joints(xml, origin)
    joints_by_edge = {Edge(joint.parent, joint.child): joint for joint in joints.values()}
    columns: dict[str, int] = {}
    links = []
    for edge, is_inverted in find_chain(joints_by_edge, frames, origin):
        joint = joints_by_edge[edge]
        if joint.type not in SUPPORTED_JOINT_TYPES:
            raise ClapboardError(
                f"{origin}: the joint '{joint.name}' is {joint.type}, so one position does not determine it.",
                "Choose two links on one side of it, or remove 'urdf' to read the pose from /tf.",
            )
        xyz, rpy = (joint.origin.xyz, joint.origin.rpy) if joint.origin else np.zeros((2, 3))
        axis = np.array(DEFAULT_AXIS if joint.axis is None else joint.axis, np.float64)
        has_valid_axis = joint.type == "fixed" or (axis.shape == (3,) and np.isfinite(axis).all() and axis.any())
        if not has_valid_axis or not np.isfinite(np.append(xyz, rpy)).all():
            raise ClapboardError(f"{origin}: the joint '{joint.name}' has an invalid origin or axis.", "Fix it.")
        pose = Poses(np.array([xyz], np.float64), Rotation.from_euler(RPY_AXES, [rpy]))
        if joint.type == "fixed":
            links.append(ChainLink(StaticFactor(pose.to_array()), is_inverted))
            continue
        name, multiplier, offset = _resolve_mimic(joint, joints, origin)
        column = columns.setdefault(name, len(columns))
        factor = JointFactor(pose, axis / np.linalg.norm(axis), joint.type == "prismatic", column, multiplier, offset)
        links.append(ChainLink(factor, is_inverted))
    return PoseModel(tuple(links), frames.parent), tuple(columns)


def _parse_joints(xml: str, origin: str) -> dict[str, Any]:
    """Return the joints of the URDF `xml` by name. Meshes, inertias and vendor extensions are ignored."""
    parser = etree.XMLParser(encoding="utf-8", resolve_entities=False, remove_comments=True, recover=True)
    root = None
    with suppress(etree.XMLSyntaxError):
        root = etree.fromstring(xml.strip().encode(), parser)
    # ROS accepts undeclared namespace prefixes, and URDFs made for Gazebo or Drake have them.
    errors = [entry for entry in parser.error_log.filter_from_errors() if entry.domain != etree.ErrorDomains.NAMESPACE]
    if errors or root is None:
        reason = f"{errors[0].message.strip()}, line {errors[0].line}" if errors else "it is empty"
        raise ClapboardError(f"{origin} is not valid XML: {reason}.", "Fix the URDF.")
    if root.tag != "robot":
        raise ClapboardError(f"{origin} has the root element <{root.tag}>, not <robot>.", "Give 'urdf' a URDF.")
    if root.xpath("//*[contains(namespace-uri(), 'xacro') or starts-with(name(), 'xacro:')]"):
        raise ClapboardError(f"{origin} has xacro macros.", "Expand it with `xacro`, or use /robot_description.")
    link_names = [link.get("name", "") for link in root.iterfind("link")]
    joints: dict[str, Any] = {}
    for element in root.iterfind("joint"):
        location = f"{origin}, line {element.sourceline}: the joint '{element.get('name', '')}'"
        try:
            joint = Joint.from_xml_string(etree.tostring(_select_kinematics(element)))
        except Exception as error:  # The parser raises plain exceptions.
            reason = str(getattr(error, "e", error)).rstrip(".")
            raise ClapboardError(f"{location} is invalid: {reason}.", "Fix the URDF.") from None
        if joint.name in joints:
            raise ClapboardError(f"{location} is defined twice.", "Rename one.")
        for link in (joint.parent, joint.child):
            if link not in link_names:
                advice = format_choices(link, link_names, "links")
                raise ClapboardError(f"{location} refers to the undefined link '{link}'.", advice)
        joints[joint.name] = joint
    return joints


def _select_kinematics(joint: Any) -> Any:
    """Return a copy of the XML element `joint` with only its name, its type and KINEMATIC_ATTRIBUTES."""
    selected = etree.Element("joint", {key: joint.get(key) for key in ("name", "type") if key in joint.attrib})
    for tag, keys in KINEMATIC_ATTRIBUTES.items():
        if (child := joint.find(tag)) is not None:
            attributes = {key: " ".join(child.get(key).split()) for key in keys if key in child.attrib}
            if attributes:
                etree.SubElement(selected, tag, attributes)
    return selected


def _resolve_mimic(joint: Any, joints: dict[str, Any], origin: str) -> tuple[str, float, float]:
    """Return the independent joint that moves `joint`, and the multiplier and offset that apply to its position."""
    multiplier, offset, visited_names = 1.0, 0.0, {joint.name}
    while mimic := joint.mimic:
        if mimic.joint not in joints or mimic.joint in visited_names:
            raise ClapboardError(
                f"{origin}: the joint '{joint.name}' mimics '{mimic.joint}', which is undefined or mimics it.",
                format_choices(mimic.joint, joints, "joints"),
            )
        offset += multiplier * (mimic.offset or 0.0)
        multiplier *= 1.0 if mimic.multiplier is None else mimic.multiplier
        joint = joints[mimic.joint]
        visited_names.add(joint.name)
    return joint.name, multiplier, offset
