"""Feature selection and take evaluation."""

import json

import numpy as np
import pytest

from clapboard.episodes.evaluation import ExclusionCode, evaluate_takes
from clapboard.episodes.feature_selection import select_exported_features
from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.timeline.builder import build_timeline
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, build_simple_bag, make_sample_times
from tests.support.episodes.takes import add_depth_images, get_spans_s

WORLD, DEPTH = "observation.images.world", "observation.images.depth"
DEPTH_FEATURE = f"{DEPTH}: {{topic: /depth/image}}"
DEPTH_RIG_TEXT = f"{RIG_TEXT}  {DEPTH_FEATURE}\n"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Five takes: complete, with a camera dropout from 4 to 5 s, failed, discarded and unfinished."""
    times_s = make_sample_times(10, 30)
    camera_times_s = np.r_[make_sample_times(4, 30), make_sample_times(10, 30, 5)]
    bag = add_depth_images(BagBuilder().add_images("/cam/compressed", camera_times_s), "/depth/image", times_s)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, times_s, JOINT_NAMES, lambda time_s: [time_s, 0])
    bag.add_mark(0.5, "start", operator="left").add_mark(2, "stop").add_mark(3, "start").add_mark(5.3, "stop")
    bag.add_mark(6, "start").add_mark(7, "stop", success=False).add_mark(7.5, "start").add_mark(8, "discard")
    return open_recording(bag.add_mark(9, "start").write_recording(tmp_path_factory.mktemp("evaluation") / "bag"))


def select_features(recording, rig_text=DEPTH_RIG_TEXT, **options):
    return select_exported_features(recording, parse_rig(rig_text, "the test's rig"), **options)


def evaluate_recording(recording, settings=None, rules=None, **selection_options):
    features = select_features(recording, **selection_options)
    return evaluate_takes(build_timeline(recording, features.timeline_rig), features, settings, rules)


@pytest.mark.parametrize(
    ("options", "expected_codes"),
    [
        ({}, [None, "gap", "failed"]),
        ({"rules": AcceptanceRules(keep_failed=True)}, [None, "gap", None]),
        ({"rules": AcceptanceRules(on_gap="split")}, [None, None, "failed"]),
        ({"rules": AcceptanceRules(metadata_filters={"operator": ("l*",)})}, [None, "filtered", "failed"]),
        ({"settings": SegmentationSettings(min_length_s=2)}, ["too_short", "gap", "failed"]),
        ({"settings": SegmentationSettings(max_length_s=1)}, ["too_long", "gap", "failed"]),
        ({"excluded": [WORLD], "needs_lead_camera": True}, [None, None, "failed"]),
    ],
)
def test_evaluate_takes_gives_exclusion_codes(recording, options, expected_codes):
    codes = [result.exclusion and result.exclusion.code for result in evaluate_recording(recording, **options).takes]
    assert codes == [*expected_codes, "discarded", "unfinished"]


def test_exclusion_is_outcome_only_for_failed_discarded_and_unfinished(recording):
    reasons = [result.exclusion for result in evaluate_recording(recording).takes[1:]]
    assert [reason.is_outcome for reason in reasons] == [False, True, True, True]


def test_split_take_has_span_for_gap_and_for_each_side(recording):
    result = evaluate_recording(recording, rules=AcceptanceRules(on_gap="split")).takes[1]
    assert get_spans_s(result.spans) == [(3, 4), (4, 5), (5, 5.3)]
    assert get_spans_s(result.accepted_spans) == [(3, 4)]
    assert [span.exclusion.code for span in result.excluded_spans] == [ExclusionCode.GAP, ExclusionCode.TOO_SHORT]


def test_select_features_excludes_depth_by_default(recording):
    features = select_features(recording)
    assert list(features.timeline_rig.cameras) == [WORLD]
    assert features.excluded_depth_cameras == (DEPTH,)


@pytest.mark.parametrize("options", [{"include_depth": True}, {"required": [DEPTH]}])
def test_select_features_includes_requested_depth(recording, options):
    assert list(select_features(recording, **options).exported_rig.cameras) == [WORLD, DEPTH]


def test_select_features_of_depth_only_rig_selects_depth(recording):
    features = select_features(recording, f"features: {{{DEPTH_FEATURE}}}")
    assert features.is_depth_only
    assert list(features.exported_rig.features) == [DEPTH]


def test_select_features_keeps_excluded_lead_camera_and_action_on_timeline(recording):
    features = select_features(recording, excluded=[WORLD, "action"], needs_lead_camera=True)
    assert list(features.exported_rig.features) == ["observation.state"]
    assert list(features.timeline_rig.features) == [WORLD, "observation.state", "action"]


@pytest.mark.parametrize(
    ("interval_s", "expected_span_s"), [((5.2, 6), (5, 6.5)), ((3, 3.8), (2.5, 4)), ((1, 2), (0.5, 2.5))]
)
def test_roll_that_reaches_camera_gap_is_shortened(recording, tmp_path, interval_s, expected_span_s):
    (tmp_path / "takes.csv").write_text("start_s,end_s\n{},{}".format(*interval_s))
    settings = SegmentationSettings(annotations=tmp_path / "takes.csv", pre_roll_s=0.5, post_roll_s=0.5)
    (result,) = evaluate_recording(recording, settings).takes
    assert get_spans_s(result.accepted_spans) == get_spans_s([result.take]) == [expected_span_s]


@pytest.mark.parametrize("roll_s", [0.6, 1.0])
def test_roll_that_reaches_follower_gap_is_shortened(tmp_path, roll_s):
    bag = build_simple_bag(4).add_mark(1.5, "start").add_mark(2.5, "stop")
    for time_s in make_sample_times(4, 10):
        status = {
            "arm": "follower",
            "commands": "/command",
            "mode": "following" if 0.95 < time_s < 3.05 else "disarmed",
        }
        bag.add_scalar("/clapboard/followers", float(time_s), json.dumps(status))
    recording = open_recording(bag.write_recording(tmp_path / "bag"))
    settings = SegmentationSettings(pre_roll_s=roll_s, post_roll_s=roll_s)
    (result,) = evaluate_recording(recording, settings, rig_text=RIG_TEXT).takes
    assert get_spans_s(result.accepted_spans) == [(1, 3)]
