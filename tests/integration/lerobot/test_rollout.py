"""`clapboard rollout` on the simulator, with a real LeRobot checkpoint. All tests examine the same rollout.

As in the README's install, the nodes run without LeRobot, and the policy in an environment without Clapboard.
"""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.dataset.sidecar.model import CALIBRATION_FILE, ROWS_FILE
from clapboard.episodes.settings import AcceptanceRules
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.images.recorded_clip import read_rgb_frame
from clapboard.interpreter.worker_process import WorkerProcess
from clapboard.recording.reader import Recording, open_recording
from clapboard.rig.loader import load_rig
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from tests.support.interpreter.environments import create_lerobot_environment
from tests.support.ros import open_private_ros
from tests.support.station.rollout import LENIENT_GAPS, LENIENT_POLICY, ArbiterClient

pytestmark = [pytest.mark.ros, pytest.mark.timeout(600)]

WORLD_KEY, WRIST_KEY, STATE_KEY = "observation.images.world", "observation.images.wrist", "observation.state"
LATENCIES_MS = {WORLD_KEY: 45, WRIST_KEY: 0}
EXPORTED_JOINTS = ("wrist", "shoulder")
MIN_COMPARED_ROWS = 6
TIMEOUT_S = 300


@dataclass
class FinishedRollout:
    directory: Path
    recording: Recording
    # The rows of the provenance table of the export of `recording`.
    provenance: list[dict]
    # Serves tests.support.interpreter.stock_lerobot.
    reference: WorkerProcess
    # The times of the observations that the policy received within complete takes.
    observed_ns: list[int]
    # What `clapboard rollout` printed.
    output: str

    def read_frame(self, row_index):
        """Return a row of the export of `recording`, as LeRobot loads it."""
        directory = str(self.directory / "exported")
        return self.reference.call("read_frame", TIMEOUT_S, dataset_directory=directory, row_index=row_index)

    def load_matching_rows(self):
        """Return (row index, saved policy input) for a sample of the observations that export has a row for."""
        row_ns = np.array([entry["row_ns"] for entry in self.provenance if entry["feature"] == WORLD_KEY])
        matching_ns = [time_ns for time_ns in self.observed_ns if np.abs(row_ns - time_ns).min() < 0.5e6]
        assert len(matching_ns) >= MIN_COMPARED_ROWS
        return [
            (int(np.abs(row_ns - time_ns).argmin()), dict(np.load(self.directory / f"inputs/{time_ns}.npz")))
            for time_ns in matching_ns[:: len(matching_ns) // MIN_COMPARED_ROWS]
        ]


def write_rigs(directory):
    """Write export.yaml with sizes, latencies and clocks, and rollout.yaml, which gets them from the dataset."""
    rig = parse_yaml(load_rig("sim").text, "sim").data
    rig["devices"]["sim"] |= {"width": 160, "height": 120, "trial_s": 1.5, "rest_s": 0.1}
    rig["features"][WORLD_KEY] |= {"crop": {"x": 20, "y": 10, "width": 128, "height": 96}, "rotate": 90}
    rig |= {"gaps": LENIENT_GAPS, "policy": rig["policy"] | LENIENT_POLICY}
    (directory / "rollout.yaml").write_text(dump_yaml(rig))
    for key, latency_ms in LATENCIES_MS.items():
        rig["features"][key] |= {"resize": {"width": 48, "height": 64}, "latency_ms": latency_ms}
    for feature in rig["features"].values():
        feature["clock"] = "shared"
    (directory / "export.yaml").write_text(dump_yaml(rig))


def export_recording(recording_directory, dataset_directory, **options):
    """Export with the export.yaml beside `dataset_directory`."""
    rig = str(dataset_directory.with_name("export.yaml"))
    settings = ExportSettings(dataset_directory, rig=rig, joints=EXPORTED_JOINTS, worker_count=1, **options)
    export_dataset([recording_directory], settings)


def export_training_dataset(directory):
    scenario = Scenario(takes=["success"], size=(160, 120), rest_s=0.4)
    synthesize(directory / "demonstration", scenario)
    export_recording(directory / "demonstration", directory / "training_data", fps=15)
    # With exposure_to_arrival_ms, the latency would follow the receive delay, which varies on a loaded machine.
    calibration_path = directory / "training_data" / CALIBRATION_FILE
    calibration = parse_yaml(calibration_path.read_text(), "calibration").data
    for latency in calibration["latency"].values():
        latency.pop("exposure_to_arrival_ms", None)
    calibration_path.write_text(dump_yaml(calibration))


def list_observed_times_ns(mark_messages, inputs_directory):
    """Return the times of the saved observations that lie well inside a complete take."""
    stamps_ns = [json.loads(message.data)["stamp_ns"] for message in mark_messages]
    # The last mark may not be recorded yet, and the policy learns of a take slightly after its start.
    takes_ns = list(zip(stamps_ns[0::2], stamps_ns[1:-1:2], strict=False))
    times_ns = sorted(int(path.stem) for path in inputs_directory.glob("[0-9]*.npz"))
    return [time_ns for time_ns in times_ns if any(start + 500e6 < time_ns < end - 100e6 for start, end in takes_ns)]


def run_rollout(ros, directory):
    """Start the rollout, arm it, and kill the policy after enough observations. Returns their times and the output."""
    from std_msgs.msg import String

    client, marks = ArbiterClient(ros, "/sim"), ros.collect_messages(String, "/sim/clapboard/marks")
    options = ["--checkpoint", "checkpoint", "--dataset", "training_data", "--out", "out", "--save-inputs", "inputs"]
    process = ros.start_clapboard("rollout", "--rig", "rollout.yaml", *options, cwd=directory)
    ros.spin_until(lambda: "Ready:" in process.output or process.poll() is not None, "the policy", TIMEOUT_S)
    assert "clapboard arm policy --namespace /sim" in process.output
    assert not marks
    ros.start_clapboard("arm", "policy", "--namespace", "/sim", "--timeout", 60).finish()
    client.wait_for_control("policy")
    ros.spin_until(lambda: len(list_observed_times_ns(marks, directory / "inputs")) >= 2 * MIN_COMPARED_ROWS, "takes")
    next(child for child in process.list_process_tree() if ".policy" in child.cmdline()).kill()
    client.wait_for_control("nobody")
    return list_observed_times_ns(marks, directory / "inputs"), process.finish(status=2)


@pytest.fixture(scope="module")
def rollout(tmp_path_factory):
    pytest.importorskip("rclpy")
    directory = tmp_path_factory.mktemp("rollout")
    # The rollout finds this environment in its working directory.
    python = create_lerobot_environment(directory / ".venv-lerobot")
    with closing(WorkerProcess(python, "stock_lerobot", "The reference")) as reference:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("OMP_NUM_THREADS", "1")
            monkeypatch.setenv("TORCH_HOME", str(directory / "torch"))
            # As a sourced ROS does, this names packages that were built for the nodes' Python.
            monkeypatch.setenv("PYTHONPATH", str(Path(np.__file__).parents[1]))
            write_rigs(directory)
            export_training_dataset(directory)
            paths = {"dataset_directory": str(directory / "training_data"), "directory": str(directory / "checkpoint")}
            reference.call("save_checkpoint", TIMEOUT_S, **paths)
            with open_private_ros(tmp_path_factory.mktemp("ros")) as ros:
                observed_ns, output = run_rollout(ros, directory)
            recording = open_recording(next((directory / "out").iterdir()))
            acceptance = AcceptanceRules(keep_failed=True, policy_takes="include")
            export_recording(recording.path, directory / "exported", acceptance=acceptance)
        provenance = pq.read_table(directory / "exported" / ROWS_FILE).to_pylist()
        yield FinishedRollout(directory, recording, provenance, reference, observed_ns, output)


def test_policy_environment_lacks_clapboard(rollout):
    assert not rollout.reference.call("has_module", TIMEOUT_S, name="clapboard")


def test_killed_policy_process_is_reported(rollout):
    assert "The policy process was ended by signal 9" in rollout.output


def test_loading_checkpoint_downloads_no_weights(rollout):
    assert not (rollout.directory / "torch").exists()


def test_policy_runs_at_training_datasets_fps(rollout):
    assert np.median(np.diff(rollout.observed_ns)) > 60e6


def test_observed_state_and_task_match_export(rollout):
    for row_index, inputs in rollout.load_matching_rows():
        assert inputs[STATE_KEY] == pytest.approx(rollout.read_frame(row_index)[STATE_KEY], abs=1e-3)
        assert str(inputs["task"]).startswith("push the")


@pytest.mark.parametrize("key", [WORLD_KEY, WRIST_KEY])
def test_observed_image_matches_export(rollout, key):
    camera = load_rig(rollout.directory / "export.yaml").rig.cameras[key]
    stream = rollout.recording.get_image_stream(camera.topic)
    message_indices = [entry["before_index"] for entry in rollout.provenance if entry["feature"] == key]
    for row_index, inputs in rollout.load_matching_rows():
        assert np.array_equal(inputs[key], read_rgb_frame(stream, camera, message_indices[row_index]))
        compression_error = inputs[key] - rollout.read_frame(row_index)[key].transpose(1, 2, 0) * 255
        assert np.abs(compression_error).mean() < 7
        assert abs(compression_error.mean()) < 3


def test_action_matches_stock_lerobot(rollout):
    for row_index, inputs in rollout.load_matching_rows():
        frame = rollout.read_frame(row_index)
        # The uncompressed images are used, since an untrained network amplifies compression errors.
        for key in (WORLD_KEY, WRIST_KEY):
            frame[key] = inputs[key].transpose(2, 0, 1) / np.float32(255)
        expected = rollout.reference.call("select_action", TIMEOUT_S, frame=frame)
        assert inputs["action"] == pytest.approx(expected, abs=1e-3)


def test_only_exported_joints_move(rollout):
    commands = np.array([message.position for _, message in rollout.recording.iter_messages("/sim/joint_command")])
    shoulder_range, elbow_range, wrist_range = np.ptp(commands, axis=0)
    assert elbow_range == 0
    assert shoulder_range > 0.01
    assert wrist_range > 0.01
