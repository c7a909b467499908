"""Chooses the rig that applies to a recording: the user's, or the one embedded in the recording."""

from dataclasses import replace
from typing import TYPE_CHECKING

from clapboard.errors import ClapboardError
from clapboard.rig.calibration import Calibration
from clapboard.rig.loader import RigFile, parse_calibration, parse_rig

if TYPE_CHECKING:
    from clapboard.recording.reader import Recording

# By (rig text, calibration text). Thousands of recordings share a few rigs, and parsing YAML is slow.
_parsed_rigs: dict[tuple[str, str | None], RigFile] = {}


def resolve_rig(recording: "Recording", override: RigFile | None = None) -> RigFile:
    """Return `override` if it is given, and otherwise the rig embedded in `recording`.

    An `override` without a calibration of its own gets the recording's. Raises ClapboardError if there is no rig.
    """
    rig_text, calibration_text = recording.rig_text, recording.calibration_text
    if override:
        if override.calibration_text or not calibration_text:
            return override
        return replace(override, calibration=_parse_embedded_calibration(recording), calibration_text=calibration_text)
    if not rig_text:
        raise ClapboardError(
            f"{recording.path} has no embedded rig.",
            "Generate one with `clapboard init`, and pass it with --rig. "
            f"The recording's topics are: {', '.join(recording.topics) or 'none'}.",
        )
    key = (rig_text, calibration_text)
    if key not in _parsed_rigs:
        rig = parse_rig(rig_text, f"The rig inside {recording.path}")
        _parsed_rigs[key] = RigFile(rig, rig_text, None, _parse_embedded_calibration(recording), calibration_text)
    return _parsed_rigs[key]


def _parse_embedded_calibration(recording: "Recording") -> Calibration:
    if not recording.calibration_text:
        return Calibration()
    return parse_calibration(recording.calibration_text, f"The calibration inside {recording.path}")
