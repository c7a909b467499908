"""clapboard inspect"""

from pathlib import Path
from typing import Annotated

import typer

from clapboard.errors import ClapboardError


def run_inspect(
    recordings: Annotated[
        list[Path], typer.Argument(help="Bag directories, bag files, or directories that contain several.")
    ],
    rig: Annotated[
        str | None, typer.Option(help="A rig file or the name of a shipped rig, to use instead of the recording's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    plot_path: Annotated[
        Path | None,
        typer.Option(
            "--plot", metavar="FILE", help="Plot the signal and the takes of --segment idle, as .png, .svg or .pdf."
        ),
    ] = None,
    include_depth: Annotated[
        bool, typer.Option("--depth", help="Include depth cameras, as `export --depth` does.")
    ] = False,
    message_directories: Annotated[
        list[Path] | None, typer.Option("--msg-folder", help="A directory of .msg files that the bag lacks.")
    ] = None,
) -> None:
    """Show a recording's topics, clocks, latencies, gaps and takes, and the success rates of a rollout."""
    from clapboard.common.runtime_tuning import reuse_freed_memory, suspend_garbage_collection

    reuse_freed_memory()
    with suspend_garbage_collection():
        from clapboard.common.terminal_output import print_json, print_message, show_progress
        from clapboard.episodes.corrections.store import check_corrections_files
        from clapboard.quality.inspection.model import InspectionReport
        from clapboard.quality.inspection.summary import (
            build_corrected_timeline,
            compute_yields,
            inspect_recording,
            measure_export_latencies,
        )
        from clapboard.quality.inspection.tables import print_report
        from clapboard.quality.inspection.trials import summarize_checkpoints
        from clapboard.recording.discovery import find_recordings
        from clapboard.recording.reader import open_recording
        from clapboard.rig.loader import load_rig

    rig_file = load_rig(rig) if rig else None
    paths, message_directories = find_recordings(recordings), message_directories or []
    for warning in check_corrections_files(recordings, paths):
        print_message(warning, style="yellow")
    if plot_path:
        from clapboard.quality.inspection.plot import plot_activity

        if len(paths) > 1:
            raise ClapboardError(f"--plot takes one recording, and there are {len(paths)}.", "Name one.")
        timeline = build_corrected_timeline(open_recording(paths[0], message_directories), rig_file, include_depth)
        take_count = plot_activity(timeline, plot_path)
        print_message(f"Saved {plot_path}. Takes that --segment idle would find: {take_count}.")
    inspections, errors = [], {}
    with show_progress() as progress:
        latencies = {}
        if len(paths) > 1:
            latencies = measure_export_latencies(paths, rig_file, message_directories, include_depth, progress)
        for index, path in enumerate(paths):
            progress("Reading", index, len(paths))
            try:
                inspections.append(
                    inspect_recording(path, rig_file, message_directories, include_depth, latencies.get(path))
                )
            except ClapboardError as error:
                if len(paths) == 1:
                    raise
                errors[str(path)] = str(error)
    report = InspectionReport(
        recordings=inspections,
        yields=compute_yields(inspections),
        checkpoints=summarize_checkpoints(inspections),
        errors=errors,
    )
    if as_json:
        print_json(report.model_dump(by_alias=True))
    else:
        print_report(report)
    if errors:
        details = "\n".join(f"{path}: {message}" for path, message in errors.items())
        raise ClapboardError(f"{len(errors)} of {len(paths)} recordings could not be inspected.\n{details}")
