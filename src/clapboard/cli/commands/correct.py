"""The `clapboard correct` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_correct(
    recordings: Annotated[
        list[Path], typer.Argument(help="Bag directories, bag files, or directories that contain several.")
    ],
    rig: Annotated[
        str | None, typer.Option(help="The rig that these recordings should have had: a file or a shipped name.")
    ] = None,
    swapped_cameras: Annotated[
        tuple[str, str] | None,
        typer.Option(
            "--swap-cameras",
            metavar="NAME NAME",
            help="Exchange the topics of two cameras in --rig, or else in the embedded rig.",
        ),
    ] = None,
    should_reset: Annotated[bool, typer.Option("--reset-rig", help="Remove the corrected rig.")] = False,
    message_directories: Annotated[
        list[Path] | None, typer.Option("--msg-folder", help="A directory of .msg files that the bag lacks.")
    ] = None,
) -> None:
    """Store a corrected rig with recordings, for export, inspect and review to use. No bag file is modified."""
    from clapboard.common.terminal_output import print_message
    from clapboard.episodes.corrections.rig import resolve_corrected_rig, swap_camera_topics
    from clapboard.episodes.corrections.store import load_corrections, lock_corrections, save_corrections
    from clapboard.episodes.feature_selection import select_exported_features
    from clapboard.errors import ClapboardError
    from clapboard.recording.discovery import find_recordings
    from clapboard.recording.embedded_rig import resolve_rig
    from clapboard.recording.reader import open_recording
    from clapboard.rig.loader import load_rig
    from clapboard.timeline.builder import build_timeline

    if should_reset == bool(rig or swapped_cameras):
        raise ClapboardError("Give --rig or --swap-cameras to correct the rig, or else --reset-rig.")
    override = load_rig(rig) if rig else None
    changes_by_path: dict[Path, dict[str, str | None]] = {}
    # Nothing is saved unless the rig fits every recording.
    for path in find_recordings(recordings):
        recording = open_recording(path, message_directories or ())
        corrections = load_corrections(recording)
        if should_reset:
            if corrections.rig:
                # Unlike None, this tells an export that the rig was removed, and not lost with its file.
                changes_by_path[path] = {"rig": "", "calibration": None}
            continue
        rig_file = resolve_rig(recording, override)
        rig_text = swap_camera_topics(rig_file, *swapped_cameras) if swapped_cameras else rig_file.text
        changes_by_path[path] = {"rig": rig_text, "calibration": override.calibration_text if override else None}
        corrected_rig = resolve_corrected_rig(recording, None, corrections.model_copy(update=changes_by_path[path])).rig
        build_timeline(recording, select_exported_features(recording, corrected_rig).timeline_rig)
    for path, changes in changes_by_path.items():
        recording = open_recording(path, message_directories or ())
        with lock_corrections(path):
            previous = load_corrections(recording)
            saved_path = save_corrections(recording, previous.model_copy(update=changes))
        action = "Removed the" if should_reset else "Replaced the" if previous.rig else "Saved a"
        print_message(f"{action} corrected rig in {saved_path}.")
    if not changes_by_path:
        print_message("None of these recordings has a corrected rig.")
