"""The command `clapboard calibrate latency`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

from clapboard.errors import ClapboardError

if TYPE_CHECKING:
    from clapboard.rig.calibration import Calibration, Latency
    from clapboard.rig.loader import RigFile
    from clapboard.rig.model import Rig
    from clapboard.timeline.latency.result import CameraMeasurement

RigOption = Annotated[
    str | None, typer.Option(help="A rig file or the name of a shipped rig. The default is the recording's own rig.")
]
OutputOption = Annotated[
    Path | None, typer.Option("--out", help="The calibration file to update. The default is the rig's.", metavar="FILE")
]
NOTHING_MEASURED_EXIT_STATUS = 1


def run_calibrate_latency(
    recordings: Annotated[list[Path], typer.Argument(help="Ordinary recordings of one rig, in which the arm moves.")],
    rig: RigOption = None,
    output_path: OutputOption = None,
    budget_s: Annotated[
        float, typer.Option("--seconds", min=3, max=300, help="The maximum seconds of motion to use per recording.")
    ] = 60,
    msg_directories: Annotated[
        list[Path] | None, typer.Option("--msg-folder", help="A directory of .msg definitions that the bag lacks.")
    ] = None,
) -> None:
    """Measure each camera's latency from exposure to timestamp, and the delay from commands to joint motion."""
    from clapboard.common.files.output_guard import validate_output_file
    from clapboard.common.terminal_output import print_message
    from clapboard.recording.discovery import find_recordings
    from clapboard.recording.embedded_rig import resolve_rig
    from clapboard.recording.reader import open_recording
    from clapboard.rig.calibration import Calibration
    from clapboard.rig.calibration_writer import resolve_calibration_output
    from clapboard.rig.loader import load_rig
    from clapboard.timeline.latency.plot import PLOT_FILE, plot_measurements
    from clapboard.timeline.latency.selection import combine_measurements

    rig_override = load_rig(rig) if rig else None
    paths = find_recordings(recordings)
    rig_file = resolve_rig(open_recording(paths[-1], msg_directories or []), rig_override)
    if not rig_file.rig.cameras:
        raise ClapboardError("The rig has no camera. Add one as observation.images.NAME.")
    calibration_path = resolve_calibration_output(rig_file, output_path)
    plot_path = calibration_path.with_name(f"{calibration_path.stem}.latency.png")
    validate_output_file(plot_path, PLOT_FILE)

    measurements, command_lag_ms = _measure_recordings(paths, rig_file.rig, budget_s, msg_directories or [])
    latencies = {feature: combine_measurements(measurements[feature]) for feature in measurements}
    _print_latencies(latencies, command_lag_ms)
    plot_measurements(measurements, latencies, plot_path)
    print_message(f"Wrote the plot {plot_path}.")

    measured = {feature: latency for feature, latency in latencies.items() if latency.source != "none"}
    if not measured:
        print_message("No latency was saved. Record 20 s or more of varied motion, with the arm in each camera's view.")
        raise typer.Exit(NOTHING_MEASURED_EXIT_STATUS)
    save_calibration(calibration_path, rig_file, Calibration(latency=measured, command_lag_ms=command_lag_ms))
    for feature in measured:
        if rig_file.rig.cameras[feature].latency_ms is not None:
            warning = (
                f"The rig sets latency_ms for {feature}, which takes precedence. Remove it to use the calibration."
            )
            print_message(warning, style="yellow")


def save_calibration(calibration_path: Path, rig_file: "RigFile", calibration: "Calibration") -> None:
    """Merge `calibration` into the file at `calibration_path`, and print how to use it if `rig_file` does not yet."""
    from clapboard.common.terminal_output import print_message
    from clapboard.rig.calibration_writer import merge_calibration
    from clapboard.rig.loader import get_calibration_path

    merge_calibration(calibration_path, rig_file, calibration)
    message = f"Saved {calibration_path}."
    path_in_use = get_calibration_path(rig_file)
    if path_in_use is None or path_in_use.resolve() != calibration_path.resolve():
        message += " To use it, name it under 'calibration:' in the rig file."
    print_message(message)


def _measure_recordings(
    paths: Sequence[Path], rig: "Rig", budget_s: float, msg_directories: Sequence[Path]
) -> "tuple[dict[str, list[CameraMeasurement]], float | None]":
    """Return each camera's measurements, one per recording, and the median command lag in ms if there is one."""
    from clapboard.common.terminal_output import show_progress
    from clapboard.recording.reader import open_recording
    from clapboard.timeline.builder import build_timeline
    from clapboard.timeline.latency.measure import measure_command_lag_ms, measure_latencies

    measurements: dict[str, list[CameraMeasurement]] = {feature: [] for feature in rig.cameras}
    command_lags_ms = []
    with show_progress() as progress:
        for index, path in enumerate(paths):
            progress("Measuring", index, len(paths))
            timeline = build_timeline(open_recording(path, msg_directories), rig)
            for feature, measurement in measure_latencies(timeline, budget_s, is_exhaustive=True).items():
                measurements[feature].append(measurement)
            if (command_lag_ms := measure_command_lag_ms(timeline, budget_s)) is not None:
                command_lags_ms.append(command_lag_ms)
    return measurements, round(median(command_lags_ms), 1) if command_lags_ms else None


def _print_latencies(latencies: "Mapping[str, Latency]", command_lag_ms: float | None) -> None:
    from clapboard.common.terminal_output import print_result, print_table

    rows = [
        (feature, "-", "-", latency.note)
        if latency.source == "none"
        else (feature, latency.latency_ms, latency.exposure_to_arrival_ms, latency.note)
        for feature, latency in latencies.items()
    ]
    print_table(("Camera", "Latency ms", "Exposure to arrival ms", "Note"), rows)
    if command_lag_ms is not None:
        print_result(
            f"The joints follow their commands after {command_lag_ms:.0f} ms. Export does not remove this delay."
        )
