import json
import re

import cv2
import h5py
import numpy as np
import pytest

from clapboard import ClapboardError, open_dataset
from clapboard.common.names import STATE
from clapboard.export.convert.importer import ImportSettings, import_dataset
from tests.support.command import run_clapboard

ROW_COUNT = 3
# Red in the top left quadrant, and black elsewhere.
IMAGE = np.pad(np.full((8, 8, 3), (200, 0, 0), np.uint8), [(0, 8), (0, 8), (0, 0)])
IMAGES = np.array([IMAGE] * ROW_COUNT)


def make_rows(*values):
    return np.tile(np.array(values, np.float64), (ROW_COUNT, 1))


def write_demos(path, observations, demo_count=1, **attributes):
    with h5py.File(path, "w") as file:
        for index in range(demo_count):
            demo = file.create_group(f"data/demo_{index}")
            # The simulator's state has another width in each scene.
            demo.update({"actions": make_rows(index, 0), "states": np.zeros((ROW_COUNT, 40 + index))})
            for name, values in observations.items():
                demo[f"obs/{name}"] = demo[f"next_obs/{name}"] = values
        file["data"].attrs.update(env_args=json.dumps({"env_kwargs": {"control_freq": 20}}), **attributes)
    return path


def import_file(path, **settings):
    import_dataset([path], ImportSettings(path.with_name("out"), worker_count=1, **settings))
    return open_dataset(path.with_name("out"))


def test_import_libero_reads_task_rate_state_and_upright_images(tmp_path):
    observations = {
        "agentview_rgb": IMAGES,
        "agentview_depth": np.ones((ROW_COUNT, 16, 16, 1), np.float32),
        "ee_states": make_rows(1, 2),
        "gripper_states": make_rows(3),
        "joint_states": make_rows(9, 9),
    }
    problem_info = json.dumps({"language_instruction": '"open the drawer"'})
    path = write_demos(tmp_path / "a.hdf5", observations, macros_image_convention="opengl", problem_info=problem_info)
    dataset = import_file(path)
    frame = dataset.frame(0, 0)
    assert (dataset.spec.fps, frame["task"], frame[STATE].tolist()) == (20, "open the drawer", [1, 2, 3])
    assert set(dataset.spec.columns) == {STATE, "action", "extra.obs.joint_states"}
    assert list(dataset.spec.cameras) == ["observation.images.agentview"]
    np.testing.assert_allclose(frame["observation.images.agentview"][12, 12], (200, 0, 0), atol=20)


def test_import_robomimic_joins_both_robots_and_holds_out_the_valid_mask(tmp_path):
    observations = {"object": make_rows(7), "robot0_joint_vel": make_rows(9)}
    for robot in (0, 1):
        for offset, name in enumerate(("eef_pos", "eef_quat", "gripper_qpos")):
            observations[f"robot{robot}_{name}"] = make_rows(3 * robot + offset)
    path = write_demos(tmp_path / "a.hdf5", observations, demo_count=11)
    with h5py.File(path, "a") as file:
        file["mask/valid"] = np.array([b"demo_2"])
    dataset = import_file(path, task="lift")
    assert [episode.values["action"][0, 0] for episode in dataset] == list(range(11))
    assert dataset.split("val") == [2]
    assert dataset.frame(0, 0)[STATE].tolist() == list(range(6))
    assert dataset.frame(0, 0)["observation.environment_state"].tolist() == [7]


def test_import_with_state_option_concatenates_those_arrays(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", {"a": make_rows(1, 2), "b": make_rows(3), "c": make_rows(4)})
    run_clapboard("import", path, "--out", tmp_path / "out", "--task", "lift", "--state", "obs/c", "--state", "obs/a")
    dataset = open_dataset(tmp_path / "out")
    assert dataset.spec.columns[STATE].names == ("c", "a_0", "a_1")
    assert dataset.frame(0, 0)[STATE].tolist() == [4, 1, 2]


@pytest.mark.parametrize(
    ("observations", "settings", "expected"),
    [({}, {}, "has no observations"), ({"a": make_rows(1)}, {"state_keys": ("a",)}, "no 'a' for --state.*obs/a")],
)
def test_import_without_state_arrays_raises_with_cause(observations, settings, expected, tmp_path):
    with pytest.raises(ClapboardError, match=expected):
        import_file(write_demos(tmp_path / "a.hdf5", observations), task="lift", **settings)


def write_jpeg_demo(path, image):
    """Pass the RGB `image` to OpenCV's encoder, which expects BGR."""
    jpegs = np.array([cv2.imencode(".jpg", image)[1].tobytes()] * ROW_COUNT)
    return write_demos(path, {"top_rgb": jpegs, "a": make_rows(1)})


def test_import_jpegs_of_unknown_recorder_shows_both_readings_and_requires_choice(tmp_path):
    path = write_jpeg_demo(tmp_path / "a.hdf5", IMAGE)
    with pytest.raises(ClapboardError, match="--no-swap-red-blue or --swap-red-blue") as error:
        import_file(path, task="lift")
    assert not (tmp_path / "out").exists()
    preview_bgr = cv2.imread(re.search(r"\S+\.png", str(error.value))[0])
    assert [preview_bgr[100, x].argmax() for x in (60, 540)] == [0, 2]
    frame = import_file(path, task="lift", swap_red_blue=True).frame(0, 0)
    np.testing.assert_allclose(frame["observation.images.top"][3, 3], (200, 0, 0), atol=20)


def test_import_gray_jpegs_needs_no_choice(tmp_path):
    assert len(import_file(write_jpeg_demo(tmp_path / "a.hdf5", IMAGE[..., 0]), task="lift")) == 1
