"""Finds the Python interpreter that has LeRobot, without starting it."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from clapboard.errors import ClapboardError

PYTHON_VARIABLE = "CLAPBOARD_LEROBOT_PYTHON"
ENVIRONMENT_NAME = ".venv-lerobot"
ENVIRONMENT_PYTHON = "bin/python"


def find_lerobot_python(configured: str | Path | None = None) -> Path:
    """Return the absolute path of the interpreter in which LeRobot runs. Raises ClapboardError if there is none.

    `configured`, or else $CLAPBOARD_LEROBOT_PYTHON, names an interpreter or its environment. Without either, this
    interpreter is used if it has LeRobot. Next come .venv-lerobot in the working directory or beside this
    environment, and the environment of the `lerobot-train` on PATH.

    Symbolic links are kept, since an interpreter finds its virtual environment through the path that started it.
    """
    if name := str(configured or os.environ.get(PYTHON_VARIABLE, "")):
        path = Path(name).expanduser()
        if not (python := shutil.which(path / ENVIRONMENT_PYTHON if path.is_dir() else path)):
            raise ClapboardError(
                f"{name} is neither a Python interpreter nor a virtual environment.",
                f"Set {'lerobot_python' if configured else PYTHON_VARIABLE} to the one that has LeRobot.",
            )
        return Path(python).absolute()
    if find_spec("lerobot"):
        return Path(sys.executable)
    candidates = [parent / ENVIRONMENT_NAME / ENVIRONMENT_PYTHON for parent in (Path.cwd(), Path(sys.prefix).parent)]
    if script := shutil.which("lerobot-train"):
        candidates.append(Path(script).resolve().with_name("python"))
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise ClapboardError(
        "No Python environment with LeRobot was found.",
        f"Name one with lerobot_python in the rig, or create one: uv venv --python 3.13 {ENVIRONMENT_NAME} && "
        f"uv pip install --python {ENVIRONMENT_NAME} lerobot",
    )
