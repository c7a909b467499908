"""`export --ray` on a real cluster of two nodes, on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from clapboard.errors import ClapboardError
from clapboard.export.encoding.ray_backend import map_on_ray
from tests.support.bags import build_simple_bag
from tests.support.command import run_clapboard, run_clapboard_process
from tests.support.exports import read_dataset_files

CLUSTER_SCRIPT_PATH = Path(__file__).parents[2] / "support" / "ray_cluster.py"
# A job starts by importing av, and this module shadows it on the nodes. It blocks the failing node in the middle of a
# job, and blocks the other node until then, so that the failing node is certain to get a job.
BLOCKING_AV_MODULE = """
import os, pathlib, sys, time
directory = pathlib.Path(__file__).parent
if "IS_FAILING_NODE" in os.environ:
    (directory / "blocked").touch()
    time.sleep(600)
while not (directory / "blocked").exists():
    time.sleep(0.05)
sys.path[:] = [entry for entry in sys.path if entry != str(directory)]
del sys.modules["av"]
import av
"""


@pytest.fixture
def ray_home(monkeypatch):
    """A home directory that confines Ray to loopback. Its path is short, because Ray creates Unix sockets in it."""
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        # Without this file a head node queries cloud metadata servers, even with usage statistics off.
        (Path(directory) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        monkeypatch.setenv("HOME", directory)
        monkeypatch.setenv("RAY_TMPDIR", directory)
        # Despite its name, this keeps Ray on loopback on every system.
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield Path(directory)


@contextmanager
def start_cluster(ray_home, python_path):
    """Yield the cluster's address, and a function that kills its second node."""
    process = psutil.Popen(
        [sys.executable, "-c", CLUSTER_SCRIPT_PATH.read_text(), ray_home],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": str(python_path)},
    )
    descendants = []

    def kill_second_node():
        # Listed now, because killing the node orphans its workers.
        descendants.extend(process.children(recursive=True))
        print(file=process.stdin, flush=True)

    try:
        yield next(line for line in process.stdout if line.startswith("address ")).split()[1], kill_second_node
    finally:
        for cluster_process in [*descendants, *process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                cluster_process.kill()
        process.communicate()


@pytest.mark.slow
def test_export_survives_a_lost_node_and_equals_the_local_export(ray_home, tmp_path, monkeypatch):
    bag = build_simple_bag(5)
    for start_s in range(4):
        bag.add_mark(start_s + 0.2, "start", task="wave").add_mark(start_s + 1.0, "stop")
    recording = bag.write_recording(tmp_path / "recording")
    module_directory = tmp_path / "modules"
    module_directory.mkdir()
    (module_directory / "av.py").write_text(BLOCKING_AV_MODULE)

    with ThreadPoolExecutor(1) as executor, start_cluster(ray_home, module_directory) as (address, kill_second_node):
        export = executor.submit(
            run_clapboard_process, "export", recording, "--out", tmp_path / "ray", "--ray", address
        )
        while not (module_directory / "blocked").exists():
            assert not export.done(), export.result()
            time.sleep(0.1)
        kill_second_node()
        export.result()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty_cache"))
    run_clapboard("export", recording, "--out", tmp_path / "local", "--workers", 1)
    assert len(list((tmp_path / "local").rglob("*.mp4"))) == 4
    assert read_dataset_files(tmp_path / "ray") == read_dataset_files(tmp_path / "local")


@pytest.mark.parametrize("address", ["local", "127.0.0.1", "127.0.0.1:many"])
def test_malformed_address_is_rejected(address):
    with pytest.raises(ClapboardError, match="HOST:PORT"):
        list(map_on_ray(abs, [1], address))


def test_refused_connection_fails_without_retrying():
    with socket.socket() as bound_socket:
        # Bound but not listening, so the port is ours and refuses connections.
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(ClapboardError, match="No Ray cluster answers"):
            list(map_on_ray(abs, [1], f"127.0.0.1:{bound_socket.getsockname()[1]}"))
