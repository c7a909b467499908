"""What every test shares: an empty cache, no network, seeded properties, and the optional samples."""

import os
import shutil
import signal
from pathlib import Path

import av
import pytest
from hypothesis import HealthCheck, settings

from clapboard.common import process_pool

pytest_plugins = ["tests.support.web.browser", "tests.support.ros"]

SAMPLES = Path(os.environ.get("CLAPBOARD_SAMPLES", Path(__file__).parents[2] / "shared" / "samples"))

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST",
)
# A shell starts a background job with SIGINT ignored, and every process that a test interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _empty_cache(_session_cache, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module", autouse=True)
def _stop_preloaded_workers():
    """An export in this process leaves idle workers, which would make later modules depend on the order of tests."""
    yield
    process_pool.stop_idle_workers()


@pytest.fixture(autouse=True)
def _disable_ffmpeg_log():
    """Stock LeRobot turns FFmpeg's log on for the whole process, and so for every later test."""
    av.logging.set_level(None)


@pytest.fixture(scope="session")
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("the sample footage and bags are absent; point CLAPBOARD_SAMPLES at them")
    return SAMPLES


@pytest.fixture(scope="session")
def sample_bags(samples, tmp_path_factory):
    """A copy of the sample bags, in which the splits that have no metadata are marked as one recording."""
    directory = shutil.copytree(samples / "bags", tmp_path_factory.mktemp("samples") / "bags")
    (directory / "file_zstd_db3_no_metadata").chmod(0o755)
    (directory / "file_zstd_db3_no_metadata/ONE_RECORDING").touch()
    return directory
