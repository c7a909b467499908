"""The installation check, and the script whose result it accepts."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

import install
from clapboard.station.doctor.install import Installation, check_installation, read_installation


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"has_ros_wheels": True}, "has the ROS wheels"),
        ({"hides_system_packages": True}, "hides the system's packages"),
        ({"numpy_versions": ("2.2.6", "1.21.5")}, "NumPy 2.2.6 replaces the system's 1.21.5"),
        ({"external_ros2_path": "/opt/ros/humble/bin/ros2"}, "/opt/ros/humble/bin/ros2 runs outside"),
    ],
)
def test_conflict_with_sourced_ros_is_a_warning_with_the_fix(facts, cause):
    [finding] = check_installation(Installation("humble", **facts))
    assert finding.severity == "warning"
    assert cause in finding.message
    assert finding.message.endswith("python3 install.py")


def test_later_numpy_of_same_major_version_is_accepted():
    [finding] = check_installation(Installation("humble", numpy_versions=("1.26.4", "2.2.6", "1.21.5")))
    assert (finding.severity, finding.message.endswith("with ROS 2 humble.")) == ("ok", True)


def test_test_environment_under_sourced_ros_has_both_conflicts(monkeypatch):
    monkeypatch.setenv("ROS_DISTRO", "jazzy")
    installation = read_installation()
    assert (installation.has_ros_wheels, installation.hides_system_packages) == (True, True)


@pytest.mark.parametrize(("version", "pins"), [("1.26.4", ["numpy==1.*", "pyarrow<26"]), ("2.3.5", ["numpy==2.*"])])
def test_install_requirements_with_sourced_ros_fit_its_numpy(tmp_path, monkeypatch, version, pins):
    metadata_directory = tmp_path / f"numpy-{version}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: numpy\nVersion: {version}\n")
    # The test environment's NumPy precedes it, as one that a user has installed with pip would.
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert install.list_requirements(True) == [str(install.PROJECT_DIRECTORY), *pins]


@pytest.mark.parametrize(("was_sourced", "advice"), [(True, "Source it"), (False, "Delete it")])
def test_install_update_in_other_ros_mode_exits(tmp_path, was_sourced, advice):
    install.require_same_ros_mode(tmp_path, was_sourced)
    venv.create(tmp_path, system_site_packages=was_sourced, symlinks=True)
    install.require_same_ros_mode(tmp_path, was_sourced)
    with pytest.raises(SystemExit, match=advice):
        install.require_same_ros_mode(tmp_path, not was_sourced)


def test_install_ros_command_runs_system_script_with_environment_python(tmp_path, monkeypatch):
    system_script, python = tmp_path / "ros2", tmp_path / "my env" / "python"
    system_script.write_text("#!/absent/python\nimport sys; print(sys.executable, *sys.argv[1:])")
    system_script.chmod(0o755)
    python.parent.mkdir()
    python.symlink_to(Path(sys.executable).resolve())
    monkeypatch.setenv("PATH", f"{python.parent}:{tmp_path}")
    for _ in range(2):
        install.write_ros_commands(python)
    assert subprocess.check_output(["ros2", "launch"], text=True) == f"{python} launch\n"
