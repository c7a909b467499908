"""Decisions about clocks, through export, against generated ground truth."""

from functools import cache

import numpy as np
import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import ROWS_FILE, read_sidecar
from clapboard.dataset.sidecar.table_reader import TableReader
from clapboard.errors import ClapboardError
from clapboard.rig.calibration import Latency
from clapboard.rig.loader import parse_rig
from tests.support.bags import START_NS, BagBuilder, make_sample_times
from tests.support.command import run_clapboard
from tests.support.exports import add_take, export_recordings
from tests.support.worlds.recordings import CAMERA, load_timeline, make_world

pytestmark = pytest.mark.slow

TOPICS = {"camera": "/cam", "state": "/joint_states", "command": "/command"}
DURATION_S = 10
# Rendering and optical flow dominate the time of these tests. A row is 67 ms.
FPS = 15
MAX_ERROR_MS = 8
# The follower's lag is about 70 ms.
get_world = cache(lambda: make_world("fixed", seed=1, duration_s=DURATION_S, disturbance=None, rate_hz=FPS))


def build_rig_text(**rig_keys):
    """Return a rig in which each stream of TOPICS has its entry of `rig_keys`."""
    features = {"camera": CAMERA, "state": "observation.state", "command": "action"}
    lines = [f"  {features[name]}: {{topic: {topic}, {rig_keys.get(name, '')}}}" for name, topic in TOPICS.items()]
    return "\n".join([f"fps: {FPS}", "features:", *lines])


def build_bag(clocks=None, delays=None, wall=lambda time_s: time_s, is_image_static=False):
    """Return the world's streams, in arrival order. The last column of the state and the action is its true time.

    `clocks` and `delays` give a stream's clock error and its extra delay in seconds, as a number or a function of the
    time. `wall` maps the true time to the recorder's clock.
    """
    world, rng, messages = get_world(), np.random.default_rng(0), []
    for name, topic in TOPICS.items():
        times_s = world.exposures_s if name == "camera" else make_sample_times(DURATION_S, 100)
        errors_s, delays_s = (
            value(times_s) if callable(value := (faults or {}).get(name, 0)) else value for faults in (clocks, delays)
        )
        arrivals_s = times_s + delays_s + (0.02 if name == "camera" else 0.001) + rng.exponential(3e-4, len(times_s))
        if name == "camera":
            jpegs = [world.jpegs[0]] * len(times_s) if is_image_static else world.jpegs
            type_name, contents = "CompressedImage", [{"format": "jpeg", "data": jpeg} for jpeg in jpegs]
        else:
            positions = np.c_[
                world.motion.read_encoders("measured" if name == "state" else "commanded", times_s), times_s
            ]
            type_name, contents = "JointState", [{"name": list("abcdeft"), "position": row} for row in positions]
        for stamp_s, arrival_s, fields in zip(times_s + errors_s, arrivals_s, contents, strict=True):
            messages.append(
                (arrival_s, topic, type_name, {"header": {"stamp": START_NS + round(stamp_s * 1e9)}, **fields})
            )
    bag = BagBuilder()
    for arrival_s, topic, type_name, fields in sorted(messages, key=lambda message: message[0]):
        bag.add_message(topic, f"sensor_msgs/msg/{type_name}", wall(arrival_s), fields)
    return bag


def measure_export_error_ms(recording, dataset_directory, **options):
    """Export `recording`, and return the largest error of any row's image or action against its state."""
    export_recordings([recording], dataset_directory, **options)
    dataset, errors_s = open_dataset(dataset_directory), []
    for episode in range(len(dataset)):
        values, table = dataset.values(episode), TableReader(dataset_directory, ROWS_FILE).read_episode(episode)
        frames = np.array(table["before_index"])[np.array(table["feature"].to_pylist()) == CAMERA]
        state_s, action_s = values["observation.state"][:, -1], values["action"][:, -1]
        # A command is held for up to its period of 10 ms.
        errors_s += [np.abs(get_world().exposures_s[frames] - state_s), np.abs(state_s - action_s - 0.005) - 0.005]
    return 1000 * np.concatenate(errors_s).max()


def record_faults(directory, rig_text=None, **faults):
    """Write a recording with one take and the `faults` of `build_bag`, and return `directory`."""
    return add_take(build_bag(**faults), 8.5, 9.5).write_recording(directory, rig_text=rig_text or build_rig_text())


# Only the images decide these.
IMAGE_FAULTS = {
    "state clock 20 ms behind": {"clocks": {"state": -0.02}},
    "state and command clock 100 ms behind": {"clocks": {"state": -0.1, "command": -0.1}},
    "state 300 ms late": {"delays": {"state": 0.3}},
    "camera 300 ms late": {"delays": {"camera": 0.3}},
    "camera queue": {"delays": {"camera": lambda time_s: 0.0024 * time_s}},
}
# These are decided with static images, which are faster to measure.
COMMAND_FAULTS = {
    "state clock 100 ms behind": {"clocks": {"state": -0.1}},
    "state clock 200 ms behind": {"clocks": {"state": -0.2}},
    "command clock 600 ms behind": {"clocks": {"command": -0.6}},
    "state 1.2 s late": {"delays": {"state": 1.2}},
    "command 300 ms late": {"delays": {"command": 0.3}},
    "everything 300 ms late": {"delays": dict.fromkeys(TOPICS, 0.3)},
    "state queue": {"delays": {"state": lambda time_s: 0.0024 * time_s}},
    "command drift": {"clocks": {"command": lambda time_s: -0.0024 * time_s}},
}


