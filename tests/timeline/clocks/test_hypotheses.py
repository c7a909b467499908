"""An ambiguous clock before export: in `init`, `doctor`, the console and the live aligner."""

import pytest

from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.station.console.take_validation import validate_takes
from clapboard.station.doctor.topics import check_topics
from clapboard.station.rig_generator.clocks import settle_clocks_by_asking
from clapboard.station.rig_generator.generator import generate_rig
from clapboard.timeline.live import LiveAligner
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.exports import add_take
from tests.support.live_rows import replay_bag
from tests.support.station.graph import build_snapshot
from tests.support.timelines import build_bag_timeline


def build_late_state_bag(offset_s=-0.1):
    """Return the topics of RIG_TEXT, moving at a constant speed, with the state's clock `offset_s` ahead."""
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(3, 30), delay_s=0.06)
    for topic, stamp_offset_s in (("/joint_states", offset_s), ("/command", 0)):
        times_s = make_sample_times(3, 50)
        bag.add_joint_states(topic, times_s, JOINT_NAMES, lambda t: [t, -t], stamp_offset_s=stamp_offset_s)
    return bag


def test_delay_within_a_row_warns_and_keeps_the_stamps(tmp_path):
    timeline = build_bag_timeline(build_late_state_bag(-0.02), tmp_path)
    timeline.require_decided_clocks()
    assert timeline.clocks["/joint_states"].kind == "shared"
    assert "/joint_states is steadily about 20" in timeline.warnings[0]


@pytest.mark.parametrize(
    ("offset_s", "rig_keys", "error_count"), [(-0.1, "", 1), (-0.1, "clock: shared, ", 0), (-0.02, "", 0)]
)
def test_doctor_reports_ambiguity_over_a_row_until_rig_sets_clock(offset_s, rig_keys, error_count):
    rig = parse_rig(RIG_TEXT.replace("{topic: /joint_states", f"{{{rig_keys}topic: /joint_states"), "rig")
    findings = check_topics(rig, build_snapshot(build_late_state_bag(offset_s)))
    assert sum("'clock: foreign'" in finding.message for finding in findings) == error_count


def test_init_writes_the_answer_or_warns():
    rig = generate_rig(list(build_snapshot(build_late_state_bag()).samples.values()), "test", is_live=True)
    settle_clocks_by_asking(rig, None)
    assert "give /joint_states 'clock: shared'" in rig.warnings[-1]
    settle_clocks_by_asking(rig, lambda question: False)
    assert rig.features["observation.state"][0].settings["clock"] == "foreign"


def test_console_accepts_the_take_and_names_the_undecided_clock(tmp_path):
    recording = open_recording(add_take(build_late_state_bag(), 0.5, 2).write_recording(tmp_path / "take"))
    (validation,) = validate_takes(recording, parse_rig(RIG_TEXT, "rig"), [to_timestamp_ns(0.5)]).values()
    assert validation.exclusion_reason is None
    assert "/joint_states is undecided" in validation.warning


@pytest.mark.parametrize(("other_topics", "kind"), [([], "foreign"), (["/joint_states"], "shared")])
def test_live_aligner_follows_the_dataset_and_warns(other_topics, kind):
    aligner = LiveAligner(parse_rig(RIG_TEXT, "rig"), true_stamps=["/cam/compressed", "/command", *other_topics])
    replay_bag(build_late_state_bag(), aligner, make_sample_times(3, 10))
    (health,) = (health for health in aligner.compute_stream_health(to_timestamp_ns(3)) if health.clock_warning)
    assert (health.topic, health.clock.kind) == ("/joint_states", kind)
