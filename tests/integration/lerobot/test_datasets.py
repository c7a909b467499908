"""Stock LeRobot loads, edits and trains on what Clapboard writes. The tests share one file to import it only once."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pytest

from clapboard import open_dataset, to_channels_first
from clapboard.dataset.lerobot import video_packing
from clapboard.dataset.model import Column
from clapboard.dataset.policies import format_training_command
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.dataset.splits import select_held_out_episodes
from clapboard.episodes.settings import AcceptanceRules
from clapboard.export.convert.importer import ImportSettings, import_dataset
from clapboard.export.pipeline import export_dataset
from clapboard.export.reference_dataset import read_reference_dataset
from clapboard.export.settings import ExportSettings
from clapboard.images.recorded_clip import read_rgb_frame
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import load_rig
from clapboard.sim.runner import PlannedTake
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from tests.support.bags import build_simple_bag
from tests.support.command import run_clapboard, run_clapboard_process
from tests.support.datasets import (
    ACTION,
    DEPTH,
    DEPTH_SPEC,
    JOINTS,
    SHAPE,
    SPEC,
    STATE,
    WORLD,
    WRIST,
    assert_dataset,
    assert_image,
    edit_json,
    make_episodes,
    render_depth_image,
    render_image,
    run_with_peer_packages,
    write_dataset,
)
from tests.support.episodes.subtasks import STEPS_RIG_TEXT, add_stepped_take
from tests.support.exports import add_take, export_recordings
from tests.support.poses import format_rig
from tests.support.rollouts import add_control_states
from tests.support.timelines import load_timeline

pytestmark = pytest.mark.lerobot

EPISODES = make_episodes()
TRAINING_STEP_COUNT = 2
SHORT_TRAINING_OPTIONS = (
    f"--steps={TRAINING_STEP_COUNT} --batch_size=2 --num_workers=0 --policy.device=cpu "
    "--policy.pretrained_backbone_weights=null --save_checkpoint=false"
)
SMALL_MODEL_OPTIONS = {
    "act": "--policy.dim_model=32 --policy.dim_feedforward=32 --policy.n_encoder_layers=1 "
    "--policy.n_vae_encoder_layers=1",
    "diffusion": "--policy.down_dims=[16,32] --policy.diffusion_step_embed_dim=16",
}
# The main environment has the latest libraries, as users do. This one has only the versions that LeRobot allows.
MAIN_PYTHON = Path(__file__).parents[3] / ".venv/bin/python"
OLD_LEROBOT_TO_NPZ_SCRIPT = """
import sys
import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

dataset = LeRobotDataset("local/old", root=sys.argv[1])
frames = [dataset[index] for index in range(len(dataset))]
np.savez(sys.argv[2], **{key: np.array([np.asarray(frame[key]) for frame in frames]) for key in frames[0]})
print(CODEBASE_VERSION, *dataset.meta.stats["action"]["mean"])
"""


class SimulatedRecording(NamedTuple):
    directory: Path
    ground_truth: object


@pytest.fixture(scope="module", autouse=True)
def _isolate_hugging_face_home(tmp_path_factory):
    """LeRobot and its libraries read the location of their caches when they are imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        yield


@pytest.fixture(scope="module")
def unpacked_directory(tmp_path_factory):
    """EPISODES, written by Clapboard with one video file per episode and camera."""
    directory = tmp_path_factory.mktemp("unpacked") / "dataset"
    write_dataset(directory, EPISODES)
    return directory


@pytest.fixture(scope="module")
def packed_directory(tmp_path_factory):
    """EPISODES, written by Clapboard with one video file per camera."""
    directory = tmp_path_factory.mktemp("packed") / "dataset"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(video_packing, "MAX_UNPACKED_EPISODE_COUNT", 2)
        write_dataset(directory, EPISODES)
    assert len(list(directory.rglob("*.mp4"))) == len(SPEC.cameras)
    return directory


@pytest.fixture(params=["unpacked", "packed"])
def directory(request):
    return request.getfixturevalue(f"{request.param}_directory")


