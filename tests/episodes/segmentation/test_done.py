import pytest

from clapboard.episodes.segmentation.segmenter import segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from tests.support.bags import JOINT_NAMES, BagBuilder, make_sample_times
from tests.support.episodes.takes import build_ten_second_bag, get_spans_s, load_timeline, record_timeline


def segment_by_done(bag, directory, episodes_section):
    return segment_recording(
        record_timeline(bag, directory / "bag", episodes_section), SegmentationSettings(segment="done")
    ).takes


def summarize_takes(takes):
    return [(*span, take.outcome) for span, take in zip(get_spans_s(takes), takes, strict=True)]


def test_done_topic_that_is_never_false_ends_take_at_each_message(tmp_path):
    bag = build_ten_second_bag().add_scalar("/done", 3, True).add_scalar("/done", 7, True)
    takes = segment_by_done(bag, tmp_path, "{done: /done}")
    assert summarize_takes(takes) == [(0, 3, "success"), (3, 7, "success"), (7, 10, "unfinished")]
    assert takes[0].end_ns < takes[1].start_ns


def test_done_flag_that_stays_true_delays_next_take(tmp_path):
    bag = build_ten_second_bag()
    for step, time_s in enumerate(make_sample_times(10, 10)):
        bag.add_scalar("/done", time_s, 30 <= step < 40 or step >= 80)
    assert summarize_takes(segment_by_done(bag, tmp_path, "{done: /done}")) == [(0, 3, "success"), (4, 8, "success")]


