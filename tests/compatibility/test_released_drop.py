"""`clapboard drop` on a dataset that release 0.1.0 exported."""

import pytest

from clapboard.dataset.sidecar.model import read_sidecar
from tests.support.command import run_clapboard


@pytest.mark.slow
def test_dropped_take_of_released_dataset_is_not_appended_again(release):
    sidecar = read_sidecar(release / "lerobot_v3")
    first, *others = sidecar.episodes
    run_clapboard("drop", "lerobot_v3", first.format_take_id(sidecar.recordings[0]))
    run_clapboard("export", "recording", "--out", "lerobot_v3", "--append", "--workers", 1)
    episodes = read_sidecar(release / "lerobot_v3").episodes
    assert [episode.digest for episode in episodes] == [episode.digest for episode in others]