@pytest.fixture(scope="module")
def stock_directory(tmp_path_factory):
    """The first two EPISODES, written by LeRobot with its defaults: AV1, with episodes that share files."""
    return write_with_lerobot(tmp_path_factory.mktemp("stock") / "dataset", EPISODES[:2])


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Three successful takes on the simulated rig."""
    directory = tmp_path_factory.mktemp("sim") / "recording"
    takes = [PlannedTake("success", task="push the cube")] * 3
    scenario = Scenario(takes, rest_s=0.3, size=(96, 72), picture_noise=0)
    return SimulatedRecording(directory, synthesize(directory, scenario))


@pytest.fixture(scope="module")
def command_export(recording, tmp_path_factory):
    """The directory and the standard output of `clapboard export` on the simulated recording."""
    directory = tmp_path_factory.mktemp("export") / "dataset"
    options = ("--out", directory, "--val", 0.3, "--policy", "act")
    return directory, run_clapboard_process("export", recording.directory, *options, python=MAIN_PYTHON).stdout


@pytest.fixture(scope="module")
def v3_export(recording, tmp_path_factory):
    return open_dataset(export_two_joints(recording, tmp_path_factory.mktemp("v3") / "dataset"))


def write_with_lerobot(directory, episodes, camera_dtype="video"):
    """Record `episodes` into `directory` with LeRobot's own writer, and return `directory`."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features = {key: {"dtype": "float32", "shape": (3,), "names": list(JOINTS)} for key in SPEC.columns}
    for camera in SPEC.cameras:
        features[camera] = {"dtype": camera_dtype, "shape": (48, 64, 3), "names": ["height", "width", "channels"]}
    use_videos = camera_dtype == "video"
    dataset = LeRobotDataset.create("local/stock", 30, features, directory, SPEC.robot_type, use_videos=use_videos)
    for episode in episodes:
        for row, number in enumerate(episode.clips[WORLD].numbers):
            values = {key: array[row] for key, array in episode.values.items()}
            images = {camera: render_image(camera, number) for camera in SPEC.cameras}
            dataset.add_frame(values | images | {"task": episode.task})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return directory


