"""The command `clapboard calibrate camera`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clapboard.cli.commands.calibrate_latency import OutputOption, RigOption, save_calibration
from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError, format_choices

if TYPE_CHECKING:
    from clapboard.rig.model import Rig


def run_calibrate_camera(
    recording_path: Annotated[
        Path, typer.Argument(help="A recording of the board at varied positions and tilts.", metavar="RECORDING")
    ],
    squares: Annotated[str, typer.Option(help="The board's numbers of columns and rows, such as 10x7.")],
    camera: Annotated[
        str | None, typer.Option(help="The camera's feature, short name or topic. Required if the rig has several.")
    ] = None,
    charuco: Annotated[
        str | None, typer.Option(help="The marker dictionary of a ChArUco board, such as 4X4_50.", metavar="DICTIONARY")
    ] = None,
    marker_ratio: Annotated[float, typer.Option(help="A ChArUco marker's side divided by a square's.")] = 0.75,
    rig: RigOption = None,
    output_path: OutputOption = None,
) -> None:
    """Measure a camera's focal lengths, principal point and distortion, and print them as a ROS camera_info file."""
    from clapboard.common.files.user_files import dump_yaml
    from clapboard.common.terminal_output import print_message, print_result
    from clapboard.devices.intrinsics.board_detection import build_board_detectors
    from clapboard.devices.intrinsics.solver import calibrate_camera
    from clapboard.recording.discovery import find_recordings
    from clapboard.recording.embedded_rig import resolve_rig
    from clapboard.recording.reader import open_recording
    from clapboard.rig.calibration import Calibration
    from clapboard.rig.calibration_writer import resolve_calibration_output
    from clapboard.rig.loader import load_rig

    detectors = build_board_detectors(squares, charuco, marker_ratio)
    paths = find_recordings([recording_path])
    if len(paths) > 1:
        raise ClapboardError(f"{recording_path} holds {len(paths)} recordings. Name the one that shows the board.")
    recording = open_recording(paths[0])
    rig_file = resolve_rig(recording, load_rig(rig) if rig else None)
    feature = _resolve_camera_feature(rig_file.rig, camera)
    calibration_path = resolve_calibration_output(rig_file, output_path)

    intrinsics = calibrate_camera(recording.get_image_stream(rig_file.rig.cameras[feature].topic), detectors)
    camera_info = intrinsics.to_camera_info(_get_short_name(feature))
    print_result(dump_yaml(camera_info).rstrip())
    print_message(
        f"{feature}: focal length {intrinsics.focal_length_px:.1f} ± {intrinsics.focal_standard_error_px:.1f} pixels "
        f"from {intrinsics.view_count} views; reprojection error {intrinsics.reprojection_error_px:.2f} pixels."
    )
    save_calibration(calibration_path, rig_file, Calibration(camera_info={feature: camera_info}))


def _get_short_name(feature: str) -> str:
    """Return the last component of `feature`: "wrist" for "observation.images.wrist"."""
    return feature.rpartition(".")[2]


def _resolve_camera_feature(rig: "Rig", requested: str | None) -> str:
    """Return the feature of the camera whose feature, short name or topic is `requested`, or of the only camera."""
    if requested is None and len(rig.cameras) == 1:
        return next(iter(rig.cameras))
    for feature, camera in rig.cameras.items():
        names = (feature, _get_short_name(feature), camera.topic)
        if requested and normalize_topic(requested) in map(normalize_topic, names):
            return feature
    cause = f"The rig has no camera '{requested}'." if requested else "Select a camera with --camera."
    raise ClapboardError(cause, format_choices(requested or "", map(_get_short_name, rig.cameras), "cameras"))
