"""Importing HDF5, npz and LeRobot v2.1 sources."""

from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest

from clapboard import ClapboardError, open_dataset
from clapboard.dataset.arrays.hdf5_writer import write_hdf5
from clapboard.dataset.arrays.npz_writer import write_npz
from clapboard.dataset.model import CameraShape
from clapboard.export.convert.importer import ImportSettings, import_dataset
from clapboard.export.encoding import jobs
from tests.support.command import run_clapboard
from tests.support.datasets import (
    ACTION,
    MIXED_SPEC,
    STATE,
    WORLD,
    assert_dataset,
    assert_image,
    make_episodes,
    render_image,
    rewrite_video,
    write_dataset,
)

EPISODES = make_episodes(spec=MIXED_SPEC, held_out=[2])
ROW_COUNT = 10
IMAGES = np.array([render_image(WORLD, number) for number in range(ROW_COUNT)])
VALUES = np.arange(2 * ROW_COUNT, dtype=np.float64).reshape(ROW_COUNT, 2)
MAIN_CAMERA = "observation.images.main"


class UnpicklingDetector:
    """Fails the test if it is unpickled."""

    def __reduce__(self):
        return pytest.fail, ("a user's file was unpickled",)


def import_source(source, tmp_path, **settings):
    """Import `source` into tmp_path/out. Returns the new dataset and the report."""
    report = import_dataset([source], ImportSettings(tmp_path / "out", worker_count=1, **settings))
    return open_dataset(tmp_path / "out"), report


def assert_first_episode_images(dataset, camera):
    for rgb, number in zip(dataset.get_clip(0, camera).rgb_frames(), range(ROW_COUNT), strict=True):
        assert_image(rgb, WORLD, number)


def write_aloha_file(path, encoding):
    """Write an ALOHA episode whose images are "raw", padded JPEGs as in "aloha", byte "strings", or "ragged" rows."""
    with h5py.File(path, "w") as file:
        file.attrs["sim"] = False
        file.update(
            {"action": VALUES, "base_action": VALUES, "observations/qpos": -VALUES, "observations/qvel": VALUES}
        )
        jpegs = [cv2.imencode(".jpg", rgb if encoding == "aloha" else rgb[..., ::-1])[1].ravel() for rgb in IMAGES]
        name = "observations/images/cam_high"
        if encoding == "raw":
            file[name] = IMAGES
        elif encoding == "aloha":
            file[name] = [np.pad(jpeg, (0, 5000 - len(jpeg))) for jpeg in jpegs]
            file["compress_len"] = [[len(jpeg) for jpeg in jpegs]]
        elif encoding == "strings":
            file[name] = np.array([jpeg.tobytes() for jpeg in jpegs])
        else:
            array = file.create_dataset(name, (ROW_COUNT,), h5py.vlen_dtype(np.uint8))
            for row, jpeg in enumerate(jpegs):
                array[row] = jpeg


@pytest.fixture
def unordered_hdf5(tmp_path):
    """Episodes 10, 2 and 1, whose first action value is their number, each with an array that is no feature."""
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for number in (10, 2, 1):
            group = file.create_group(f"episodes/episode_{number}")
            group.update({"images": IMAGES, "states": VALUES, "actions": VALUES + number, "masks": IMAGES})
            group.attrs.update(language_instruction=np.bytes_("pour"), success=True, n_steps=ROW_COUNT)
    return tmp_path / "all.h5"


@pytest.fixture
def source_with_nan(tmp_path):
    (tmp_path / "in").mkdir()
    for name, states in (("invalid", VALUES * np.nan), ("valid", VALUES)):
        np.savez(tmp_path / f"in/{name}.npz", states=states, actions=VALUES)
    return tmp_path / "in"


@pytest.fixture
def existing_output(tmp_path):
    """A LeRobot dataset of four episodes in tmp_path/out, and an npz source of one in tmp_path/in."""
    write_dataset(tmp_path / "out")
    write_npz(tmp_path / "in", MIXED_SPEC, EPISODES[:1], workers=1)
    return tmp_path / "out"


