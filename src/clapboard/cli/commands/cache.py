"""The `clapboard cache` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def run_cache(
    dataset_directory: Annotated[Path, typer.Argument(metavar="DATASET", help="A LeRobot v3.0 or v2.1 dataset.")],
    parent_directory: Annotated[
        Path | None,
        typer.Option("--out", help="The directory to create the cache in. Default: ~/.cache/clapboard/robodm."),
    ] = None,
    codec: Annotated[
        Literal["h264", "av1"] | None,
        typer.Option(help="Re-encode video that has another codec. By default, video is copied unchanged."),
    ] = None,
    repo_id: Annotated[str | None, typer.Option(help="The dataset's name in the manifest.")] = None,
    robot_id: Annotated[str | None, typer.Option(help="The robot's name in the manifest.")] = None,
    worker_count: Annotated[
        int | None, typer.Option("--workers", min=1, help="The number of worker processes. Default: one per core.")
    ] = None,
) -> None:
    """Write a Robo-DM training cache of the episodes that pass `clapboard check`, and print its directory."""
    from clapboard.common.terminal_output import print_message, print_result, show_progress
    from clapboard.dataset.lerobot.reader import open_dataset
    from clapboard.export.convert.robodm_cache import CacheSettings, build_cache
    from clapboard.quality.checks.runner import check_dataset

    settings = CacheSettings(parent_directory, codec, repo_id, robot_id, worker_count)
    with show_progress() as progress:
        check_result = check_dataset(dataset_directory, workers=worker_count, progress=progress)
        statuses = dict(enumerate(check_result.get_episode_statuses()))
        cache = build_cache(open_dataset(dataset_directory), settings, statuses, progress)
    for finding in check_result.findings:
        if finding.severity == "error" and finding.episode is None:
            print_message(f"{finding.message} {finding.advice}", style="yellow")
    for warning in cache.warnings:
        print_message(warning, style="yellow")
    outcome = "Found an up-to-date" if cache.is_reused else "Wrote a"
    print_message(f"{outcome} cache of {len(cache.episode_indices)} episodes.")
    print_result(str(cache.directory))
