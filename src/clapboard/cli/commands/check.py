"""The `clapboard check` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from clapboard.quality.checks.runner import CheckResult

MAX_PRINTED_FINDINGS_PER_CHECK = 8


def run_check(
    dataset: Annotated[Path, typer.Argument(help="A LeRobot dataset, v3.0 or v2.1, written by any tool.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print every finding as JSON.")] = False,
    report_path: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Also write an HTML report with images and plots.")
    ] = None,
    decode_mode: Annotated[
        Literal["none", "sampled", "all"],
        typer.Option("--pictures", help="Which video frames to decode. `sampled` decodes five per second."),
    ] = "sampled",
    workers: Annotated[int | None, typer.Option(min=1, help="Number of processes. Default: one per core.")] = None,
) -> None:
    """Find defects in a dataset that would harm training. The exit status is 1 if there is an error."""
    from clapboard.common.runtime_tuning import suspend_garbage_collection

    with suspend_garbage_collection():
        from clapboard.common.terminal_output import print_json, print_message, show_progress
        from clapboard.quality.checks.runner import check_dataset

    if report_path:
        from clapboard.quality.report.render import validate_report_path, write_report

        report_path = report_path.expanduser()
        validate_report_path(report_path, dataset.expanduser())
    with show_progress() as progress:
        result = check_dataset(dataset, decode_mode, workers, progress)
    if as_json:
        print_json(result.to_json())
    else:
        print_findings(result)
    if report_path:
        write_report(result, report_path, workers)
        print_message(f"Report: {report_path}")
    raise typer.Exit(1 if result.count_findings("error") else 0)


def print_findings(result: "CheckResult") -> None:
    """Print the findings of `result` grouped by check, each group with its advice, then skips and totals."""
    from clapboard.common.terminal_output import print_result
    from clapboard.quality.checks.findings import format_count, group_by_check

    for group in group_by_check(result.findings):
        print_result(f"{group[0].severity}: {group[0].check} ({group[0].evidence})")
        commands = {finding.command for finding in group}
        for finding in group[:MAX_PRINTED_FINDINGS_PER_CHECK]:
            location = "dataset" if finding.episode is None else f"episode {finding.episode}"
            if finding.source:
                location += f" ({finding.source.label})"
            if finding.time_label:
                location += f", {finding.time_label}"
            print_result(f"  {location}: {finding.message}")
            if finding.command and len(commands) > 1:
                print_result(f"    {finding.command}")
        if len(group) > MAX_PRINTED_FINDINGS_PER_CHECK:
            print_result(f"  and {len(group) - MAX_PRINTED_FINDINGS_PER_CHECK} more, which --json lists")
        if group[0].command and len(commands) == 1:
            print_result(f"    {group[0].command}")
        print_result(f"  To do: {group[0].advice}\n")
    for entry in result.skipped:
        print_result(f"skipped: {', '.join(entry.checks)} ({entry.evidence})\n  {entry.scope_label}: {entry.reason}\n")
    episodes = format_count(len(result.get_episode_statuses()), "episode")
    errors = format_count(result.count_findings("error"), "error")
    warnings = format_count(result.count_findings("warning"), "warning")
    print_result(f"Checked {episodes}: {errors}, {warnings}.{' Some checks were skipped.' if result.skipped else ''}")
