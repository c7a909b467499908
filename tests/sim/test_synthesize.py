"""Synthetic recordings, read back with the reference MCAP library and compared with their ground truth."""

from typing import NamedTuple

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory

from clapboard.rig.loader import load_rig, parse_rig
from clapboard.sim import topics
from clapboard.sim.render import SimCamera
from clapboard.sim.runner import PlannedTake, run_scripted_takes
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize
from clapboard.sim.world import TICK_NS
from tests.support.sim_frames import find_best_offset_ms

WRIST_FEATURE, WRIST_TOPIC = "observation.images.wrist", topics.CAMERAS["wrist"]
SHORT_SCENARIO = {"takes": [PlannedTake(duration_s=2)], "rest_s": 0.2, "size": (160, 120)}


class RecordedTopic(NamedTuple):
    stamp_ns: np.ndarray
    arrival_ns: np.ndarray
    sequence_numbers: np.ndarray
    messages: list


def find_mcap_file(truth):
    return next(truth.directory.glob("*.mcap"))


def read_topic(truth, topic):
    with find_mcap_file(truth).open("rb") as file:
        records = list(make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages([topic]))
    messages = [record.decoded_message for record in records]
    stamp_ns = np.array([message.header.stamp.sec * 10**9 + message.header.stamp.nanosec for message in messages])
    arrival_ns, sequence = np.array([(record.message.log_time, record.message.sequence) for record in records]).T
    return RecordedTopic(stamp_ns, arrival_ns, sequence, messages)


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return synthesize(tmp_path_factory.mktemp("synthesize") / "bag", Scenario(**SHORT_SCENARIO))


def test_synthesize_default_rig_has_features_of_shipped_rig(truth):
    assert parse_rig(truth.rig_text, "rig").features == load_rig("sim").rig.features


def test_synthesize_joint_messages_match_truth(truth):
    for topic, sample_truth in ((topics.STATE, truth.state_at), (topics.COMMAND, truth.command_at)):
        recorded = read_topic(truth, topic)
        assert set(np.diff(recorded.stamp_ns)) == {TICK_NS}
        positions = np.array([message.position for message in recorded.messages])
        assert positions == pytest.approx(sample_truth(recorded.stamp_ns))


def test_synthesize_image_shows_state_at_its_stamp(truth):
    recorded = read_topic(truth, WRIST_TOPIC)
    assert recorded.stamp_ns.tolist() == truth.exposure_ns[WRIST_FEATURE].tolist()
    ticks, camera = list(run_scripted_takes(SHORT_SCENARIO["takes"], 0, 0.2)), SimCamera("wrist", (160, 120), noise=0)
    elapsed_ns = int(recorded.stamp_ns[30]) - truth.start_ns
    assert find_best_offset_ms(recorded.messages[30].data, camera, ticks, elapsed_ns, range(-6, 7, 2)) == 0


def test_synthesize_stamps_and_arrivals_follow_timing(tmp_path):
    timing = Timing(latency_ms=80, delay_ms=20, jitter_ms=3, clock_offset_s=-5, drift_ms_per_s=2)
    scenario = Scenario(**SHORT_SCENARIO, cameras=["wrist"], wrist=timing, state=Timing(stamped=False))
    truth = synthesize(tmp_path / "bag", scenario)
    recorded, exposure_ns = read_topic(truth, WRIST_TOPIC), truth.exposure_ns[WRIST_FEATURE]
    assert recorded.stamp_ns - exposure_ns == pytest.approx(80e6 - 5e9 + 0.002 * (exposure_ns - truth.start_ns), abs=2)
    delays_ms = (recorded.arrival_ns - exposure_ns) / 1e6
    assert delays_ms.min() == pytest.approx(100.5, abs=1)
    assert delays_ms.std() == pytest.approx(3, abs=1)
    assert not read_topic(truth, topics.STATE).stamp_ns.any()


def test_synthesize_lost_frames_skip_sequence_numbers(tmp_path):
    timing = Timing(drop_fraction=0.2, silences_s=[(1, 1.5)])
    truth = synthesize(tmp_path / "bag", Scenario(**SHORT_SCENARIO, cameras=["wrist"], wrist=timing))
    recorded = read_topic(truth, WRIST_TOPIC)
    assert recorded.stamp_ns.tolist() == truth.exposure_ns[WRIST_FEATURE].tolist()
    increments = np.diff(recorded.sequence_numbers)
    assert increments.tolist() == np.rint(np.diff(recorded.stamp_ns) * 30 / 1e9).tolist()
    assert increments.max() > 15
    assert np.count_nonzero(increments > 1) > 3


@pytest.mark.slow
def test_synthesize_same_scenario_writes_same_bytes(tmp_path):
    scenario = Scenario(**SHORT_SCENARIO, joint_noise_rad=0.001, environment_state=True)
    first, second = (find_mcap_file(synthesize(tmp_path / parent / "take", scenario)) for parent in "ab")
    assert first.read_bytes() == second.read_bytes()
