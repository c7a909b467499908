"""The `clapboard import` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def run_import(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE...", help="HDF5 or npz files, LeRobot datasets, or directories of them."),
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory of the new dataset.")],
    fps: Annotated[
        float | None, typer.Option(min=0.01, max=1000, help="The frame rate at which HDF5 or npz files were recorded.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="The task of every episode. Overrides the stored tasks.")] = None,
    robot_type: Annotated[str | None, typer.Option(help="The robot type. Overrides the stored one.")] = None,
    codec: Annotated[
        Literal["h264", "av1"] | None, typer.Option(help="The video codec. Default: that of the source, or h264.")
    ] = None,
    timing: Annotated[
        Literal["exposure", "arrival"] | None,
        typer.Option(help="How the images are timed against the state, in the sources that do not record that."),
    ] = None,
    validation_fraction: Annotated[
        float | None,
        typer.Option("--val", help="Hold out this fraction of each task's episodes. Default: the sources' split."),
    ] = None,
    keep_failed: Annotated[bool, typer.Option("--keep-failed", help="Also import episodes marked as failed.")] = False,
    excluded_checks: Annotated[
        list[str] | None,
        typer.Option(
            "--exclude-finding",
            metavar="ID",
            help="Exclude the episodes of LeRobot sources that have one of these findings of `clapboard check`.",
        ),
    ] = None,
    excluded_severity: Annotated[
        Literal["error", "warning"] | None,
        typer.Option("--exclude-severity", help="Exclude those with a finding that is at least this severe."),
    ] = None,
    swap_red_blue: Annotated[
        bool | None,
        typer.Option(
            "--swap-red-blue/--no-swap-red-blue",
            help="Whether HDF5 or npz images are BGR. Required for JPEGs whose recorder is unknown.",
        ),
    ] = None,
    state_keys: Annotated[
        list[str] | None,
        typer.Option("--state", help="An array or feature to use as the state. Repeat it to concatenate several."),
    ] = None,
    equivalent_features: Annotated[
        list[str] | None,
        typer.Option(
            "--equivalent",
            metavar="FEATURE",
            help="This feature means the same in all sources, although their rigs convert it differently. Repeatable.",
        ),
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace an existing dataset in --out.")] = False,
    worker_count: Annotated[
        int | None, typer.Option("--workers", min=1, help="The number of worker processes. Default: one per core.")
    ] = None,
) -> None:
    """Convert HDF5 (ALOHA, robomimic, LIBERO) or npz files, or a LeRobot v2.1 or openpi dataset, to LeRobot v3.0."""
    from clapboard.common.terminal_output import print_message, print_result, show_progress
    from clapboard.dataset.policies import format_training_command, list_policy_incompatibilities
    from clapboard.export.convert.importer import ImportSettings, import_dataset
    from clapboard.quality.checks.finding_filter import parse_finding_filter

    settings = ImportSettings(
        output_directory,
        fps=fps,
        task=task,
        robot_type=robot_type,
        codec=codec,
        timing=timing,
        validation_fraction=validation_fraction,
        keep_failed=keep_failed,
        finding_filter=parse_finding_filter(excluded_checks, excluded_severity),
        swap_red_blue=swap_red_blue,
        state_keys=tuple(dict.fromkeys(state_keys or ())),
        equivalent_features=tuple(equivalent_features or ()),
        replace=replace,
        worker_count=worker_count,
    )
    with show_progress() as progress:
        report = import_dataset(sources, settings, progress)
    write_result = report.write_result
    for warning in (*report.warnings, *write_result.warnings):
        print_message(warning, style="yellow")
    print_result(
        f"Imported {write_result.episode_count} episodes ({write_result.row_count} rows) into {output_directory}: "
        f"{report.copied_video_count} videos copied, {report.encoded_video_count} encoded."
    )
    if not list_policy_incompatibilities("act", report.spec):
        command = format_training_command(
            "act", output_directory, report.spec, report.tasks, report.held_out, validation_fraction or 0
        )
        print_result(f"To train:\n{command}")