@pytest.mark.parametrize("write_arrays", [write_hdf5, write_npz])
def test_import_of_exported_arrays_restores_spec_and_episodes(write_arrays, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_FRAMES_PER_CHUNK", 8)
    write_arrays(tmp_path / "arrays", MIXED_SPEC, [*EPISODES, replace(EPISODES[0], success=False)], workers=1)
    dataset, report = import_source(tmp_path / "arrays", tmp_path)
    assert dataset.spec == MIXED_SPEC
    assert_dataset(dataset, EPISODES)
    assert "marked as failed" in report.warnings[0]


@pytest.mark.parametrize("worker_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_import_of_v21_reencodes_only_videos_that_lerobot_misreads(worker_count, tmp_path):
    episodes = make_episodes()
    write_dataset(tmp_path / "v21", episodes, version="v2.1")
    source = open_dataset(tmp_path / "v21")
    b_frame_options = {"x264-params": "bframes=2:b-adapt=0"}
    rewrite_video(source.entries[1].videos[WORLD].path, episodes[1].clips[WORLD], b_frame_options)
    rewrite_video(source.entries[2].videos[WORLD].path, episodes[2].clips[WORLD], {"bf": "0"}, bt709=True)

    result = run_clapboard("import", tmp_path / "v21", "--out", tmp_path / "v3", "--workers", worker_count)

    dataset = open_dataset(tmp_path / "v3")
    assert "6 videos copied, 2 encoded" in result.stdout
    assert dataset.version == "v3.0"
    assert_dataset(dataset, episodes)
    np.testing.assert_array_equal(dataset.frame(3, 5)[WORLD], source.frame(3, 5)[WORLD])
    np.testing.assert_allclose(dataset.stats[WORLD]["mean"], source.stats[WORLD]["mean"], atol=0.01)


@pytest.mark.parametrize("encoding", ["raw", "aloha", "strings", "ragged"])
def test_import_of_aloha_file_maps_features_and_colors(encoding, tmp_path):
    write_aloha_file(tmp_path / "episode_0.hdf5", encoding)
    dataset, report = import_source(tmp_path / "episode_0.hdf5", tmp_path, fps=50, task="fold", swap_red_blue=False)
    assert "'base_action' becomes extra.base_action" in report.warnings[0]
    assert set(dataset.spec.columns) == {STATE, ACTION, "observation.velocity", "extra.base_action"}
    np.testing.assert_array_equal(dataset.values(0)[STATE], -VALUES.astype(np.float32), strict=True)
    assert_first_episode_images(dataset, "observation.images.cam_high")


@pytest.mark.parametrize(
    ("images", "settings"),
    [
        pytest.param(IMAGES, {}, id="channels_last"),
        pytest.param(np.moveaxis(IMAGES, 3, 1).copy(), {}, id="channels_first"),
        pytest.param(np.asfortranarray(IMAGES), {}, id="fortran_order"),
        pytest.param(IMAGES / np.float32(255), {}, id="float"),
        pytest.param(IMAGES[..., ::-1], {"swap_red_blue": True}, id="bgr"),
        pytest.param(np.pad(IMAGES, [(0, 0), (0, 1), (0, 1), (0, 0)]), {}, id="odd_size"),
    ],
)
def test_import_reads_image_array_in_every_layout(images, settings, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", images=images, states=VALUES, actions=VALUES, language_instruction="sort")
    dataset, _ = import_source(tmp_path / "a.npz", tmp_path, fps=30, **settings)
    assert dataset.spec.cameras == {MAIN_CAMERA: CameraShape(64, 48)}
    assert dataset.tasks == {0: "sort"}
    assert_first_episode_images(dataset, MAIN_CAMERA)


def test_import_sorts_episodes_naturally_before_splitting(unordered_hdf5, tmp_path):
    dataset, _ = import_source(unordered_hdf5, tmp_path, fps=10, validation_fraction=0.2)
    assert [episode.values[ACTION][0, 0] for episode in dataset] == [1, 2, 10]
    assert dataset.split("val") == [2]


def test_import_excludes_unknown_array_with_cause_only(unordered_hdf5, tmp_path):
    _, report = import_source(unordered_hdf5, tmp_path, fps=10)
    assert report.warnings == ["Excluded: 'masks' is uint8 [10, 48, 64, 3]."]


def test_import_excludes_episode_with_nan(source_with_nan, tmp_path):
    dataset, report = import_source(source_with_nan, tmp_path, fps=30, task="sort")
    assert len(dataset) == 1
    assert f"state_0 is nan in row 0 of {source_with_nan}/invalid.npz" in report.warnings[0]


def test_import_without_valid_episode_raises_with_reasons(source_with_nan, tmp_path):
    with pytest.raises(ClapboardError, match=r"(?s)no episode to import.*is nan"):
        import_source(source_with_nan / "invalid.npz", tmp_path, fps=30, task="sort")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fps": None}, "Give --fps"),
        ({"task": None}, "Give --task"),
        ({"task": np.array(UnpicklingDetector())}, "pickled, which is never read"),
        ({"states": np.array([UnpicklingDetector()] * ROW_COUNT)}, "unpickling can run code"),
        ({"actions": None, "commands": VALUES}, "no array 'actions'.*commands"),
        ({"states": VALUES[:9]}, r"shape \[9, 2\], and the episode has 10 rows"),
        ({"states": np.zeros((ROW_COUNT, 3))}, r"(?s)b\.npz differs from .*a\.npz.*state_2"),
        ({"images": IMAGES.astype(np.float32)}, "floats outside 0 to 1"),
        ({"images": IMAGES.astype(np.int64)}, "Store images as uint8"),
        ({"actions": VALUES[:0], "states": VALUES[:0], "images": IMAGES[:0]}, r"b\.npz"),
        ({"format_version": 2, "features": "{}"}, "Upgrade Clapboard"),
    ],
)
def test_import_of_invalid_file_raises_without_output(overrides, message, tmp_path):
    valid_arrays = {"images": IMAGES, "states": VALUES, "actions": VALUES, "fps": 30, "task": "sort"}
    invalid_arrays = {name: value for name, value in (valid_arrays | overrides).items() if value is not None}
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in/a.npz", **valid_arrays)
    np.savez(tmp_path / "in/b.npz", **invalid_arrays)
    with pytest.raises(ClapboardError, match=message):
        import_source(tmp_path / "in", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(("write_arrays", "name"), [(write_hdf5, "dataset.hdf5"), (write_npz, "episode_0000.npz")])
def test_import_of_truncated_file_names_it(write_arrays, name, tmp_path):
    write_arrays(tmp_path / "in", MIXED_SPEC, EPISODES[:1], workers=1)
    path = tmp_path / "in" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ClapboardError, match=f"{name} cannot be read"):
        import_source(path, tmp_path)


def test_import_over_dataset_without_replace_raises(existing_output, tmp_path):
    with pytest.raises(ClapboardError, match="add --replace"):
        import_source(tmp_path / "in", tmp_path)
    assert len(open_dataset(existing_output)) == 4


def test_import_over_dataset_with_replace_overwrites_it(existing_output, tmp_path):
    import_source(tmp_path / "in", tmp_path, replace=True)
    assert len(open_dataset(existing_output)) == 1


def test_import_over_its_own_source_raises(existing_output, tmp_path):
    with pytest.raises(ClapboardError, match="is inside the source"):
        import_source(existing_output, tmp_path, replace=True)
    assert len(open_dataset(existing_output)) == 4


def test_import_over_dataset_that_contains_source_raises(existing_output, tmp_path):
    source = (tmp_path / "in").rename(existing_output / "in")
    with pytest.raises(ClapboardError, match="contains the source"):
        import_source(source, tmp_path, replace=True)
    assert (source / "episode_0000.npz").is_file()


def test_import_over_other_directory_raises_despite_replace(existing_output, tmp_path):
    with pytest.raises(ClapboardError, match="is not a LeRobot dataset"):
        import_dataset([existing_output], ImportSettings(tmp_path / "in", replace=True))
    assert (tmp_path / "in/episode_0000.npz").is_file()
