"""Installation outside the checkout, from a wheel and from a git URL."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.errors import ClapboardError
from clapboard.station.demo import prepare_demo_directory
from tests.support.bags import build_simple_bag
from tests.support.ros import wait_until

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv", path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
# Set before the tests move XDG_CACHE_HOME, so that nothing is downloaded twice.
UV_CACHE = UV and subprocess.run([UV, "cache", "dir"], capture_output=True, text=True, check=True).stdout.strip()
MIN_PYTHON_VERSION = "3.10"

pytestmark = [
    pytest.mark.skipif(not UV or not (ROOT / ".git").exists(), reason="needs uv and a git checkout: run `make test`"),
    pytest.mark.timeout(600),
    pytest.mark.slow,
]


def run_program(*command, cwd, **variables):
    environment = {**os.environ, "UV_CACHE_DIR": UV_CACHE, **variables}
    result = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_package(directory, requirement, python):
    run_program(UV, "venv", "--python", python, "venv", cwd=directory, PYENV_VERSION=MIN_PYTHON_VERSION)
    run_program(UV, "pip", "install", "--python", "venv", "-c", ROOT / "constraints.txt", requirement, cwd=directory)
    return directory / "venv" / "bin"


def assert_exports_without_ros_or_torch(bin_directory, directory):
    packages = run_program(UV, "pip", "freeze", "--python", "venv", cwd=directory)
    assert "torch" not in packages
    assert "rclpy" not in packages
    build_simple_bag(1).add_mark(0.1, "start", task="wave").add_mark(0.9, "stop").write_recording(directory / "session")
    assert "1 episode" in run_program(
        bin_directory / "clapboard", "export", "session", "--out", "dataset", cwd=directory
    )
    assert "export" in run_program(bin_directory / "clapboard", "--help", cwd=directory)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy of the tracked and new source files. Links to directories are omitted, as in a zip archive."""
    directory = tmp_path_factory.mktemp("wheel")
    new_source = run_program("git", "ls-files", "-z", "--others", "--exclude-standard", "src", "nodes", cwd=ROOT)
    for name in (run_program("git", "ls-files", "-z", cwd=ROOT) + new_source).split("\0"):
        if (ROOT / name).is_file():
            (directory / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / "source" / name)
    run_program(UV, "build", "--python", sys.executable, "--out-dir", directory, "source", cwd=directory)
    return next(directory.glob("*.whl"))


def test_wheel_on_python_3_10_exports_without_ros(wheel, tmp_path):
    assert_exports_without_ros_or_torch(install_package(tmp_path, wheel, MIN_PYTHON_VERSION), tmp_path)


def test_git_url_install_exports_without_ros(tmp_path):
    run_program("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    bin_directory = install_package(tmp_path, f"clapboard @ git+{(tmp_path / 'clone').as_uri()}", sys.executable)
    assert_exports_without_ros_or_torch(bin_directory, tmp_path)


@pytest.mark.ros
def test_wheel_demo_records_in_private_domain_and_exports(wheel, ros, tmp_path):
    bin_directory = install_package(tmp_path, f"{wheel}[ros]", sys.executable)
    assert "torch" not in run_program(UV, "pip", "freeze", "--python", "venv", cwd=tmp_path)
    # The ROS wheels set these variables, which would make the new environment load this one's libraries.
    ros_wheel_variables = ("_ROS_WHEELS_BOOTSTRAP_COMPLETE", "LD_LIBRARY_PATH", "PYTHONPATH", "AMENT_PREFIX_PATH")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in (*ros_wheel_variables, "PYTHONDONTWRITEBYTECODE")
    }
    discovery_variables = {
        "ROS_STATIC_PEERS": "127.0.0.2",
        "ROS_DISCOVERY_SERVER": "127.0.0.2:1",
        "FASTDDS_BUILTIN_TRANSPORTS": "NONE",
    }
    output_directory = tmp_path / "my demo"
    demo = ros.start(
        bin_directory / "clapboard",
        "demo",
        "--out",
        output_directory,
        env={**inherited, **discovery_variables},
        cwd=tmp_path,
    )
    wait_until(lambda: list(output_directory.glob("recordings/*/*.mcap")) or demo.poll() is not None, "the recording")
    nodes = [process.environ() for process in demo.list_process_tree() if "--ros-args" in process.cmdline()]
    assert len(nodes) == 2, demo.output
    for environment in nodes:
        assert environment["ROS_AUTOMATIC_DISCOVERY_RANGE"] == "LOCALHOST"
        assert environment["ROS_DOMAIN_ID"] != str(ros.domain)
        assert not discovery_variables.keys() & environment.keys()

    output = demo.finish()
    sidecar = read_sidecar(output_directory / "dataset")
    assert (
        len(sidecar.episodes)
        == json.loads((output_directory / "dataset/meta/info.json").read_text())["total_episodes"]
        == 3
    )
    assert sorted(take.reason.split()[0] for take in sidecar.excluded_takes) == ["discarded", "failed"]
    training = shlex.split(next(line for line in output.splitlines() if line.startswith("lerobot-train")))
    assert {f"--dataset.root={output_directory / 'dataset'}", "--policy.push_to_hub=false"} <= set(training)

    assert "Checked 3 episodes: 0 errors" in output
    assert f"Report: {output_directory / 'report.html'}" in output
    assert "Applied latency" in (output_directory / "report.html").read_text(encoding="utf-8")

    assert prepare_demo_directory(output_directory) == output_directory / "dataset"
    (output_directory / "dataset/notes.txt").write_text("mine")
    with pytest.raises(ClapboardError, match="has changed since the demo wrote it"):
        prepare_demo_directory(output_directory)
