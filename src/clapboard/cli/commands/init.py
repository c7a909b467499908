"""clapboard init"""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from clapboard.station.rig_generator.yaml_writer import GeneratedRig


def run_init(
    bag: Annotated[
        Path | None,
        typer.Argument(
            help="A bag directory or file. If a directory has several bags, the first is used. "
            "Without a bag, the live graph and the connected devices are used."
        ),
    ] = None,
    output_path: Annotated[Path, typer.Option("--out", help="The rig file to create, or - to print it.")] = Path(
        "rig.yaml"
    ),
    message_directories: Annotated[
        list[Path] | None,
        typer.Option("--msg-folder", help="A directory of .msg files, for types that the bag does not define."),
    ] = None,
    namespace: Annotated[str, typer.Option(help="Without a bag: use only the topics in this ROS namespace.")] = "",
    duration_s: Annotated[
        float, typer.Option("--seconds", min=0.5, max=60, help="Without a bag: how long to sample the topics.")
    ] = 3.0,
) -> None:
    """Generate a rig file from the live graph and the connected devices, or from a bag."""
    from clapboard.common.files.output_guard import validate_output_file
    from clapboard.common.terminal_output import print_message, print_result
    from clapboard.station.rig_generator.clocks import settle_clocks_by_asking
    from clapboard.station.rig_generator.generator import (
        add_missing_state_warning,
        save_rig_file,
    )
    from clapboard.station.rig_generator.yaml_writer import format_choices_summary, format_rig_yaml

    is_printed = str(output_path) == "-"
    if not is_printed:
        validate_output_file(output_path)
    if bag:
        rig, next_command = _generate_from_bag(bag, output_path, message_directories or [])
    else:
        rig, next_command = _generate_from_graph(output_path, namespace, duration_s)
    add_missing_state_warning(rig)
    settle_clocks_by_asking(rig, partial(typer.confirm, default=None, err=True) if sys.stdin.isatty() else None)
    if not is_printed:
        save_rig_file(format_rig_yaml(rig), output_path)
        print_message(format_choices_summary(rig))
    for warning in rig.warnings:
        print_message(warning, style="yellow")
    if is_printed:
        print_result(format_rig_yaml(rig).rstrip())
        return
    print_message(f"Review the file, then run: {shlex.join(next_command)}")
    print_result(str(output_path))


def _generate_from_bag(bag: Path, rig_path: Path, message_directories: list[Path]) -> tuple["GeneratedRig", list[str]]:
    """Return the rig for `bag`, and the command that exports the bag with it."""
    from clapboard.common.terminal_output import print_message
    from clapboard.recording.discovery import find_recordings
    from clapboard.recording.reader import open_recording
    from clapboard.station.rig_generator.clocks import settle_clocks_from_recording
    from clapboard.station.rig_generator.generator import generate_rig
    from clapboard.station.topic_sample import sample_recording_topics

    recording = open_recording(find_recordings([bag])[0], message_directories)
    for warning in recording.warnings:
        print_message(warning, style="yellow")
    rig = generate_rig(sample_recording_topics(recording), str(recording.path))
    if rig.clock_ambiguities:
        settle_clocks_from_recording(rig, recording)
    export_command = ["clapboard", "export", str(bag), "--rig", str(rig_path), "--out", "dataset"]
    for directory in message_directories:
        export_command += ["--msg-folder", str(directory)]
    if not recording.read_marks() and "task_topic" not in rig.episodes:
        export_command += ["--task", "what the robot does"]
    return rig, export_command


def _generate_from_graph(rig_path: Path, namespace: str, duration_s: float) -> tuple["GeneratedRig", list[str]]:
    """Return the rig for the live graph and the connected devices, and the command that checks it."""
    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import print_message
    from clapboard.station.rig_generator.devices import generate_live_rig

    require_ros()
    from clapboard.nodes.clients.graph_probe import probe_all_topics

    print_message("Sampling the ROS graph. Keep the robot and its teleoperation running.")
    rig = generate_live_rig(probe_all_topics(namespace, duration_s))
    options = ["--namespace", namespace] if namespace else []
    return rig, ["clapboard", "doctor", "--rig", str(rig_path), *options]
