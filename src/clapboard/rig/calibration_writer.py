"""Merge new results into a calibration file, preserving its other entries and its comments."""

from io import StringIO
from pathlib import Path

from ruamel.yaml import YAML

from clapboard.common.files.operations import write_atomically
from clapboard.common.files.output_guard import FileKind, validate_output_file
from clapboard.common.files.user_files import read_text
from clapboard.rig.calibration import CALIBRATION_FORMAT_VERSION, Calibration
from clapboard.rig.loader import RigFile, get_calibration_path, parse_calibration

DEFAULT_CALIBRATION_FILE_NAME = "calibration.yaml"
# Wide enough that no camera matrix is wrapped.
YAML_LINE_WIDTH = 4096
# A file with one of the calibration's keys, or with only comments. Its entries are validated before it is updated.
CALIBRATION_FILE = FileKind(
    "|".join([*Calibration.model_fields, r"\A(?:[ \t\r]*(?:#.*)?\n)*[ \t]*(?:#.*)?\Z"]).encode(), "a calibration file"
)


def resolve_calibration_output(rig_file: RigFile, output_path: Path | None) -> Path:
    """Return the file to save to: `output_path`, else the rig's calibration file, else ./calibration.yaml.

    Raises ClapboardError if the path exists and is not a calibration file. Call it before a slow measurement.
    """
    path = output_path or get_calibration_path(rig_file) or Path(DEFAULT_CALIBRATION_FILE_NAME)
    validate_output_file(path, CALIBRATION_FILE)
    parse_calibration(_read_initial_text(path, rig_file), str(path))
    return path


def merge_calibration(path: Path, rig_file: RigFile, update: Calibration) -> None:
    """Atomically write the entries of `update` to the calibration file at `path`, keeping its other entries."""
    yaml = YAML()
    yaml.width, yaml.default_flow_style = YAML_LINE_WIDTH, None
    document = yaml.load(_read_initial_text(path, rig_file))
    for key, value in update.model_dump(mode="json", exclude_none=True).items():
        if isinstance(value, dict) and document.get(key):
            document[key].update(value)
        elif value != {}:
            document[key] = value
    output = StringIO()
    yaml.dump(document, output)
    write_atomically(path.resolve(), output.getvalue())


def _read_initial_text(path: Path, rig_file: RigFile) -> str:
    """Return the YAML text to merge into. A new file supersedes the rig's calibration, so it starts as a copy."""
    text = read_text(path) if path.exists() else rig_file.calibration_text or ""
    has_no_entries = all(line.lstrip().startswith("#") or not line.strip() for line in text.splitlines())
    return f"{text}\nformat_version: {CALIBRATION_FORMAT_VERSION}\n".lstrip() if has_no_entries else text
