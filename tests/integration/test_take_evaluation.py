"""The console, `inspect`, review and export agree about every take."""

import httpx
import numpy as np
import pytest

from clapboard.export.pipeline import preview_export
from clapboard.export.settings import ExportSettings
from clapboard.quality.inspection.summary import inspect_recording
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.station.console.take_validation import validate_takes
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.episodes.takes import add_depth_images
from tests.support.web.review import serve_review

TAKE_STARTS_S = (0.5, 3, 5.5, 8)
DEPTH_FEATURE = "  observation.images.depth: {topic: /depth/image}\n"
RIG_TEXTS = {
    "last": RIG_TEXT + DEPTH_FEATURE,
    "first": RIG_TEXT.replace("features:\n", "features:\n" + DEPTH_FEATURE),
}


@pytest.fixture(scope="module", params=[("16UC1", "last"), ("mono16", "last"), ("mono16", "first")], ids="-".join)
def directory(request, tmp_path_factory):
    """Four takes: complete, with a gap in the depth camera, with a gap in the color camera, and failed."""
    encoding, depth_position = request.param
    color_times_s = np.r_[make_sample_times(6, 30), make_sample_times(10, 30, 6.5)]
    depth_times_s = np.r_[make_sample_times(3.5, 30), make_sample_times(10, 30, 4)]
    bag = BagBuilder().add_images("/cam/compressed", color_times_s)
    add_depth_images(bag, "/depth/image", depth_times_s, encoding)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(10, 30), JOINT_NAMES, lambda time_s: [time_s, 0])
    for start_s in TAKE_STARTS_S:
        bag.add_mark(start_s, "start", task="wave").add_mark(start_s + 1.5, "stop", success=start_s != 8)
    return bag.write_recording(tmp_path_factory.mktemp("evaluation") / "monday", RIG_TEXTS[depth_position])


# Each of these returns one entry per take: the message of its exclusion reason, or None if it becomes an episode.
def get_export_reasons(directory, include_depth=False):
    sidecar = preview_export([directory], ExportSettings(include_depth=include_depth, worker_count=1), None).sidecar
    reasons = {episode.take_number: None for episode in sidecar.episodes}
    reasons |= {entry.take_number: entry.reason for entry in sidecar.excluded_takes}
    return [reasons[number] for number in sorted(reasons)]


def get_inspect_reasons(directory, include_depth=False):
    return [take.reason for take in inspect_recording(directory, include_depth=include_depth).takes]


def get_review_reasons(directory, include_depth=False):
    with serve_review(directory, include_depth=include_depth) as url:
        takes = httpx.get(f"{url}api/recordings/0", trust_env=False, timeout=90).json()["takes"]
    return [None if take["episode_count"] else take["exclusions"][0]["message"] for take in takes]


def get_console_reasons(directory):
    recording, start_times_ns = open_recording(directory), [to_timestamp_ns(start_s) for start_s in TAKE_STARTS_S]
    validations = validate_takes(recording, parse_rig(recording.rig_text, "the test's rig"), start_times_ns)
    return [validations[start_ns].exclusion_reason for start_ns in start_times_ns]


@pytest.mark.parametrize("get_reasons", [get_console_reasons, get_inspect_reasons, get_review_reasons])
def test_depth_gap_excludes_no_take_by_default(directory, get_reasons):
    expected_reasons = get_export_reasons(directory)
    assert [reason is None for reason in expected_reasons] == [True, True, False, False]
    assert get_reasons(directory) == expected_reasons


@pytest.mark.parametrize("get_reasons", [get_inspect_reasons, get_review_reasons])
def test_depth_gap_excludes_take_when_depth_is_exported(directory, get_reasons):
    expected_reasons = get_export_reasons(directory, include_depth=True)
    assert [reason is None for reason in expected_reasons] == [True, False, False, False]
    assert get_reasons(directory, include_depth=True) == expected_reasons