def build_stepped_bag(delay_s, pause_s=0.0, state_lag_s=0.0, **flags):
    """Return a bag with three episodes of 30 steps, and its rig section. `flags` maps topics to their true step."""
    times_s = [step / 30 + step // 30 * pause_s for step in range(90)]
    bag = BagBuilder().add_images("/cam/compressed", times_s, delay_s=0)
    for topic in ("/joint_states", "/command"):
        lagged_s = [time_s + state_lag_s * (time_s > 0) for time_s in times_s]
        bag.add_joint_states(topic, lagged_s, JOINT_NAMES, lambda time_s: [time_s, 0], delay_s=0)
    for name, true_step in flags.items():
        for step, time_s in enumerate(times_s):
            bag.add_scalar(f"/{name}", time_s + delay_s, step % 30 == true_step)
    return bag, str({name: f"/{name}" for name in flags})


def list_take_frames(bag, episodes_section, directory):
    timeline = record_timeline(bag, directory / "bag", episodes_section)
    takes = segment_recording(timeline, SegmentationSettings(segment="done")).takes
    assert not [gap for take in takes for gap in timeline.find_gaps(take.start_ns, take.end_ns)]
    return [
        timeline.build_rows(take.start_ns, take.end_ns, 30).frames[timeline.lead_camera.feature].tolist()
        for take in takes
    ]


@pytest.mark.parametrize("delay_s", [0, 0.002, 0.02])
@pytest.mark.parametrize("flags", [{"done": 29}, {"reset": 0}, {"done": 29, "reset": 0}], ids=str)
def test_flags_published_every_step_lose_no_step(tmp_path, flags, delay_s):
    steps = list_take_frames(*build_stepped_bag(delay_s, **flags), tmp_path)
    assert [sorted(set(take_steps)) for take_steps in steps] == [
        list(range(first, first + 30)) for first in (0, 30, 60)
    ]


@pytest.mark.parametrize(("state_lag_s", "first"), [(0, 30), (0.001, 31)])
def test_first_step_after_pause_is_kept_if_all_streams_resumed(tmp_path, state_lag_s, first):
    assert list_take_frames(*build_stepped_bag(0.002, 1, state_lag_s, done=29), tmp_path)[1][0] == first


def test_step_captured_after_its_flag_does_not_start_next_take(tmp_path):
    assert list_take_frames(*build_stepped_bag(-0.002, done=29), tmp_path)[1][0] == 30


@pytest.mark.parametrize("skew_s", [-0.002, 0, 0.002])
def test_last_step_success_and_reward_belong_to_its_take(tmp_path, skew_s):
    bag = build_ten_second_bag()
    for step, time_s in enumerate(make_sample_times(10, 20)[1:], 1):
        bag.add_scalar("/done", time_s, step % 100 == 0).add_scalar("/success", time_s + skew_s, step == 100)
        bag.add_scalar("/reward", time_s + skew_s, 5.0 if step == 100 else -0.01)
    takes = segment_by_done(bag, tmp_path, "{done: /done, success: /success, reward: /reward}")
    assert [take.outcome for take in takes] == ["success", "failed"]
    assert [sum(reward for _, reward in take.rewards) for take in takes] == pytest.approx([4.01, -1.0])
    assert all(take.start_ns <= time_ns <= take.end_ns for take in takes for time_ns, _ in take.rewards)


@pytest.mark.parametrize("skew_s", [-0.002, 0.002])
def test_truncated_take_fails_in_either_flag_order(tmp_path, skew_s):
    bag = (
        build_ten_second_bag()
        .add_scalar("/done", 4, True)
        .add_scalar("/timeout", 4 + skew_s, True)
        .add_scalar("/done", 10, True)
    )
    takes = segment_by_done(bag, tmp_path, "{done: /done, truncated: /timeout}")
    assert summarize_takes(takes) == [(0, 4, "failed"), (4, 10, "success")]


def test_take_with_reset_topic_runs_from_reset_to_done(tmp_path):
    bag = (
        build_ten_second_bag().add_scalar("/done", 0.5, True).add_scalar("/done", 3, True).add_scalar("/done", 8, True)
    )
    for time_s in (1, 4, 6, 7.999):
        bag.add_message("/reset", "std_msgs/msg/Empty", time_s, {})
    assert summarize_takes(segment_by_done(bag, tmp_path, "{done: /done, reset: /reset}")) == [
        (0, 0.5, "unfinished"),
        (1, 3, "success"),
        (4, 6, "unfinished"),
        (6, 8, "success"),
        (8, 10, "unfinished"),
    ]


def test_reset_topic_alone_delimits_takes(tmp_path):
    bag = build_ten_second_bag().add_scalar("/reset", 0.01, True).add_scalar("/reset", 5, True)
    assert summarize_takes(segment_by_done(bag, tmp_path, "{reset: /reset}")) == [
        (0.01, 5, "success"),
        (5, 10, "unfinished"),
    ]


def test_flag_source_needs_exactly_one_field(tmp_path):
    bag = build_ten_second_bag().add_message("/step", "geometry_msgs/msg/Vector3", 10, {"y": 1.0, "z": 2.5})
    episodes_section = "{done: {topic: /step, fields: [y]}, reward: {topic: /step, fields: [z]}}"
    assert [reward for take in segment_by_done(bag, tmp_path, episodes_section) for _, reward in take.rewards] == [2.5]
    with pytest.raises(ClapboardError, match="has 3 numeric fields"):
        segment_by_done(bag, tmp_path / "again", "{done: /step}")


def test_misspelled_flag_topic_error_suggests_existing_topic(tmp_path):
    with pytest.raises(ClapboardError, match="Did you mean '/done'"):
        segment_by_done(build_ten_second_bag().add_scalar("/done", 3, True), tmp_path, "{done: /dne}")


def test_idle_takes_get_outcome_from_success_topic(tmp_path):
    outcomes = ["success", "failed", "failed", "success"]
    truth = synthesize(tmp_path / "bag", Scenario(outcomes, rest_s=2.5, cameras=(), marks=False))
    timeline = load_timeline(truth.directory, truth.rig_text + "episodes: {segment: idle, success: /sim/success}")
    assert [take.outcome for take in segment_recording(timeline).takes] == outcomes


@pytest.mark.parametrize(
    ("messages", "expected_outcomes"),
    [
        pytest.param([(3.5, True), (8.5, True)], ["success", "success"], id="late"),
        pytest.param([(2, True), (3.5, False)], ["success", "failed"], id="cleared after the take"),
        pytest.param([(2, False), (3.5, True)], ["success", "failed"], id="set after the take"),
        pytest.param([(2, True), (2.5, False), (6, True)], ["failed", "success"], id="set in the next take"),
    ],
)
def test_sparse_success_topic_may_arrive_after_its_take(tmp_path, messages, expected_outcomes):
    bag = build_ten_second_bag().add_scalar("/reset", 0.01, True).add_scalar("/done", 3, True)
    bag.add_scalar("/reset", 5, True).add_scalar("/done", 8, True)
    for time_s, is_success in messages:
        bag.add_scalar("/success", time_s, is_success)
    takes = segment_by_done(bag, tmp_path, "{done: /done, reset: /reset, success: /success}")
    assert [take.outcome for take in takes] == expected_outcomes
