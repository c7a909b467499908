"""`import --val` on Clapboard's own exports, in which several episodes may come from one take."""

import shutil

import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.episodes.settings import AcceptanceRules
from clapboard.export.convert.importer import ImportSettings, import_dataset
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from tests.support.bags import JOINT_NAMES, BagBuilder, build_simple_bag, make_sample_times
from tests.support.exports import add_take

# Each recording has three episodes. A fraction of 0.1 selects only the last, and its take includes the one before.
EXPECTED_HELD_OUT = [False] * 4 + [True] * 2


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Two recordings, each of one complete take followed by one that a gap in the commands splits in two."""
    directory, times_s = tmp_path_factory.mktemp("recordings"), make_sample_times(5, 100)
    for index in range(2):
        bag = BagBuilder()
        bag.add_images("/cam/compressed", make_sample_times(5, 10))
        for topic, topic_times_s in (
            ("/joint_states", times_s),
            ("/command", times_s[(times_s < 3) | (times_s > 3.5)]),
        ):
            bag.add_joint_states(topic, topic_times_s, JOINT_NAMES, lambda time_s, index=index: [time_s, index])
        for start_s, end_s in ((0.5, 1.5), (2, 4.5)):
            bag.add_mark(start_s, "start", task="wave").add_mark(end_s, "stop")
        bag.write_recording(directory / f"recording{index}")
    return directory


def export_split_takes(recordings, directory, **settings):
    acceptance = AcceptanceRules(on_gap="split")
    export_dataset([recordings], ExportSettings(directory, acceptance=acceptance, worker_count=1, **settings))


def import_held_out_flags(source, tmp_path):
    settings = ImportSettings(tmp_path / "imported", validation_fraction=0.1, worker_count=1)
    return import_dataset([source], settings).held_out


@pytest.mark.parametrize(
    "export_settings",
    [
        *({"format": name} for name in ("hdf5", "npz", "lerobot-v2.1", "lerobot")),
        {"policy": "openpi"},
        {"policy": "openpi", "validation_fraction": 0.1},
    ],
    ids=str,
)
def test_import_split_keeps_episodes_of_one_take_together(recordings, tmp_path, export_settings):
    export_split_takes(recordings, tmp_path / "out", **export_settings)
    assert import_held_out_flags(tmp_path / "out", tmp_path) == EXPECTED_HELD_OUT


def test_import_split_of_npz_without_sidecar_uses_stored_take_id(recordings, tmp_path):
    export_split_takes(recordings, tmp_path / "out", format="npz")
    shutil.rmtree(tmp_path / "out/meta")
    assert import_held_out_flags(tmp_path / "out", tmp_path) == EXPECTED_HELD_OUT


def test_import_of_imported_dataset_keeps_takes_together_and_excludes_failed_ones(recordings, tmp_path):
    failed_recording = add_take(build_simple_bag(1), 0.1, 0.9, success=False).write_recording(tmp_path / "failed")
    acceptance = AcceptanceRules(on_gap="split", keep_failed=True)
    settings = ExportSettings(tmp_path / "out", acceptance=acceptance, worker_count=1)
    export_dataset([failed_recording, recordings], settings)
    for source, target in (("out", "first"), ("first", "second")):
        import_dataset([tmp_path / source], ImportSettings(tmp_path / target, keep_failed=True, worker_count=1))
    assert [episode.success for episode in open_dataset(tmp_path / "second")] == [False] + [True] * 6
    assert import_held_out_flags(tmp_path / "second", tmp_path) == EXPECTED_HELD_OUT