def load_with_lerobot(directory, **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset(f"local/{directory.name}", root=directory, **options)


def merge_with_lerobot(directories, output_directory):
    from lerobot.datasets.dataset_tools import merge_datasets

    return merge_datasets([load_with_lerobot(directory) for directory in directories], "local/merged", output_directory)


def export_two_joints(recording, directory, **settings):
    """Export two joints of `recording` with the last take held out, and return `directory`."""
    joints = ("wrist", "shoulder")
    export_settings = ExportSettings(directory, validation_fraction=0.3, joints=joints, worker_count=1, **settings)
    export_dataset([recording.directory], export_settings)
    return directory


def convert_tensor_to_rgb(tensor):
    """Convert LeRobot's [3, height, width] from 0 to 1 to [height, width, 3] from 0 to 255."""
    return tensor.permute(1, 2, 0).numpy() * 255


def assert_lerobot_frame(frame, episode, row):
    assert frame["task"] == episode.task
    assert float(frame["timestamp"]) == pytest.approx(row / SPEC.fps, abs=1e-6)
    for key, values in episode.values.items():
        np.testing.assert_array_equal(frame[key].numpy(), values[row].squeeze())
    for camera, clip in episode.clips.items():
        assert_image(convert_tensor_to_rgb(frame[camera]), camera, clip.numbers[row])


def assert_lerobot_dataset(dataset, episodes):
    expected_rows = [(episode, row) for episode in episodes for row in range(episode.length)]
    assert len(dataset) == len(expected_rows)
    assert dataset.num_episodes == len(episodes)
    for index, (episode, row) in enumerate(expected_rows):
        assert_lerobot_frame(dataset[index], episode, row)


def record_results(monkeypatch, module, function_name):
    """Patch the function to append each of its results to the list that this returns."""
    function, results = getattr(module, function_name), []

    def call_and_record(*arguments, **keywords):
        results.append(function(*arguments, **keywords))
        return results[-1]

    monkeypatch.setattr(module, function_name, call_and_record)
    return results


def run_training(command, policy, tmp_path, monkeypatch):
    """Run `command` for two steps with a small model. Returns the training and the evaluation episodes, or None."""
    from lerobot.scripts import lerobot_train

    dataset_pairs = record_results(monkeypatch, lerobot_train, "make_train_eval_datasets")
    step_results = record_results(monkeypatch, lerobot_train, "update_policy")
    extra_options = [*SHORT_TRAINING_OPTIONS.split(), *SMALL_MODEL_OPTIONS[policy].split()]
    monkeypatch.setattr(sys, "argv", [*shlex.split(command), *extra_options, f"--output_dir={tmp_path / 'run'}"])
    lerobot_train.train()
    assert len(step_results) == TRAINING_STEP_COUNT
    assert np.isfinite(step_results[-1][0].loss.val)
    (datasets,) = dataset_pairs
    return [
        None if dataset is None else sorted(dataset.episodes or range(dataset.num_episodes)) for dataset in datasets
    ]


def link_ffmpeg_libraries(directory):
    """Link PyAV's FFmpeg into `directory` under the standard names, and return a library path that finds them.

    LeRobot 0.3 needs this for torchcodec, because current torchvision no longer has its other video decoder.
    """
    bundled_directory = Path(av.__file__).parent.with_name("av.libs")
    for library in bundled_directory.glob("lib[as][vw]*"):
        (directory / re.sub(r"-[0-9a-f]+(\.so\.\d+).*", r"\1", library.name)).symlink_to(library)
    return os.pathsep.join(filter(None, [str(directory), str(bundled_directory), os.environ.get("LD_LIBRARY_PATH")]))


def test_lerobot_loads_every_frame(directory):
    assert_lerobot_dataset(load_with_lerobot(directory, video_backend="pyav"), EPISODES)


def test_lerobot_streams_every_frame_once(directory):
    from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset

    indices = []
    for frame in StreamingLeRobotDataset("local/streamed", root=directory):
        assert_lerobot_frame(frame, EPISODES[int(frame["episode_index"])], int(frame["frame_index"]))
        indices.append(int(frame["index"]))
    assert sorted(indices) == list(range(sum(episode.length for episode in EPISODES)))


def test_lerobot_merge_keeps_every_frame(directory, unpacked_directory, tmp_path):
    merge_with_lerobot([directory, unpacked_directory], tmp_path / "merged")
    assert_lerobot_dataset(load_with_lerobot(tmp_path / "merged"), EPISODES * 2)
    assert_dataset(open_dataset(tmp_path / "merged"), EPISODES * 2)


def test_lerobot_merge_of_exports_with_and_without_subtasks_keeps_language_column(tmp_path):
    from lerobot.datasets.language_render import active_at

    marked = add_stepped_take(build_simple_bag(1), 0.09, [0.21, 0.41], 0.61).write_recording(
        tmp_path / "a", STEPS_RIG_TEXT
    )
    export_recordings([marked], tmp_path / "marked")
    unmarked = add_take(build_simple_bag(1), 0.09, 0.21).write_recording(tmp_path / "b")
    export_recordings([unmarked], tmp_path / "unmarked", reference_directory=tmp_path / "marked")
    merged = merge_with_lerobot([tmp_path / "unmarked", tmp_path / "marked"], tmp_path / "merged")
    rows = [merged[index] for index in range(len(merged))]
    entries = [
        active_at(float(row["timestamp"]), persistent=row["language_persistent"], style="subtask") for row in rows
    ]
    assert [entry and entry["content"] for entry in entries] == [None] * 4 + ["reach"] * 4 + ["grasp"] * 6 + [
        "place"
    ] * 6


def test_lerobot_split_keeps_every_frame(directory, tmp_path):
    from lerobot.datasets.dataset_tools import split_dataset

    splits = split_dataset(load_with_lerobot(directory), {"train": 0.75, "val": 0.25}, tmp_path / "split")
    assert_lerobot_dataset(splits["train"], EPISODES[:3])
    assert_lerobot_dataset(splits["val"], EPISODES[3:])


def test_lerobot_delete_keeps_other_episodes_with_their_statistics(directory, tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes

    remaining_episodes = [EPISODES[0], *EPISODES[2:]]
    assert_lerobot_dataset(delete_episodes(load_with_lerobot(directory), [1], tmp_path / "deleted"), remaining_episodes)
    expected_mean = np.concatenate([episode.values[ACTION] for episode in remaining_episodes]).mean(axis=0)
    np.testing.assert_allclose(open_dataset(tmp_path / "deleted").stats[ACTION]["mean"], expected_mean, atol=1e-5)


def test_av1_dataset_merges_with_stock_dataset(stock_directory, tmp_path):
    write_dataset(tmp_path / "av1", EPISODES[2:], replace(SPEC, codec="av1"))
    assert_lerobot_dataset(merge_with_lerobot([stock_directory, tmp_path / "av1"], tmp_path / "merged"), EPISODES)


def test_dataset_matched_to_nonstandard_entries_merges(stock_directory, tmp_path):
    def mimic_v21_conversion(info):
        for key in SPEC.columns:
            info["features"][key] |= {"fps": 30, "names": {"motors": [f"{name}.pos" for name in JOINTS]}}
        for camera in SPEC.cameras:
            info["features"][camera] |= {"shape": [3, 48, 64], "names": ["channel", "height", "width"]}

    def reverse_joints(episode):
        return replace(episode, values={key: values[:, ::-1] for key, values in episode.values.items()})

    reference_directory = shutil.copytree(stock_directory, tmp_path / "reference")
    edit_json(reference_directory / "meta/info.json", mimic_v21_conversion)
    reference = read_reference_dataset(reference_directory)
    columns = dict.fromkeys(SPEC.columns, Column(JOINTS[::-1]))
    selection = reference.select_columns(replace(SPEC, robot_type="other", columns=columns, codec=reference.spec.codec))
    episodes = [selection.select_episode(reverse_joints(episode)) for episode in EPISODES[2:]]
    write_dataset(tmp_path / "matched", episodes, selection.spec)

    merged = merge_with_lerobot([reference_directory, tmp_path / "matched"], tmp_path / "merged")
    assert_lerobot_dataset(merged, EPISODES)


def test_lerobot_loads_depth_and_its_statistics_in_millimeters(tmp_path):
    write_dataset(tmp_path / "depth", make_episodes([6], DEPTH_SPEC), DEPTH_SPEC)
    dataset = load_with_lerobot(tmp_path / "depth")
    # LeRobot reads a missing value as the minimum depth of 10 mm.
    expected_mm = np.maximum([render_depth_image(row) * 1000 for row in range(6)], 10)
    np.testing.assert_allclose([dataset[row][DEPTH][0].numpy() for row in range(6)], expected_mm, atol=1.5)
    assert dataset.meta.stats[DEPTH]["mean"].item() == pytest.approx(expected_mm.mean(), rel=0.01)


def test_lerobot_loads_scalar_columns_at_fractional_fps(tmp_path):
    columns = {STATE: Column(JOINTS), ACTION: Column(("gripper",)), "next.done": Column(None, "bool")}
    spec = replace(SPEC, fps=29.97, columns=columns, cameras={WRIST: SHAPE})
    (episode,) = make_episodes([20], spec)
    write_dataset(tmp_path / "dataset", [episode], spec)
    frame = load_with_lerobot(tmp_path / "dataset")[19]
    assert frame[ACTION] == episode.values[ACTION][19, 0]
    assert frame["next.done"] == episode.values["next.done"][19]
    assert_image(convert_tensor_to_rgb(frame[WRIST]), WRIST, 19)


@pytest.mark.parametrize(
    ("policy", "fraction", "held_out_tasks", "expected_episodes"),
    [("act", 0.2, (), [[0, 1], [2, 3]]), ("diffusion", 0, (EPISODES[1].task,), [[0, 2], None])],
    ids=["act", "diffusion"],
)
def test_training_command_trains_only_on_training_episodes(
    policy, fraction, held_out_tasks, expected_episodes, tmp_path, monkeypatch
):
    tasks = [episode.task for episode in EPISODES]
    held_out = select_held_out_episodes(tasks, None, fraction, held_out_tasks)
    directory = tmp_path / "my data's directory"
    write_dataset(directory, make_episodes(held_out=np.flatnonzero(held_out)))
    command = format_training_command(policy, directory, SPEC, tasks, held_out, fraction)
    assert run_training(command, policy, tmp_path, monkeypatch) == expected_episodes


def test_frame_windows_equal_lerobot_delta_timestamps(stock_directory):
    offsets = {STATE: [-2, -1, 0], WORLD: [-5, 0], ACTION: list(range(7))}
    offsets_s = {key: [offset / SPEC.fps for offset in key_offsets] for key, key_offsets in offsets.items()}
    lerobot_dataset = load_with_lerobot(stock_directory, delta_timestamps=offsets_s, video_backend="pyav")
    dataset = open_dataset(stock_directory)
    for index in range(len(lerobot_dataset)):
        expected = lerobot_dataset[index]
        frame = dataset.frame(int(expected["episode_index"]), int(expected["frame_index"]), offsets)
        assert frame.keys() == expected.keys()
        assert frame.pop("task") == expected["task"]
        for key, value in frame.items():
            actual = to_channels_first(value) if key in SPEC.cameras else value
            np.testing.assert_array_equal(actual, expected[key].numpy())


@pytest.mark.parametrize(
    ("mode", "lerobot_mode"),
    [("mean_std", "MEAN_STD"), ("min_max", "MIN_MAX"), ("quantile", "QUANTILES"), ("quantile10", "QUANTILE10")],
)
def test_normalization_with_constant_joint_equals_lerobot(mode, lerobot_mode, tmp_path):
    import torch
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.processor import NormalizerProcessorStep
    from lerobot.utils.constants import IMAGENET_STATS

    episodes = make_episodes()
    for episode in episodes:
        episode.values[ACTION][:, 2] = 0.25
    write_dataset(tmp_path / "dataset", episodes)
    dataset, lerobot_stats = open_dataset(tmp_path / "dataset"), load_with_lerobot(tmp_path / "dataset").meta.stats
    lerobot_stats[WORLD] |= IMAGENET_STATS
    normalizer = NormalizerProcessorStep(
        {ACTION: PolicyFeature(FeatureType.ACTION, (3,)), WORLD: PolicyFeature(FeatureType.VISUAL, (3, 48, 64))},
        {FeatureType.ACTION: NormalizationMode[lerobot_mode], FeatureType.VISUAL: NormalizationMode.MEAN_STD},
        lerobot_stats,
    )
    actions, rgb = episodes[3].values[ACTION] + np.float32(0.001), dataset.frame(1, 2)[WORLD]
    for inverse, transform in ((False, dataset.stats.normalize), (True, dataset.stats.denormalize)):
        expected = normalizer._apply_transform(torch.from_numpy(actions), ACTION, FeatureType.ACTION, inverse=inverse)
        np.testing.assert_allclose(transform(ACTION, actions, mode), expected.numpy(), rtol=1e-6)
    expected = normalizer._apply_transform(torch.from_numpy(to_channels_first(rgb)), WORLD, FeatureType.VISUAL)
    np.testing.assert_allclose(dataset.stats.normalize(WORLD, rgb, "imagenet"), expected.numpy(), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_samples_load_in_forked_data_loader_workers(packed_directory):
    from torch.utils.data import DataLoader

    samples = open_dataset(packed_directory).samples(history=2, chunk=4)
    # This leaves a video open in the parent process before the fork.
    assert_image(samples[0][WRIST][-1], WRIST, 0)
    for batch in DataLoader(samples, batch_size=8, num_workers=2, multiprocessing_context="fork"):
        assert batch[ACTION].shape[1:] == (4, 3)
        for images, index in zip(batch[WRIST], batch["index"], strict=True):
            assert_image(images[-1].numpy(), WRIST, int(index))


def test_stock_video_and_image_datasets_import_together(stock_directory, tmp_path):
    image_directory = write_with_lerobot(tmp_path / "images", EPISODES[2:], camera_dtype="image")
    assert_dataset(open_dataset(stock_directory), EPISODES[:2])
    assert_dataset(open_dataset(image_directory), EPISODES[2:])

    report = import_dataset([stock_directory, image_directory], ImportSettings(tmp_path / "both", worker_count=1))
    assert report.copied_video_count == 4
    assert report.encoded_video_count == 4
    assert_lerobot_dataset(load_with_lerobot(tmp_path / "both"), EPISODES)


def test_lerobot_converts_v21_dataset_to_v3(tmp_path):
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    write_dataset(tmp_path / "old", EPISODES, version="v2.1")
    convert_dataset("local/old", root=tmp_path / "old", push_to_hub=False)
    assert_lerobot_dataset(load_with_lerobot(tmp_path / "old"), EPISODES)
    assert_dataset(open_dataset(tmp_path / "old"), EPISODES)


def test_old_lerobot_loads_v21_dataset(tmp_path):
    write_dataset(tmp_path / "old", EPISODES, version="v2.1")
    version, *action_mean = run_with_peer_packages(
        "old-lerobot",
        OLD_LEROBOT_TO_NPZ_SCRIPT,
        tmp_path / "old",
        tmp_path / "frames.npz",
        LD_LIBRARY_PATH=link_ffmpeg_libraries(tmp_path),
    ).split()
    frames, actions = np.load(tmp_path / "frames.npz"), np.concatenate([episode.values[ACTION] for episode in EPISODES])
    assert version == "v2.1"
    np.testing.assert_allclose(np.array(action_mean, float), actions.mean(axis=0), atol=1e-5)
    np.testing.assert_array_equal(frames[ACTION], actions)
    assert frames["task"].tolist() == [episode.task for episode in EPISODES for _ in range(episode.length)]
    for number, pixels in enumerate(frames[WRIST]):
        assert_image(np.moveaxis(pixels, 0, -1) * 255, WRIST, number)


def test_exported_recording_loads_with_true_state_and_images(recording, command_export):
    directory, _ = command_export
    dataset, camera = load_with_lerobot(directory), load_rig("sim").rig.cameras[WORLD]
    image_stream = open_recording(recording.directory).get_image_stream("/sim/cam/world/compressed")
    exposure_ns = recording.ground_truth.exposure_ns[WORLD]
    first_frames = [np.abs(exposure_ns - episode.start_ns).argmin() for episode in read_sidecar(directory).episodes]
    assert dataset.num_episodes == 3
    for index in range(len(dataset)):
        frame = dataset[index]
        source_index = int(first_frames[frame["episode_index"]] + frame["frame_index"])
        (expected_state,) = recording.ground_truth.state_at(exposure_ns[source_index : source_index + 1])
        expected_rgb = read_rgb_frame(image_stream, camera, source_index)
        assert frame["task"] == "push the cube"
        np.testing.assert_allclose(frame[STATE].numpy(), expected_state, atol=2e-3)
        assert np.abs(convert_tensor_to_rgb(frame[WORLD]) - expected_rgb).mean() < 4


def test_exported_recording_trains_with_printed_command(command_export, tmp_path, monkeypatch):
    _, stdout = command_export
    (command,) = re.findall("lerobot-train .*", stdout)
    assert run_training(command, "act", tmp_path, monkeypatch) == [[0, 1], [2]]


def test_exported_rollout_has_intervention_column_of_lerobot(tmp_path):
    from lerobot.rollout.configs import DAggerStrategyConfig

    bag = add_control_states(add_take(build_simple_bag(1.5), 0.19, 1.01), {0: "policy", 0.61: "operator"})
    recording = bag.write_recording(tmp_path / "rollout")
    export_recordings([recording], tmp_path / "dataset", acceptance=AcceptanceRules(policy_takes="include"))
    dataset = load_with_lerobot(tmp_path / "dataset")
    assert dataset.features["intervention"] == DAggerStrategyConfig().extra_dataset_features()["intervention"]
    assert [frame["intervention"].item() for frame in dataset] == [False] * 13 + [True] * 12


def test_export_like_stock_dataset_merges_with_it(recording, stock_directory, tmp_path):
    def use_simulator_joint_names(info):
        for key in SPEC.columns:
            info["features"][key]["names"] = ["wrist.pos", "elbow.pos", "shoulder.pos"]

    reference_directory = shutil.copytree(stock_directory, tmp_path / "reference")
    edit_json(reference_directory / "meta/info.json", use_simulator_joint_names)
    settings = ExportSettings(tmp_path / "export", reference_directory=reference_directory, worker_count=1)
    export_dataset([recording.directory], settings)
    merged = merge_with_lerobot([reference_directory, tmp_path / "export"], tmp_path / "merged")
    last_image = open_dataset(tmp_path / "export").samples()[-1][WRIST]
    assert_lerobot_frame(merged[0], EPISODES[0], 0)
    np.testing.assert_allclose(merged[len(merged) - 1][WRIST].numpy(), to_channels_first(last_image), atol=0.02)


@pytest.mark.parametrize("settings", [{"policy": "openpi"}, {"format": "hdf5"}, {"format": "npz"}], ids=str)
def test_import_of_other_export_format_equals_v3_export(recording, v3_export, settings, tmp_path):
    source = export_two_joints(recording, tmp_path / "source", **settings)
    if "policy" in settings:
        assert [len(open_dataset(source / split)) for split in ("train", "val")] == [2, 1]
    import_dataset([source], ImportSettings(tmp_path / "imported", worker_count=1))
    dataset = open_dataset(tmp_path / "imported")
    assert dataset.spec == v3_export.spec
    assert dataset.split("val") == [2]
    for index in range(3):
        np.testing.assert_array_equal(dataset.values(index)[ACTION], v3_export.values(index)[ACTION])
        assert np.abs(dataset.frame(index, 20)[WRIST] - v3_export.frame(index, 20)[WRIST].astype(int)).mean() < 4


@pytest.mark.ros
def test_cartesian_arm_over_dds_trains_on_end_effector_dataset(ros, tmp_path, monkeypatch):
    from clapboard.nodes.aligned import AlignedIntake

    rig_path, takes_directory = tmp_path / "rig.yaml", tmp_path / "takes"
    arm = ros.start(sys.executable, "-m", "tests.support.emulators.cartesian_arm", cwd=Path(__file__).parents[3])
    arm.wait_for_output("Publishing.")
    ros.start_clapboard("init", "--out", rig_path).finish()
    record = ros.start_clapboard("record", "--rig", rig_path, "--out", takes_directory, "--task", "trace a curve")
    ros.start_clapboard("mark", "start", "--timeout", 60).finish()
    # During the take, the synchronizer computes the same pose from the joints and the latched URDF.
    kinematics_rig = tmp_path / "kinematics.yaml"
    kinematics_rig.write_text(format_rig("{tf: {parent: base_link, child: tool0}, urdf: /robot_description}"))
    intake, live_rows = AlignedIntake(ros.node, load_rig(kinematics_rig).rig), []
    ros.spin_until(lambda: live_rows.extend(row for row in intake.poll() if not row.stale) or len(live_rows) > 75)
    ros.start_clapboard("mark", "stop", "--timeout", 60).finish()
    record.stop()
    arm.stop()

    export = run_clapboard("export", takes_directory, "--out", tmp_path / "dataset", "--workers", 1)
    dataset = open_dataset(tmp_path / "dataset")
    assert dataset.spec.columns[STATE].names == ("x", "y", "z", "qx", "qy", "qz", "qw", "finger_joint")
    states, actions = (dataset.values(0)[key] for key in (STATE, ACTION))
    assert np.ptp(states[:, :3], axis=0).min() > 0.05
    assert abs(actions - states).max() < 0.06
    assert min(states[:, 3].min(), actions[:, 3].min()) > 0.9
    (recording_directory,) = takes_directory.iterdir()
    times_ns = [row.time_ns for row in live_rows]
    for rig_text in (kinematics_rig.read_text(), format_rig("{topic: /current_pose}")):
        recorded_poses = load_timeline(recording_directory, rig_text).sample_feature(STATE, times_ns)
        assert abs(recorded_poses - [row.values[STATE] for row in live_rows]).max() < 0.02

    (command,) = re.findall("lerobot-train .*", export.stdout)
    assert run_training(command, "act", tmp_path, monkeypatch)[0] == [0]
