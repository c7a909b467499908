"""clapboard demo"""

from pathlib import Path
from typing import Annotated

import typer


def run_demo(
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for recordings/, dataset/ and report.html.")
    ] = Path("demo"),
) -> None:
    """Record a simulated arm over ROS 2, export its takes as a LeRobot dataset, and check the dataset."""
    from clapboard.cli.commands.check import print_findings
    from clapboard.cli.export_report import print_export_report
    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import print_message, print_result, show_progress
    from clapboard.export.pipeline import export_dataset
    from clapboard.export.settings import ExportSettings
    from clapboard.quality.checks.runner import check_dataset
    from clapboard.quality.report.render import write_report
    from clapboard.station.demo import prepare_demo_directory, record_demo

    require_ros()
    output_directory = output_directory.expanduser()
    dataset_directory = prepare_demo_directory(output_directory)
    recording_directory = record_demo(output_directory, print_message)
    print_message(f"Exporting {recording_directory}")
    with show_progress() as progress:
        export_report = export_dataset([recording_directory], ExportSettings(dataset_directory, replace=True), progress)
    print_export_report(export_report)
    check_result, report_path = check_dataset(dataset_directory), output_directory / "report.html"
    write_report(check_result, report_path)
    print_result("")
    print_findings(check_result)
    print_result(f"Report: {report_path}")
