import pytest

from tests.support.bags import build_simple_bag


@pytest.fixture(scope="session")
def daily_recordings(tmp_path_factory):
    """The recordings day0 to day2. Each has two takes of 31 rows without a task, and no two takes are equal."""
    directory = tmp_path_factory.mktemp("recordings")
    for day in range(3):
        bag = build_simple_bag(3, lambda time_s, day=day: [time_s, day])
        for start_s in (0.2 + day / 10, 1.6 + day / 10):
            bag.add_mark(start_s, "start").add_mark(start_s + 1, "stop")
        bag.write_recording(directory / f"day{day}")
    return sorted(directory.iterdir())


@pytest.fixture
def output_directory(tmp_path):
    """A path for a dataset. It does not exist yet."""
    return tmp_path / "out"
