"""The format of a corrections file. `store` decides which file belongs to which recording."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from clapboard.common.files.operations import write_atomically
from clapboard.common.files.user_files import parse_json, parse_yaml, read_text, validate_document
from clapboard.episodes.annotations.file_reader import INVISIBLE_CHARACTER_TABLE
from clapboard.episodes.take import Outcome
from clapboard.errors import ClapboardError, require_known_version
from clapboard.recording.identity import Fingerprint
from clapboard.rig.base_model import ConfigSection
from clapboard.rig.episodes import SegmentationMode

CORRECTIONS_FORMAT_VERSION = 2
MAX_CORRECTIONS_BYTES = 4 << 20

# On the recorder's clock, like marks, so that it remains valid after a change of rig or calibration.
ReceiveNs = Annotated[int, Field(ge=-(2**62), lt=2**62)]
Label = Annotated[str, AfterValidator(lambda text: text.translate(INVISIBLE_CHARACTER_TABLE).strip())]


class SubtaskCorrection(ConfigSection):
    """One subtask of a corrected take. It lasts until the next one starts."""

    start_ns: ReceiveNs = Field(
        description="Its start, in nanoseconds on the recorder's clock. The first subtask starts with the take."
    )
    name: Label = Field(description="Its name. An empty name leaves the interval without a subtask.")


class Correction(ConfigSection):
    """The changes to one take. A key that is omitted keeps the value from segmentation."""

    was_ns: tuple[ReceiveNs, ReceiveNs] | None = Field(
        default=None,
        description="The start and end that the take had before it was corrected, in nanoseconds on the recorder's "
        "clock. They identify the take. If omitted, the entry adds a take.",
    )
    start_ns: ReceiveNs | None = Field(
        default=None, description="The new start, in nanoseconds on the recorder's clock. Required for an added take."
    )
    end_ns: ReceiveNs | None = Field(
        default=None, description="The new end, in nanoseconds on the recorder's clock. Required for an added take."
    )
    task: Label | None = Field(default=None, description="The new task.")
    outcome: Outcome | None = Field(default=None, description="The new outcome. An added take defaults to `success`.")
    subtasks: tuple[SubtaskCorrection, ...] | None = Field(
        default=None, description="All subtasks of the take, in time order. An empty list removes them."
    )

    @model_validator(mode="after")
    def _validate_interval(self) -> "Correction":
        if self.start_ns is None or self.end_ns is None:
            if self.was_ns is None:
                raise ValueError("a new take needs start_ns and end_ns. Add them")
        elif self.end_ns <= self.start_ns:
            raise ValueError("the take ends before it starts. Swap start_ns and end_ns")
        if any(first.start_ns > second.start_ns for first, second in pairwise(self.subtasks or ())):
            raise ValueError("the subtasks are not in time order. Sort them by start_ns")
        return self


class Corrections(ConfigSection):
    """The corrections of one recording."""

    format_version: PositiveInt = Field(
        default=CORRECTIONS_FORMAT_VERSION, description="The version of this format. A newer version is rejected."
    )
    segment: SegmentationMode | None = Field(
        default=None,
        description="The segmentation method that review used. Export uses it too, unless `--segment` is given.",
    )
    takes: tuple[Correction, ...] = Field(default=(), description="One entry for each changed or added take.")
    rig: str | None = Field(
        default=None,
        description="The text of a rig file that replaces both the embedded rig and `--rig`. `clapboard correct` "
        "sets it, and `--reset-rig` leaves it empty.",
    )
    calibration: str | None = Field(
        default=None, description="The text of that rig's calibration file. If omitted, the embedded one applies."
    )

    @model_validator(mode="after")
    def _validate_calibration(self) -> "Corrections":
        if self.calibration and not self.rig:
            raise ValueError("calibration applies only to a corrected rig. Set both with `clapboard correct --rig`")
        return self


class CorrectionsFile(Corrections):
    """The content of a corrections file."""

    recording: Fingerprint | None = Field(
        default=None,
        description="The fingerprint of the recording, which Clapboard writes. Without it, the file applies to the "
        "recording that it is in or named after.",
    )

    def to_corrections(self) -> Corrections:
        """Return the corrections alone, so that they compare equal whatever the file's version and fingerprint."""
        return Corrections(segment=self.segment, takes=self.takes, rig=self.rig, calibration=self.calibration)


def read_corrections_file(path: Path) -> CorrectionsFile:
    """Read the file at `path`. Raises ClapboardError if it is invalid, or has a newer format version."""
    text = read_text(path, limit_bytes=MAX_CORRECTIONS_BYTES)
    try:
        file = CorrectionsFile.model_validate(parse_json(text))
    except ValueError:
        # The YAML reader is slower, but its errors name the line and the fix.
        document = parse_yaml(text, str(path))
        if isinstance(document.data, dict) and isinstance(version := document.data.get("format_version"), int):
            require_known_version(version, CORRECTIONS_FORMAT_VERSION, str(path))
        file = validate_document(CorrectionsFile, document, str(path))
    require_known_version(file.format_version, CORRECTIONS_FORMAT_VERSION, str(path))
    return file


def write_corrections_file(path: Path, corrections: Corrections, fingerprint: Fingerprint) -> None:
    """Replace the file at `path` atomically: after a crash, it has either the old or the new content."""
    document = corrections.model_dump(mode="json", exclude_none=True) | {"recording": fingerprint.model_dump()}
    content = f"{json.dumps(document, ensure_ascii=False, indent=2)}\n".encode(errors="replace")
    if len(content) > MAX_CORRECTIONS_BYTES:
        raise ClapboardError(
            f"The corrections would exceed {MAX_CORRECTIONS_BYTES >> 20} MiB, and were not saved.", "Shorten the tasks."
        )
    try:
        write_atomically(path, content)
    except OSError as error:
        raise build_save_error(path, error) from None


def build_save_error(path: Path, error: OSError) -> ClapboardError:
    """Return the error to raise when writing or locking the corrections file `path` fails with `error`."""
    return ClapboardError(f"Cannot save {path}: {error.strerror}.", "Copy the recording to a writable directory.")
