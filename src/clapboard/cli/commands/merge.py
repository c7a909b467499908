"""The `clapboard merge` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_merge(
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="The --out directory of the shards.")],
    workers: Annotated[int | None, typer.Option(min=1, help="Number of processes. Default: one per core.")] = None,
) -> None:
    """Finish an export that ran in parts with --shard."""
    from clapboard.cli.export_report import print_export_report
    from clapboard.common.terminal_output import show_progress
    from clapboard.export.shards import merge_shards

    with show_progress() as progress:
        report = merge_shards(output_directory, workers, progress)
    print_export_report(report)
