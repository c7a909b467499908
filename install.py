"""Create an environment for Clapboard: `python3 install.py [DIRECTORY]`. It needs only the standard library.

With ROS 2 sourced, the environment extends that distribution's Python. Otherwise it gets the ROS wheels, where they
exist, and without them it can still export, check and review.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parent
# These import Clapboard's launch files, or write the shebang of its executables, so they must run in the environment.
ROS_COMMANDS = ("ros2", "colcon")
# Importing these shows a conflict with NumPy at installation, instead of at the first export.
COMPILED_LIBRARIES = "av, cv2, h5py, matplotlib, pyarrow, scipy.linalg"


def list_requirements(has_sourced_ros: bool) -> list[str]:
    """Return the arguments of `pip install` for this computer."""
    if has_sourced_ros:
        # ROS packages such as cv_bridge are compiled against the system's NumPy, and fail with another major version.
        # It is the last in import order, after any that the user has installed with pip.
        major_version = ["2", *(numpy.version for numpy in distributions(name="numpy"))][-1].split(".")[0]
        # Later releases of PyArrow refuse NumPy 1 on import, but do not declare that.
        pyarrow_pins = ["pyarrow<26"] if major_version == "1" else []
        return [str(PROJECT_DIRECTORY), f"numpy=={major_version}.*", *pyarrow_pins]
    has_ros_wheels = (sys.platform, platform.machine()) == ("linux", "x86_64")
    return [f"{PROJECT_DIRECTORY}[ros]" if has_ros_wheels else str(PROJECT_DIRECTORY)]


def find_python() -> str:
    """Return an interpreter that Clapboard's dependencies have builds for, or exit with the fix."""
    latest_version = (PROJECT_DIRECTORY / ".python-version").read_text().strip()
    if (3, 10) <= sys.version_info[:2] <= tuple(map(int, latest_version.split("."))):
        return sys.executable
    return shutil.which(f"python{latest_version}") or sys.exit(
        f"Clapboard needs Python 3.10 to {latest_version}, and this is {platform.python_version()}. "
        f"Install Python {latest_version}, and run this script with it."
    )


def require_ros_python() -> None:
    """Exit with the fix unless this interpreter is the one that the sourced ROS was built for."""
    result = subprocess.run([sys.executable, "-c", "import rclpy.node"], capture_output=True, text=True)
    if result.returncode or sys.prefix != sys.base_prefix:
        sys.exit(
            f"ROS 2 is sourced, but {sys.executable} is not its Python. Leave any virtual or conda environment, and "
            "run: /usr/bin/python3 install.py"
        )


def require_same_ros_mode(directory: Path, has_sourced_ros: bool) -> None:
    """Exit with the fix if `directory` is an environment that was made with ROS sourced and now is not, or the reverse.

    An update would mix the ROS wheels with the system's ROS, whose libraries conflict.
    """
    config_path = directory / "pyvenv.cfg"
    if not config_path.is_file() or has_sourced_ros == (b"system-site-packages = true" in config_path.read_bytes()):
        return
    if has_sourced_ros:
        sys.exit(f"{directory} was made without ROS 2, and ROS 2 is sourced now. Delete it, and run this script again.")
    sys.exit(f"{directory} extends a ROS 2 that is not sourced now. Source it, and run this script again.")


def write_ros_commands(python: Path) -> None:
    """Write a script beside `python` for each of ROS_COMMANDS, which runs the system's command with `python`."""
    for name in ROS_COMMANDS:
        script_path = python.with_name(name)
        script_path.unlink(missing_ok=True)
        if system_path := shutil.which(name):
            script_path.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), system_path])} "$@"\n')
            script_path.chmod(0o755)


def main() -> None:
    """Create the environment, or update an existing one, and print how to activate it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=PROJECT_DIRECTORY / ".venv-robot")
    directory = parser.parse_args().directory.absolute()
    has_sourced_ros = bool(os.environ.get("AMENT_PREFIX_PATH"))
    require_same_ros_mode(directory, has_sourced_ros)
    if has_sourced_ros:
        require_ros_python()
    # pip builds in the clone, where setuptools would reuse the modules that an update has deleted or moved.
    shutil.rmtree(PROJECT_DIRECTORY / "build" / "lib", ignore_errors=True)
    scripts_directory = directory / ("Scripts" if sys.platform == "win32" else "bin")
    python = scripts_directory / "python"
    # ROS takes some of its Python libraries from the system, such as empy and lark.
    venv_options = ["--system-site-packages"] if has_sourced_ros else []
    for command in (
        [find_python(), "-m", "venv", *venv_options, str(directory)],
        [str(python), "-m", "pip", "install", "--quiet", *list_requirements(has_sourced_ros)],
        [str(python), "-c", f"import {COMPILED_LIBRARIES}"],
    ):
        if subprocess.run(command).returncode:
            sys.exit(f"This command failed, with the output above: {shlex.join(command)}")
    if has_sourced_ros:
        write_ros_commands(python)
    order = ", after sourcing ROS 2" if has_sourced_ros else ""
    print(f"Clapboard is installed. In each new terminal{order}, run: . {shlex.quote(str(scripts_directory))}/activate")


if __name__ == "__main__":
    main()
