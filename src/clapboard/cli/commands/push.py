"""The `clapboard push` command."""

from pathlib import Path
from typing import Annotated

import typer

from clapboard.common.text import format_truncated_list

MAX_LISTED_WITHHELD_FILES = 12


def run_push(
    dataset_directory: Annotated[Path, typer.Argument(metavar="DATASET", help="A LeRobot v3.0 or v2.1 dataset.")],
    repo_id: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The repository's name on the Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Make the repository public.")] = False,
    license_id: Annotated[
        str | None, typer.Option("--license", help="The license to state in the dataset card, such as apache-2.0.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files to upload, and upload nothing.")] = False,
) -> None:
    """Upload a dataset to the Hugging Face Hub, privately unless --public is given."""
    from clapboard.common.terminal_output import print_message, print_result, show_progress
    from clapboard.dataset.lerobot.reader import open_dataset
    from clapboard.export.hub.upload import plan_push, push_dataset

    plan = plan_push(open_dataset(dataset_directory), repo_id, license_id)
    if plan.withheld_files:
        print_message(f"Not uploaded: {format_truncated_list(plan.withheld_files, MAX_LISTED_WITHHELD_FILES)}.")
    if dry_run:
        print_result("\n".join(plan.files))
        return
    with show_progress() as progress:
        result = push_dataset(plan, public=public, progress=progress)
    print_message(
        f"Pushed content version {plan.content_version} as {'public' if public else 'private'}, "
        f"moved the tag {plan.tag}, and deleted {len(result.deleted_files)} stale files."
    )
    print_result(result.url)
