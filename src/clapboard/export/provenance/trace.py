"""Finds the source messages of one row of a dataset. The field names are the keys of `clapboard trace --json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clapboard.common.arrays import NS_PER_MS
from clapboard.dataset.sidecar.model import ROWS_FILE, SourceRecording, read_recording_paths, read_sidecar
from clapboard.dataset.sidecar.table_reader import TableReader
from clapboard.errors import ClapboardError
from clapboard.recording.reader import Recording, open_recording


@dataclass(frozen=True)
class SourceMessage:
    """A recorded message that a row was computed from."""

    # Its index on its topic, from 0.
    index: int
    # None if the recording is no longer at the path that it was exported from.
    stamp_ns: int | None = None
    receive_ns: int | None = None


@dataclass(frozen=True)
class StreamTrace:
    """The contribution of one topic to a row."""

    feature: str
    topic: str
    # Two if the value is interpolated, and none if it is the rig's `initial` value.
    messages: list[SourceMessage]
    capture_ns: int
    # The row's time minus `capture_ns`.
    age_ms: float
    # The latency that was applied. None unless the feature is a camera.
    latency_ms: float | None


@dataclass(frozen=True)
class RowTrace:
    """The origin of one row of a dataset."""

    episode: int
    frame: int
    task: str
    # The recording's name, and its path if it is still there.
    recording: str
    recording_path: str | None
    take: int
    row_ns: int
    # Whether the row replaces a lost frame or preserves the real duration.
    adjusted: bool
    streams: list[StreamTrace]


def trace_row(dataset_directory: Path, episode_index: int, frame_index: int) -> RowTrace:
    """Return the origin of row `frame_index` of episode `episode_index` in a dataset that Clapboard exported."""
    sidecar = read_sidecar(dataset_directory)
    if sidecar is None:
        raise ClapboardError(
            f"{dataset_directory} has no Clapboard sidecar.", "Only a dataset that Clapboard exported can be traced."
        )
    if not 0 <= episode_index < len(sidecar.episodes):
        last_index = len(sidecar.episodes) - 1
        raise ClapboardError(f"There is no episode {episode_index}: {dataset_directory} has 0 to {last_index}.")
    episode = sidecar.episodes[episode_index]
    if not 0 <= frame_index < episode.length:
        raise ClapboardError(f"There is no frame {frame_index}: episode {episode_index} has 0 to {episode.length - 1}.")

    source = sidecar.recordings[episode.recording_index]
    path = read_recording_paths(dataset_directory).get(source.content_id)
    recording = open_recording(path) if path and path.exists() else None
    # Another recording may have taken its path since the export.
    if recording and recording.start_ns != source.start_ns:
        recording = None
    # The table has one block of `episode.length` entries per stream.
    table = TableReader(dataset_directory, ROWS_FILE).read_episode(episode_index)
    entries = [table.slice(offset, 1).to_pylist()[0] for offset in range(frame_index, len(table), episode.length)]
    return RowTrace(
        episode=episode_index,
        frame=frame_index,
        task=episode.task,
        recording=source.name,
        recording_path=str(path) if recording else None,
        take=episode.take_number,
        row_ns=entries[0]["row_ns"],
        adjusted=entries[0]["adjusted"],
        streams=[_trace_stream(entry, source, recording) for entry in entries],
    )


def _trace_stream(entry: dict[str, Any], source: SourceRecording, recording: Recording | None) -> StreamTrace:
    """Convert one `entry` of the rows table, in which a negative message index means that there is no message."""
    message_indices = [index for index in dict.fromkeys((entry["before_index"], entry["after_index"])) if index >= 0]
    latency = source.latency.get(entry["feature"])
    return StreamTrace(
        feature=entry["feature"],
        topic=entry["topic"],
        messages=[_read_source_message(recording, entry["topic"], index) for index in message_indices],
        capture_ns=entry["capture_ns"],
        age_ms=entry["age_ns"] / NS_PER_MS,
        latency_ms=latency.latency_ms if latency else None,
    )


def _read_source_message(recording: Recording | None, topic_name: str, index: int) -> SourceMessage:
    topic = recording.find_topic(topic_name) if recording else None
    if topic is None or index >= len(topic):
        return SourceMessage(index)
    return SourceMessage(index, int(topic.times.stamp_ns[index]), int(topic.times.receive_ns[index]))