@pytest.mark.parametrize("fault", IMAGE_FAULTS | COMMAND_FAULTS)
def test_export_with_deciding_lags_is_aligned(tmp_path, fault):
    faults = (IMAGE_FAULTS | COMMAND_FAULTS)[fault]
    recording = record_faults(tmp_path / "take", is_image_static=fault in COMMAND_FAULTS, **faults)
    assert measure_export_error_ms(recording, tmp_path / "dataset") < MAX_ERROR_MS


@pytest.mark.parametrize(
    ("name", "faults", "clock"),
    [
        ("command", {"clocks": {"command": -0.1}}, "foreign"),
        ("state", {"delays": {"state": 0.3}}, "shared"),
        ("camera", {"delays": {"camera": 0.3}}, "shared"),
    ],
)
def test_export_without_deciding_lags_raises_until_rig_sets_clock(tmp_path, name, faults, clock):
    recording = record_faults(tmp_path / "take", is_image_static=True, **faults)
    with pytest.raises(ClapboardError, match=f"give {TOPICS[name]} 'clock: shared' .* 'clock: foreign'"):
        export_recordings([recording], tmp_path / "dataset")
    (tmp_path / "rig.yaml").write_text(build_rig_text(**{name: f"clock: {clock}"}))
    assert measure_export_error_ms(recording, tmp_path / "dataset", rig=str(tmp_path / "rig.yaml")) < MAX_ERROR_MS


def test_export_with_link_delay_equal_to_camera_latency_raises(tmp_path):
    recording = record_faults(tmp_path / "take", clocks={"camera": 0.072}, delays={"camera": 0.072, "state": 0.072})
    with pytest.raises(ClapboardError, match="give /joint_states 'clock: shared'"):
        export_recordings([recording], tmp_path / "dataset")


def test_export_with_undecided_clock_within_a_row_warns(tmp_path):
    recording = record_faults(tmp_path / "take", clocks={"state": -0.02}, is_image_static=True)
    result = run_clapboard("export", recording, "--out", tmp_path / "dataset", "--workers", "1")
    assert "rows can be misaligned" in " ".join((result.stdout + result.stderr).split())


def test_pooled_latency_does_not_absorb_an_undecided_clock(tmp_path):
    """The latency comes from other recordings, whose state need not have had this one's offset."""
    recording = record_faults(tmp_path / "take", clocks={"state": -0.1, "command": -0.1}, is_image_static=True)
    timeline = load_timeline(recording).with_latencies({CAMERA: Latency(latency_ms=10, source="pooled")})
    with pytest.raises(ClapboardError, match="/joint_states and /command"):
        timeline.require_decided_clocks()


def test_init_with_deciding_lags_writes_the_clock(tmp_path):
    recording = record_faults(tmp_path / "take", clocks={"state": -0.2}, is_image_static=True)
    rig = parse_rig(run_clapboard("init", recording, "--out", "-").stdout, "rig")
    assert [source.clock for source in rig.sources["observation.state"]] == ["foreign"]


def write_stepped_bag(directory, step_s, local_streams, take_spans_s, **writer_options):
    """Write another tool's bag and its rig. The wall clock steps at 5.003 s, and stamps `local_streams`."""

    def compute_step_s(time_s):
        return step_s * (time_s > 5.003)

    clocks = dict.fromkeys(local_streams, compute_step_s)
    bag = build_bag(clocks, wall=lambda time_s: time_s + compute_step_s(time_s), is_image_static=True)
    for span_s in take_spans_s:
        add_take(bag, *(time_s + compute_step_s(time_s) for time_s in span_s))
    (directory / "rig.yaml").write_text(build_rig_text())
    return bag.write_external_mcap(directory / "bag.mcap", **writer_options)


@pytest.mark.parametrize(
    ("step_s", "local_streams"),
    [
        (-0.04, TOPICS),
        (-0.04, ["camera"]),
        (0.04, ["state"]),
        (2, ["state"]),
        (-0.04, []),
    ],
)
def test_export_with_wall_step_in_external_bag_is_aligned(tmp_path, step_s, local_streams):
    path = write_stepped_bag(tmp_path, step_s, local_streams, [(4.5, 6)], sort_by_time=False)
    assert measure_export_error_ms(path, tmp_path / "dataset", rig=str(tmp_path / "rig.yaml")) < MAX_ERROR_MS


@pytest.mark.parametrize(("step_s", "local_streams"), [(-0.04, TOPICS), (-0.04, ["state"]), (-0.7, TOPICS)])
def test_export_with_wall_step_in_sorted_bag_excludes_only_its_take(tmp_path, step_s, local_streams):
    path = write_stepped_bag(tmp_path, step_s, local_streams, [(1, 2), (4.5, 6), (8, 9)])
    assert measure_export_error_ms(path, tmp_path / "dataset", rig=str(tmp_path / "rig.yaml")) < MAX_ERROR_MS
    (excluded,) = read_sidecar(tmp_path / "dataset").excluded_takes
    assert "clock stepped" in excluded.reason
