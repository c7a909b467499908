"""clapboard doctor"""

from pathlib import Path
from typing import Annotated

import typer

SEVERITY_STYLES = {"ok": "green", "warning": "yellow", "error": "red"}


def run_doctor(
    rig: Annotated[str, typer.Option(help="A rig file, or the name of a shipped rig such as so101.")],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory that you will record to, for the disk check.")
    ] = Path(),
    namespace: Annotated[str, typer.Option(help="The station's ROS namespace. A simulated rig uses /sim.")] = "",
    duration_s: Annotated[
        float, typer.Option("--seconds", min=0.5, max=60, help="How long to measure each stream.")
    ] = 3.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check a rig before recording, and print the fix for each fault. It never moves an arm."""
    from dataclasses import asdict

    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import create_console, escape_control_characters, print_json, print_message
    from clapboard.rig.loader import load_rig
    from clapboard.station.bringup import resolve_station_namespace
    from clapboard.station.doctor.install import check_installation, read_installation
    from clapboard.station.doctor.runner import check_rig

    rig_file = load_rig(rig)
    require_ros()
    from clapboard.nodes.clients.graph_probe import probe_rig_topics

    snapshot = probe_rig_topics(rig_file.rig, resolve_station_namespace(rig_file.rig, namespace), duration_s)
    findings = check_installation(read_installation())
    findings += check_rig(rig_file, snapshot, output_directory.expanduser(), duration_s)
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings]})
    else:
        console = create_console()
        for finding in findings:
            console.print(f"{finding.severity:8}", style=SEVERITY_STYLES[finding.severity], end="")
            console.print(escape_control_characters(f"{finding.subject}: {finding.message}"), soft_wrap=True)
    error_count = sum(finding.severity == "error" for finding in findings)
    warning_count = sum(finding.severity == "warning" for finding in findings)
    readiness = "Not ready" if error_count else "Ready"
    print_message(f"{readiness} to record: {error_count} error(s), {warning_count} warning(s).")
    raise typer.Exit(1 if error_count else 0)
