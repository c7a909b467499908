"""The `clapboard trace` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_trace(
    dataset: Annotated[Path, typer.Argument(help="A dataset that Clapboard exported.")],
    episode: Annotated[int, typer.Argument(help="The index of the episode, from 0.")],
    frame: Annotated[int, typer.Argument(help="The index of the row within the episode, from 0.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the recorded messages that one row of a dataset was computed from."""
    from dataclasses import asdict

    from clapboard.common.terminal_output import print_json, print_result, print_table
    from clapboard.export.provenance.trace import trace_row

    trace = trace_row(dataset, episode, frame)
    if as_json:
        print_json(asdict(trace))
        return
    recording = trace.recording_path or f"{trace.recording} (no longer at the path that it was exported from)"
    adjustment = ", adjusted for a lost or extra frame" if trace.adjusted else ""
    print_result(f"Episode {episode}, frame {frame}: take {trace.take} of {recording}")
    print_result(f"Captured at {trace.row_ns} ns{adjustment}\n")
    print_table(
        ("Feature", "Topic", "Messages", "Header timestamps, ns", "Captured, ns", "Age, ms", "Latency, ms"),
        [
            (
                stream.feature,
                stream.topic,
                ", ".join(str(message.index) for message in stream.messages) or "initial",
                ", ".join(str(message.stamp_ns) for message in stream.messages if message.stamp_ns is not None),
                stream.capture_ns,
                f"{stream.age_ms:.2f}",
                "" if stream.latency_ms is None else f"{stream.latency_ms:.1f}",
            )
            for stream in trace.streams
        ],
    )
