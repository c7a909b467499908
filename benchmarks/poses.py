"""Time the export of a tool's pose from TF and by forward kinematics, beside that of the same pose on a plain topic.

python -m benchmarks.poses [--seconds 60 --cameras 1 --runs 3]
"""

from itertools import pairwise

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.export_variants import compare_exports, parse_arguments, prepare_recordings
from tests.support.bags import BagBuilder, make_noise_image, make_sample_times
from tests.support.poses import add_poses, add_transforms, build_matrix

FPS = 30
POSE_RATE_HZ = 250
JOINT_AXES = np.eye(3)[[2, 1, 1, 2, 1, 0]]
LINK_OFFSET_M = [0, 0, 0.2]
LINKS = [f"link_{index}" for index in range(len(JOINT_AXES) + 1)]
FRAMES = f"tf: {{parent: {LINKS[0]}, child: tool0}}"
# Each source has a recording of its own, with only the topics that it reads. The first is the baseline.
SOURCES = {
    "PoseStamped, columns copied": "{topic: /pose}",
    "TF, six moving transforms and a static one": f"{{{FRAMES}}}",
    "Forward kinematics of six joints": f"{{{FRAMES}, urdf: /robot_description}}",
}


def format_urdf():
    """Return the URDF of the arm, whose last joint is fixed."""
    elements = [f'<link name="{link}"/>' for link in [*LINKS, "tool0"]]
    for parent, child, axis in zip(LINKS, [*LINKS[1:], "tool0"], [*JOINT_AXES, JOINT_AXES[0]], strict=True):
        origin_text, axis_text = (" ".join(map(str, vector)) for vector in (LINK_OFFSET_M, axis))
        elements.append(
            f'<joint name="{child}" type="{"fixed" if child == "tool0" else "continuous"}"><parent link="{parent}"/>'
            f'<child link="{child}"/><origin xyz="{origin_text}"/><axis xyz="{axis_text}"/></joint>'
        )
    return f'<robot name="arm">{"".join(elements)}</robot>'


def write_recordings(directory, duration_s, camera_count):
    """Write one recording per entry of SOURCES, named by its index, with the same images and the same motion."""
    directory.mkdir()
    images, scene = BagBuilder(), cv2.resize(make_noise_image(0), (640, 480), interpolation=cv2.INTER_CUBIC)
    rig_lines = [f"fps: {FPS}", "features:", "  action: {from: next_state}"]
    for index in range(camera_count):
        images.add_images(f"/c{index}", make_sample_times(duration_s, FPS), lambda frame: np.roll(scene, frame, axis=1))
        # Latency is configured, so that no time goes into measuring it.
        rig_lines.append(f"  observation.images.c{index}: {{topic: /c{index}, latency_ms: 0}}")
    pose_bag, tf_bag, joint_bag = bags = [BagBuilder() for _ in SOURCES]
    tool_offset = build_matrix(LINK_OFFSET_M, Rotation.identity())
    add_transforms(tf_bag, 0, {(LINKS[-1], "tool0"): tool_offset}, "/tf_static")
    joint_bag.add_scalar("/robot_description", 0, format_urdf())
    for time_s in make_sample_times(duration_s, POSE_RATE_HZ):
        positions = 0.5 * np.sin(time_s + np.arange(len(JOINT_AXES)))
        matrices = [build_matrix(LINK_OFFSET_M, turn) for turn in Rotation.from_rotvec(JOINT_AXES * positions[:, None])]
        pose = np.linalg.multi_dot([*matrices, tool_offset])
        add_poses(pose_bag, "/pose", [time_s], lambda _, pose=pose: pose)
        add_transforms(tf_bag, time_s, dict(zip(pairwise(LINKS), matrices, strict=True)))
        joint_bag.add_joint_states("/joint_states", [time_s], LINKS[1:], [positions])
    for index, (bag, source) in enumerate(zip(bags, SOURCES.values(), strict=True)):
        bag.types |= images.types
        bag.messages += images.messages
        bag.write_recording(directory / str(index), "\n".join([*rig_lines, f"  observation.state: {source}"]))


def main():
    arguments = parse_arguments(__doc__)
    directory = prepare_recordings("poses", arguments, write_recordings)
    variants = {label: (directory / str(index), "--segment", "whole") for index, label in enumerate(SOURCES)}
    signals = f"a {POSE_RATE_HZ} Hz pose"
    compare_exports(
        variants, arguments, signals=signals, label_heading="Source", baseline_name="plain", state_tolerance=1e-5
    )


if __name__ == "__main__":
    main()
