"""A small exported dataset, shared by the tests of rollout planning and observations."""

import pytest

from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from tests.support.bags import build_simple_bag


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rollout")
    bag = build_simple_bag().add_mark(0.5, "start", task="wave").add_mark(2.5, "stop")
    settings = ExportSettings(directory / "dataset", worker_count=1)
    export_dataset([bag.write_recording(directory / "recording")], settings)
    return directory / "dataset"
