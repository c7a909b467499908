"""Live rows of pose sources, compared with exported ones."""

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.rig.loader import parse_rig
from clapboard.timeline.live import LiveAligner
from tests.support.bags import make_sample_times, to_timestamp_ns
from tests.support.poses import (
    SCARA_JOINTS,
    SCARA_URDF,
    add_transforms,
    build_rows,
    build_teleoperation_bag,
    compute_downward_pose,
    format_rig,
)

TF_SOURCE = "{tf: {parent: base_link, child: tool0}, rotation: rotation_vector}"


@pytest.fixture(scope="module")
def bag():
    # The tool makes most of a turn, so that a branch must persist from one live row to the next.
    bag = build_teleoperation_bag(lambda time_s: compute_downward_pose(time_s, 4 * time_s), duration_s=1.5)
    bag.add_scalar("/robot_description", 0, SCARA_URDF)
    bag.add_joint_states("/joint_states", make_sample_times(1.5, 50), SCARA_JOINTS, lambda t: [t, 2 * t, t / 9, t])
    add_transforms(bag, 0, {("flange", "tool0"): compute_downward_pose(0)}, "/tf_static")
    for edge, rate_hz, delay_s in ((("base_link", "arm"), 50, 0.001), (("arm", "flange"), 20, 0.015)):
        for time_s in make_sample_times(1.5, rate_hz):
            add_transforms(bag, time_s, {edge: compute_downward_pose(time_s, time_s)}, delay_s=delay_s)
    return bag


def collect_rows(bag, rig_text, end_s=1.5):
    aligner, rows = LiveAligner(parse_rig(rig_text, "rig")), []
    decoders = {topic: LiveDecoder(type_name) for topic, type_name in bag.types.items()}
    pending = bag.get_sorted_messages()[::-1]
    for poll_ns in map(to_timestamp_ns, make_sample_times(end_s, 20)):
        while pending and pending[-1].receive_ns <= poll_ns:
            receive_ns, topic, payload = pending.pop()
            aligner.add(topic, decoders[topic], [payload], [receive_ns])
        rows += aligner.poll_rows(poll_ns)
    return rows


@pytest.mark.parametrize(
    ("state", "action"),
    [
        ("{topic: /current}", "{topic: /target}"),
        ("{topic: /current, rotation: rpy}", "{topic: /target, rotation: rpy}"),
        (TF_SOURCE, "{topic: /target, rotation: rot6d_rows, delta: tool}"),
        ("{tf: {parent: base_link, child: tool0}, urdf: /robot_description}", "{topic: /target, delta: base}"),
    ],
)
def test_live_rows_of_pose_sources_equal_exported_rows(tmp_path, bag, state, action):
    rig_text = format_rig(state, action, fps=10)
    exported, _ = build_rows(bag, tmp_path, rig_text, end_s=1.3)
    live_rows = {row.time_ns: row for row in collect_rows(bag, rig_text)}
    for feature in (STATE, ACTION):
        values = np.array([live_rows[time_ns].values[feature] for time_ns in exported.time_ns.tolist()])
        assert values == pytest.approx(exported.values[feature], abs=1e-6)
    assert not any(live_rows[time_ns].stale for time_ns in exported.time_ns.tolist())


def test_live_row_with_missing_frame_is_stale_and_lists_tree(bag):
    row = collect_rows(bag, format_rig(TF_SOURCE.replace("tool0", "tcp"), "{topic: /target, delta: base}"), 0.6)[-1]
    assert not row.values
    assert "has no frame 'tcp'" in row.stale[0] and "flange -> tool0" in row.stale[0]
