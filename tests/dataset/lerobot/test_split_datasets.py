"""The separate train and val datasets that --policy openpi writes."""

import weakref

import numpy as np
import pytest

from clapboard import open_dataset
from clapboard.export.column_selection import ColumnSelection
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from tests.support.bags import build_simple_bag

TAKE_COUNT = 12
TAKE_PERIOD_S = 0.4


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Six takes of each of two tasks. The first action value is the time in seconds."""
    bag = build_simple_bag(5)
    for take in range(TAKE_COUNT):
        bag.add_mark(0.1 + TAKE_PERIOD_S * take, "start", task=("wave", "bow")[take // 6])
        bag.add_mark(0.3 + TAKE_PERIOD_S * take, "stop")
    return bag.write_recording(tmp_path_factory.mktemp("openpi") / "recording")


def export_for_openpi(recording, directory):
    export_dataset([recording], ExportSettings(directory, policy="openpi", validation_fraction=0.6, worker_count=1))


@pytest.mark.slow
def test_openpi_export_holds_few_episodes_in_memory(recording, tmp_path, monkeypatch):
    select_episode, action_references, live_counts = ColumnSelection.select_episode, [], []

    def count_live_episodes(selection, episode):
        action_references.append(weakref.ref(episode.values["action"]))
        live_counts.append(sum(reference() is not None for reference in action_references))
        return select_episode(selection, episode)

    monkeypatch.setattr(ColumnSelection, "select_episode", count_live_episodes)
    export_for_openpi(recording, tmp_path / "out")
    assert len(live_counts) == TAKE_COUNT
    assert max(live_counts) <= 3


@pytest.mark.slow
def test_openpi_export_gives_each_split_its_own_statistics(recording, tmp_path):
    export_for_openpi(recording, tmp_path / "out")
    for split, expected_takes in (("train", [0, 1, 6, 7]), ("val", [2, 3, 4, 5, 8, 9, 10, 11])):
        dataset = open_dataset(tmp_path / "out" / split)
        actions = [episode.values["action"] for episode in dataset]
        assert [int(action[0, 0] / TAKE_PERIOD_S) for action in actions] == expected_takes
        assert not dataset.held_out
        np.testing.assert_allclose(dataset.stats["action"]["mean"], np.vstack(actions).mean(axis=0), rtol=1e-5)
