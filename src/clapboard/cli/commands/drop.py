"""The `clapboard drop` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_drop(
    dataset: Annotated[Path, typer.Argument(help="A LeRobot dataset that Clapboard exported.")],
    selectors: Annotated[
        list[str], typer.Argument(metavar="TAKE...", help="Take IDs from `clapboard check`, or episode indices.")
    ],
    worker_count: Annotated[
        int | None, typer.Option("--workers", min=1, help="Number of processes. Default: one per core.")
    ] = None,
) -> None:
    """Remove takes from a dataset, so that later exports to it also exclude them. No recording is modified."""
    from clapboard.cli.export_report import print_changes, print_summary
    from clapboard.common.terminal_output import print_message, show_progress
    from clapboard.export.curation.drop import drop_takes

    with show_progress() as progress:
        report = drop_takes(dataset.expanduser(), selectors, worker_count, progress)
    for warning in report.warnings:
        print_message(warning)
    print_changes(report.changes or ())
    print_summary(report)
