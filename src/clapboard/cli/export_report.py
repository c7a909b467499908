"""Prints the result of an export: warnings, episodes, excluded takes, changes and training instructions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from clapboard.common.terminal_output import print_message, print_result, print_table
from clapboard.common.text import format_truncated_list
from clapboard.dataset.sidecar.model import EpisodeRecord, Sidecar
from clapboard.export.existing.changes import ChangeKind, TakeChange, format_change, format_change_counts
from clapboard.export.pipeline import ExportReport
from clapboard.rig.calibration import Latency

MAX_LISTED_RECORDINGS = 3
# For a larger dataset, the table has one line per task. The sidecar lists every episode.
MAX_LISTED_EPISODES = 200
LATENCY_SOURCE_LABELS = {
    "rig": "from the rig",
    "measured": "measured",
    "pooled": "pooled over the recordings",
    "calibration": "from the calibration file",
}


def print_export_report(report: ExportReport) -> None:
    """Print the latencies and warnings of `report` to standard error, and its tables and summary to standard output."""
    sidecar, output_directory = report.sidecar, report.output_directory
    for message in [
        *_iter_latency_messages(sidecar),
        *_iter_age_messages(sidecar),
        *_iter_recording_warnings(sidecar),
        *report.warnings,
    ]:
        print_message(message)
    if output_directory is None or len(sidecar.episodes) <= MAX_LISTED_EPISODES:
        _print_episode_table(sidecar)
    else:
        _print_task_table(sidecar)
    if sidecar.excluded_takes:
        _print_exclusion_table(sidecar)
    if report.changes is not None:
        print_changes(report.changes)
    print_summary(report)


def print_summary(report: ExportReport) -> None:
    """Print the size and the version of the dataset of `report`, and how to train on it."""
    sidecar, output_directory = report.sidecar, report.output_directory
    size = f"{len(sidecar.episodes)} episode(s)"
    if held_out_count := sum(episode.held_out for episode in sidecar.episodes):
        size += f", {held_out_count} held out"
    size += f", {sum(episode.length for episode in sidecar.episodes)} rows"
    if output_directory is None:
        print_result(f"Dry run: {size}. No dataset was written.")
        return
    fps = sidecar.spec["fps"]
    print_result(f"Wrote {output_directory.absolute()}: {size} at {fps:g} fps, version {sidecar.content_version}.")
    if report.training_instructions:
        print_result(f"\nTo train on it:\n{report.training_instructions}")
    if report.running_instructions:
        print_result(f"\nTo run the policy:\n{report.running_instructions}")


def _print_episode_table(sidecar: Sidecar) -> None:
    rows = [
        (
            index,
            sidecar.recordings[episode.recording_index].name,
            episode.take_number,
            f"{max(episode.start_s, 0):.2f}",
            f"{episode.duration_s:.2f}",
            episode.length,
            episode.task,
            _format_remarks(episode),
        )
        for index, episode in enumerate(sidecar.episodes)
    ]
    print_table(("Episode", "Recording", "Take", "Start, s", "Seconds", "Rows", "Task", ""), rows, "Episodes")


def _format_remarks(episode: EpisodeRecord) -> str:
    """Return the last cell of the episode table, such as "failed, held out, segment 2"."""
    remarks = []
    if not episode.success:
        remarks.append("failed")
    if episode.held_out:
        remarks.append("held out")
    if episode.segment_index:
        remarks.append(f"segment {episode.segment_index + 1}")
    if subtask_count := sum(bool(name) for _, name in episode.subtasks):
        remarks.append(f"{subtask_count} subtask(s)")
    if episode.interventions:
        remarks.append(f"{sum(stop - start for start, stop in episode.interventions)} operator row(s)")
    if episode.adjusted_row_count:
        remarks.append(f"{episode.adjusted_row_count} adjusted row(s)")
    return ", ".join(remarks)


def _print_task_table(sidecar: Sidecar) -> None:
    episodes_by_task = defaultdict(list)
    for episode in sidecar.episodes:
        episodes_by_task[episode.task].append(episode)
    rows = [
        (
            task,
            len(episodes),
            sum(episode.held_out for episode in episodes),
            sum(episode.length for episode in episodes),
        )
        for task, episodes in episodes_by_task.items()
    ]
    print_table(("Task", "Episodes", "Held out", "Rows"), rows, "Episodes")


def _print_exclusion_table(sidecar: Sidecar) -> None:
    rows = [
        (
            sidecar.recordings[entry.recording_index].name,
            entry.take_number,
            f"{entry.duration_s:.1f}",
            entry.task or "",
            entry.reason,
        )
        for entry in sidecar.excluded_takes
    ]
    print_table(("Recording", "Take", "Seconds", "Task", "Reason"), rows, "Excluded")


def print_changes(changes: Sequence[TakeChange]) -> None:
    """Print every changed or removed take, the added and the retained ones unless they are too many, and the counts."""
    counts = Counter(change.kind for change in changes)
    rows = [
        (
            change.kind.value,
            change.recording_name,
            change.take_number,
            f"{change.start_s:.2f}",
            change.task,
            format_change(change),
        )
        for change in changes
        if change.kind in (ChangeKind.CHANGED, ChangeKind.REMOVED) or counts[change.kind] <= MAX_LISTED_EPISODES
    ]
    if rows:
        print_table(("Change", "Recording", "Take", "Start, s", "Task", ""), rows, "Changes")
    print_result(format_change_counts(changes))


def _iter_latency_messages(sidecar: Sidecar) -> Iterator[str]:
    """Yield one message per camera and latency source, with the range of the applied latencies."""
    groups: dict[tuple[str, str], list[tuple[str, Latency]]] = defaultdict(list)
    for recording in sidecar.recordings:
        for camera, latency in recording.latency.items():
            groups[camera, latency.source].append((recording.name, latency))
    for (camera, source), members in groups.items():
        scope = _format_recording_scope([name for name, _ in members], sidecar)
        latencies = [latency for _, latency in members]
        if source == "none":
            yield f"{camera}: no latency applied{scope}. {latencies[0].note}".strip()
            continue
        value = _format_range([latency.latency_ms for latency in latencies])
        if len(latencies) == 1 and latencies[0].uncertainty_ms:
            value += f" ± {latencies[0].uncertainty_ms:.1f}"
        yield f"{camera}: latency {value} ms, {LATENCY_SOURCE_LABELS[source]}{scope}."


def _iter_age_messages(sidecar: Sidecar) -> Iterator[str]:
    """Yield one message per camera with `arrival` timing, with the range of its image ages."""
    ages_by_camera = defaultdict(list)
    for recording in sidecar.recordings:
        for camera, age_ms in recording.image_age_ms.items():
            ages_by_camera[camera].append(age_ms)
    for camera, ages_ms in ages_by_camera.items():
        yield f"{camera}: with arrival timing, the images are {_format_range(ages_ms)} ms older than their rows."


def _format_range(values: Sequence[float]) -> str:
    """Return "LOW to HIGH" to one decimal place, or one number if the two are equal."""
    low, high = f"{min(values):.1f}", f"{max(values):.1f}"
    return low if low == high else f"{low} to {high}"


def _iter_recording_warnings(sidecar: Sidecar) -> Iterator[str]:
    """Yield each distinct warning once, with the recordings that it applies to."""
    names_by_warning = defaultdict(list)
    for recording in sidecar.recordings:
        for warning in recording.warnings:
            names_by_warning[warning].append(recording.name)
    for warning, names in names_by_warning.items():
        yield f"{warning}{_format_recording_scope(names, sidecar)}"


def _format_recording_scope(names: Sequence[str], sidecar: Sidecar) -> str:
    """Return the recording `names` in parentheses after a space, or "" if they are all recordings of `sidecar`."""
    if len(names) >= len(sidecar.recordings):
        return ""
    return f" ({format_truncated_list(dict.fromkeys(names), MAX_LISTED_RECORDINGS)})"
