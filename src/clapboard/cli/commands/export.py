"""The `clapboard export` command."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

# The panels of `--help`.
INPUT = "Input"
SEGMENTATION = "Segmentation"
FILTERING = "Take selection"
DATASET = "Dataset"
TRAINING = "Training"
SCALING = "Scaling"


def _define_option(panel: str, flag: str, help_text: str, **details: Any) -> Any:
    return typer.Option(flag, help=help_text, rich_help_panel=panel, show_default=False, **details)


def run_export(
    recordings: Annotated[
        list[Path], typer.Argument(help="Bag directories, bag files, or directories that contain several.")
    ],
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The dataset's directory.", metavar="DIR")
    ] = None,
    append: Annotated[
        bool, typer.Option("--append", help="Add to the episodes in --out, and keep those as they are.")
    ] = False,
    reapply: Annotated[
        bool, typer.Option("--reapply", help="Derive these recordings' episodes in --out again, under these options.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Delete the dataset that is in --out.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the episodes and the changes, and write nothing.")
    ] = False,
    rig: Annotated[
        str | None, _define_option(INPUT, "--rig", "A rig file or shipped rig name. Overrides the recording's rig.")
    ] = None,
    message_directories: Annotated[
        list[Path] | None,
        _define_option(INPUT, "--msg-folder", "A directory of .msg files that the bag lacks. Repeatable."),
    ] = None,
    segment: Annotated[
        Literal["marks", "annotations", "idle", "done", "whole"] | None,
        _define_option(
            SEGMENTATION,
            "--segment",
            "How to find takes. Default: annotations if given, else marks, else the whole of another tool's bag.",
        ),
    ] = None,
    annotations: Annotated[
        Path | None, _define_option(SEGMENTATION, "--annotations", "A JSON, YAML or CSV file of time ranges and tasks.")
    ] = None,
    task: Annotated[
        str | None, _define_option(SEGMENTATION, "--task", "The task text for takes that have none.")
    ] = None,
    pre_roll_s: Annotated[
        float | None, _define_option(SEGMENTATION, "--pre-roll", "Seconds to add before each take.")
    ] = None,
    post_roll_s: Annotated[
        float | None, _define_option(SEGMENTATION, "--post-roll", "Seconds to add after each take.")
    ] = None,
    trim_idle: Annotated[
        bool | None,
        _define_option(SEGMENTATION, "--trim-idle/--no-trim-idle", "Remove idle time from both ends of each take."),
    ] = None,
    max_pause_s: Annotated[
        float | None,
        _define_option(
            SEGMENTATION,
            "--max-pause",
            "Cut pauses longer than this many seconds out of each take. Each remaining segment is an episode.",
        ),
    ] = None,
    idle_threshold: Annotated[
        float | None, _define_option(SEGMENTATION, "--idle-threshold", "Motion below this is idle. Default: 0.01.")
    ] = None,
    idle_time_s: Annotated[
        float | None, _define_option(SEGMENTATION, "--idle-time", "Idle seconds that end a take. Default: 2.")
    ] = None,
    saved_annotations_path: Annotated[
        Path | None,
        _define_option(
            SEGMENTATION, "--save-annotations", "Do a dry run, and save its episodes to this annotation file."
        ),
    ] = None,
    on_gap: Annotated[
        Literal["skip", "split"],
        _define_option(FILTERING, "--on-gap", "Exclude a take that has a gap, or split it there. Default: skip."),
    ] = "skip",
    keep_failed: Annotated[bool, _define_option(FILTERING, "--keep-failed", "Also export failed takes.")] = False,
    policy_takes: Annotated[
        Literal["exclude", "include", "corrections"] | None,
        _define_option(
            FILTERING,
            "--policy-takes",
            "Exclude the takes in which a policy had control (the default), include them with the column "
            "`intervention`, or export each of the operator's corrections as an episode.",
        ),
    ] = None,
    min_length_s: Annotated[
        float | None, _define_option(FILTERING, "--min-length", "Exclude takes shorter than this many seconds.")
    ] = None,
    max_length_s: Annotated[
        float | None,
        _define_option(FILTERING, "--max-length", "Exclude takes longer than this many seconds. Default: 2048."),
    ] = None,
    operators: Annotated[
        list[str] | None, _define_option(FILTERING, "--operator", "Export only this operator's takes. Repeatable.")
    ] = None,
    robot_ids: Annotated[
        list[str] | None, _define_option(FILTERING, "--robot-id", "Export only this robot's takes. Repeatable.")
    ] = None,
    notes: Annotated[
        list[str] | None, _define_option(FILTERING, "--note", "Export only takes with this note; * is a wildcard.")
    ] = None,
    excluded_checks: Annotated[
        list[str] | None,
        _define_option(
            FILTERING,
            "--exclude-finding",
            "Exclude the takes that have one of these findings of `clapboard check`: frozen,spike",
            metavar="ID",
        ),
    ] = None,
    excluded_severity: Annotated[
        Literal["error", "warning"] | None,
        _define_option(FILTERING, "--exclude-severity", "Exclude the takes with a finding at least this severe."),
    ] = None,
    restore_dropped: Annotated[
        bool, _define_option(FILTERING, "--restore-dropped", "Add the takes that `clapboard drop` removed again.")
    ] = False,
    dataset_format: Annotated[
        Literal["lerobot", "lerobot-v2.1", "hdf5", "npz"] | None,
        _define_option(DATASET, "--format", "The dataset format. Default: lerobot, which is v3.0."),
    ] = None,
    fps: Annotated[float | None, _define_option(DATASET, "--fps", "Rows per second. Overrides the rig.")] = None,
    timing: Annotated[
        Literal["exposure", "arrival"] | None,
        _define_option(
            DATASET,
            "--timing",
            "Pair each image with the state at its exposure (the default, for `clapboard rollout`), or make it as old "
            "as a live reader gets it (for runtimes that pair the latest messages, such as LeRobot's and openpi's).",
        ),
    ] = None,
    codec: Annotated[
        Literal["h264", "av1"] | None,
        _define_option(DATASET, "--codec", "The video codec. h264, the default, is faster; LeRobot itself uses av1."),
    ] = None,
    include_depth: Annotated[
        bool, _define_option(DATASET, "--depth", "Include depth cameras. ACT cannot train on them.")
    ] = False,
    include_outcomes: Annotated[
        bool, _define_option(DATASET, "--outcomes", "Add the columns next.done, next.success and next.reward.")
    ] = False,
    joints: Annotated[
        list[str] | None, _define_option(DATASET, "--joints", "Export only these joints, in this order: a,b,left_*")
    ] = None,
    reference_directory: Annotated[
        Path | None, _define_option(DATASET, "--like", "Match this dataset's features, so that the two can be merged.")
    ] = None,
    equivalent_features: Annotated[
        list[str] | None,
        _define_option(
            DATASET,
            "--equivalent",
            "This feature means the same in all rigs, although they convert it differently. Repeatable.",
            metavar="FEATURE",
        ),
    ] = None,
    validation_fraction: Annotated[
        float | None, _define_option(TRAINING, "--val", "Hold out this fraction of each task's episodes, from the end.")
    ] = None,
    split_unit: Annotated[
        Literal["take", "recording", "operator"] | None,
        _define_option(
            TRAINING, "--val-by", "What --val holds out as a whole. Default: the dataset's choice, or take."
        ),
    ] = None,
    hold_out_tasks: Annotated[
        list[str] | None, _define_option(TRAINING, "--hold-out-task", "Hold out all episodes of this task. Repeatable.")
    ] = None,
    policy: Annotated[
        str | None,
        _define_option(
            TRAINING, "--policy", "Check that the dataset suits act, diffusion, smolvla, pi0, pi05, openpi or groot."
        ),
    ] = None,
    relative_chunk_size: Annotated[
        int | None,
        _define_option(
            TRAINING,
            "--relative-actions",
            "Store the statistics of LeRobot's relative actions, for chunks of this many rows, such as 50. 0 is off.",
            metavar="ROWS",
        ),
    ] = None,
    worker_count: Annotated[
        int | None, _define_option(SCALING, "--workers", "Number of encoding processes. Default: one per core.", min=1)
    ] = None,
    ray_address: Annotated[
        str | None, _define_option(SCALING, "--ray", "Encode on the Ray cluster at this address.", metavar="ADDRESS")
    ] = None,
    shard: Annotated[
        str | None, _define_option(SCALING, "--shard", "Encode part I of N, for `clapboard merge`.", metavar="I/N")
    ] = None,
) -> None:
    """Convert recordings to a dataset."""
    from clapboard.common.runtime_tuning import suspend_garbage_collection
    from clapboard.export.worker_preload import preload_export_workers

    is_dry_run = dry_run or saved_annotations_path is not None
    # The video of a new dataset is rarely cached, so the encoders can start while this process imports its modules.
    if output_directory and not (output_directory.exists() or ray_address or is_dry_run):
        preload_export_workers(worker_count)
    with suspend_garbage_collection():
        from clapboard.cli.export_report import print_export_report
        from clapboard.common.terminal_output import print_message, print_result, show_progress
        from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
        from clapboard.export.pipeline import export_dataset, preview_export
        from clapboard.export.settings import ExportSettings
        from clapboard.quality.checks.finding_filter import parse_finding_filter

    segmentation = SegmentationSettings(
        segment=segment,
        annotations=annotations,
        task=task,
        pre_roll_s=pre_roll_s,
        post_roll_s=post_roll_s,
        min_length_s=min_length_s,
        max_length_s=max_length_s,
        trim_idle=trim_idle,
        max_pause_s=max_pause_s,
        idle_threshold=idle_threshold,
        idle_rest_s=idle_time_s,
    )
    filters = {"operator": operators, "robot_id": robot_ids, "note": notes}
    metadata_filters = {key: tuple(patterns) for key, patterns in filters.items() if patterns}
    settings = ExportSettings(
        output_directory=output_directory,
        rig=rig,
        message_directories=tuple(message_directories or ()),
        fps=fps,
        timing=timing,
        segmentation=segmentation,
        acceptance=AcceptanceRules(on_gap, keep_failed, metadata_filters, policy_takes),
        finding_filter=parse_finding_filter(excluded_checks, excluded_severity),
        restore_dropped=restore_dropped,
        format=dataset_format,
        codec=codec,
        include_depth=include_depth,
        include_outcomes=include_outcomes,
        joints=tuple(name.strip() for names in joints or () for name in names.split(",") if name.strip()),
        reference_directory=reference_directory,
        policy=policy,
        relative_chunk_size=relative_chunk_size,
        validation_fraction=validation_fraction,
        split_unit=split_unit,
        hold_out_tasks=tuple(hold_out_tasks or ()),
        append=append,
        replace=replace,
        reapply=reapply,
        equivalent_features=tuple(equivalent_features or ()),
        worker_count=worker_count,
        ray_address=ray_address,
    )
    if shard and not is_dry_run:
        from clapboard.export.shards import export_shard

        with show_progress() as progress:
            video_count = export_shard(recordings, settings, shard, progress)
        print_result(f"Shard {shard} encoded its {video_count} videos. When all have finished, run `clapboard merge`.")
        return
    with show_progress() as progress:
        if is_dry_run:
            report = preview_export(recordings, settings, saved_annotations_path, progress)
        else:
            report = export_dataset(recordings, settings, progress)
    print_export_report(report)
    if saved_annotations_path:
        print_message(f"Saved {saved_annotations_path}. To export its takes, pass it to --annotations.")
