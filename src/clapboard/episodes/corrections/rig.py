"""The corrected rig of a recording, which its corrections file can carry."""

from functools import lru_cache

from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.corrections.store import load_corrections
from clapboard.errors import ClapboardError, format_choices
from clapboard.recording.embedded_rig import resolve_rig
from clapboard.recording.reader import Recording
from clapboard.rig.calibration import Calibration
from clapboard.rig.loader import RigFile, parse_calibration, parse_rig


def resolve_corrected_rig(
    recording: Recording, override: RigFile | None = None, corrections: Corrections | None = None
) -> RigFile:
    """Return the rig in the corrections of `recording`, or else `override`, or else the embedded rig.

    A corrected rig is specific to its recording, so it has priority over `override`, which a command applies to many.
    If `corrections` is None, they are loaded from the recording's file.
    """
    corrections = load_corrections(recording) if corrections is None else corrections
    if corrections.rig:
        try:
            override = _parse_rig_file(corrections.rig, corrections.calibration)
        except ClapboardError as error:
            raise ClapboardError(f"{recording.path}: {error.cause}", error.advice) from None
    return resolve_rig(recording, override)


def swap_camera_topics(rig_file: RigFile, first_name: str, second_name: str) -> str:
    """Return the text of `rig_file` with the topics of two cameras exchanged. Each keeps its other keys.

    A name is a feature key, or its last component, such as `wrist`.
    """
    keys_by_name = {key.rpartition(".")[2]: key for key in rig_file.rig.cameras}
    keys = [keys_by_name.get(name, name) for name in (first_name, second_name)]
    for key in keys:
        if key not in rig_file.rig.cameras:
            raise ClapboardError(f"The rig has no camera '{key}'.", format_choices(key, keys_by_name, "cameras"))
    if keys[0] == keys[1]:
        raise ClapboardError(f"Both names are the camera {keys[0]}.", "Name two different cameras.")
    document = parse_yaml(rig_file.text, "The rig").data
    for key, other_key in zip(keys, reversed(keys), strict=True):
        camera = rig_file.rig.cameras[key].model_dump(mode="json", by_alias=True, exclude_unset=True)
        document["features"][key] = camera | {"topic": rig_file.rig.cameras[other_key].topic}
    return dump_yaml(document)


@lru_cache(maxsize=64)
def _parse_rig_file(rig_text: str, calibration_text: str | None) -> RigFile:
    calibration = (
        parse_calibration(calibration_text, "its corrected calibration") if calibration_text else Calibration()
    )
    return RigFile(parse_rig(rig_text, "its corrected rig"), rig_text, None, calibration, calibration_text)
