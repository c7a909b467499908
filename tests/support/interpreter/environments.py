"""Python environments for workers. A test that uses stock LeRobot through them runs without LeRobot itself."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[3]
LEROBOT_ENVIRONMENT = REPOSITORY / ".venv-lerobot"
PLUGIN_PATH = Path(__file__).parent / "plugin/lerobot_robot_gantry.py"


def create_lerobot_environment(directory):
    """Create an environment that has stock LeRobot and this directory's modules, but not Clapboard. Returns its Python.

    It borrows the packages of .venv-lerobot. Python ignores the .pth files of a borrowed directory, and one of those
    is the editable install of Clapboard.
    """
    if not LEROBOT_ENVIRONMENT.is_dir():
        pytest.skip("LeRobot's environment is absent; run `make setup`")
    subprocess.run([LEROBOT_ENVIRONMENT / "bin/python", "-m", "venv", "--without-pip", directory], check=True)
    paths = [*LEROBOT_ENVIRONMENT.glob("lib/*/site-packages"), Path(__file__).parent]
    (next(directory.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(map(str, paths)))
    return directory / "bin/python"


def install_plugin(python, directory):
    """Build the plug-in's wheel in `directory`, and install it for `python`."""
    name = PLUGIN_PATH.stem
    wheel_path = directory / f"{name}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w") as wheel:
        wheel.write(PLUGIN_PATH, PLUGIN_PATH.name)
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")
    uv = shutil.which("uv", path=f"{REPOSITORY / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    subprocess.run([uv, "pip", "install", "--quiet", "--offline", "--python", python, wheel_path], check=True)
