"""Find, read and validate rig and calibration files."""

import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from clapboard.common.files.user_files import Model, dump_yaml, parse_yaml, read_text, validate_document
from clapboard.errors import ClapboardError, format_choices, require_known_version
from clapboard.rig.calibration import CALIBRATION_FORMAT_VERSION, Calibration
from clapboard.rig.model import RIG_FORMAT_VERSION, Rig
from clapboard.rig.poses import inline_urdf_files


@dataclass(frozen=True)
class RigFile:
    """A parsed rig and its calibration, with the source text of both so that a recording can embed them."""

    rig: Rig
    text: str
    # None for a rig that was embedded in a recording.
    path: Path | None
    calibration: Calibration
    # None if the rig has no calibration file.
    calibration_text: str | None


def get_shipped_directory(package: str) -> Path:
    """Return the installed directory of the data package `package`, which is `config` or `calibration`."""
    return Path(str(files(f"clapboard.{package}")))


def list_shipped_rigs() -> dict[str, Path]:
    """Return the paths of the rig files that are installed with Clapboard, keyed by rig name."""
    return {path.stem: path for path in sorted(get_shipped_directory("config").glob("*.yaml"))}


def load_rig(name_or_path: str | Path) -> RigFile:
    """Read the rig with the path or shipped name `name_or_path`, and its calibration file if it has one."""
    path = _resolve_rig_path(name_or_path)
    text = read_text(path)
    rig = parse_rig(text, str(path))
    if any(source.urdf for sources in rig.sources.values() for source in sources):
        text = inline_urdf_files(text, path)
        rig = parse_rig(text, str(path))
    if rig.lerobot_python:
        python_path = path.absolute().parent / Path(rig.lerobot_python).expanduser()
        rig = rig.model_copy(update={"lerobot_python": str(python_path)})
    calibration_path = _find_calibration_file(rig, path)
    if calibration_path is None:
        return RigFile(rig, text, path.absolute(), Calibration(), None)
    calibration_text = read_text(calibration_path)
    calibration = parse_calibration(calibration_text, str(calibration_path))
    return RigFile(rig, text, path.absolute(), calibration, calibration_text)


def get_calibration_path(rig_file: RigFile) -> Path | None:
    """Return the path that the rig's calibration is saved to, which may not exist yet. An embedded rig has none."""
    return _resolve_calibration_path(rig_file.rig, rig_file.path) if rig_file.path else None


def parse_rig(text: str, origin: str) -> Rig:
    """Parse and validate the YAML `text` of a rig file. `origin` names the file in errors."""
    return _parse_model(Rig, RIG_FORMAT_VERSION, text, origin)


def parse_calibration(text: str, origin: str) -> Calibration:
    """Parse and validate the YAML `text` of a calibration file. `origin` names the file in errors."""
    return _parse_model(Calibration, CALIBRATION_FORMAT_VERSION, text, origin)


def dump_calibration(calibration: Calibration) -> str:
    """Return `calibration` as the YAML text of a calibration file."""
    return dump_yaml(calibration.model_dump(mode="json", exclude_none=True))


def _resolve_rig_path(name_or_path: str | Path) -> Path:
    """Return the existing file `name_or_path`, or else the shipped rig of that name."""
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    shipped_rigs = list_shipped_rigs()
    if str(name_or_path) not in shipped_rigs:
        raise ClapboardError(
            f"There is no rig file {name_or_path}. Give a path, or generate one with `clapboard init`. "
            + format_choices(path.stem, shipped_rigs, "shipped rigs")
        )
    return shipped_rigs[str(name_or_path)]


def _find_calibration_file(rig: Rig, rig_path: Path) -> Path | None:
    """Return the calibration file to read for the rig at `rig_path`, or None if there is none."""
    path = _resolve_calibration_path(rig, rig_path)
    # A file that the rig names must exist. Skipping it would set the latencies to zero without a warning.
    if rig.calibration or path.is_file():
        return path
    shipped_path = get_shipped_directory("calibration") / rig_path.name
    return shipped_path if _is_shipped(rig_path) and shipped_path.is_file() else None


def _resolve_calibration_path(rig: Rig, rig_path: Path) -> Path:
    """Return the file that the rig names, or else NAME.calibration.yaml.

    That file is beside the rig, or in the user's configuration directory for a shipped rig.
    """
    if rig.calibration:
        return rig_path.parent / Path(rig.calibration).expanduser()
    config_directory = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "clapboard"
    return (config_directory if _is_shipped(rig_path) else rig_path.parent) / f"{rig_path.stem}.calibration.yaml"


def _is_shipped(rig_path: Path) -> bool:
    return rig_path.resolve().parent == get_shipped_directory("config").resolve()


def _parse_model(model: type[Model], max_version: int, text: str, origin: str) -> Model:
    document = parse_yaml(text, origin)
    # Check the version first: validation would report a newer file's new keys as unknown.
    if isinstance(document.data, dict) and isinstance(version := document.data.get("format_version"), int):
        require_known_version(version, max_version, origin)
    return validate_document(model, document, origin)
