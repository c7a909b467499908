"""The `clapboard repair` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_repair(
    recording_path: Annotated[
        Path, typer.Argument(metavar="RECORDING", help="A bag directory or file. It is not modified.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="A new or empty directory for the copy.")],
    msg_directories: Annotated[
        list[Path] | None,
        typer.Option("--msg-folder", help="A directory of .msg files, to embed definitions that the bag lacks."),
    ] = None,
) -> None:
    """Write a valid copy of a truncated or corrupt recording, for tools that need a closed bag."""
    from clapboard.common.terminal_output import print_message, print_result, show_progress
    from clapboard.episodes.corrections.file import Corrections, write_corrections_file
    from clapboard.episodes.corrections.store import INNER_FILE_NAME, load_corrections
    from clapboard.recording.identity import compute_fingerprint
    from clapboard.recording.reader import open_recording
    from clapboard.recording.repair import repair_recording

    recording = open_recording(recording_path, msg_directories or ())
    for warning in recording.warnings:
        print_message(warning, style="yellow")
    corrections = load_corrections(recording)

    def copy_corrections(directory: Path) -> None:
        if corrections != Corrections():
            write_corrections_file(directory / INNER_FILE_NAME, corrections, compute_fingerprint(recording))

    with show_progress() as progress:
        result = repair_recording(recording, output_directory, progress, copy_corrections)
    if result.corrupt_count:
        print_message(f"Excluded {result.corrupt_count:,} messages that fail their checksum.", style="yellow")
    duration_s = (recording.end_ns - recording.start_ns) / 1e9
    print_message(f"Copied {result.copied_count:,} messages, {duration_s:.1f} s.")
    print_result(str(output_directory))
