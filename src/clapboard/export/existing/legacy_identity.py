"""Recognizes the recordings of a dataset from release 0.1.0, which stored no fingerprints."""

from contextlib import suppress

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.dataset.sidecar.model import STREAMS_FILE
from clapboard.dataset.sidecar.table_reader import TableReader
from clapboard.errors import ClapboardError
from clapboard.export.existing.dataset import ExistingDataset
from clapboard.export.plan import PlannedRecording
from clapboard.export.provenance.tables import build_streams_table
from clapboard.recording.identity import Fingerprint, compute_fingerprint, is_same_recording
from clapboard.recording.reader import Recording, open_recording
from clapboard.timeline.builder import build_timeline

# Clocks that are fitted to more data shift the capture times by less than this.
SAMPLE_SEARCH_MARGIN_NS = NS_PER_S


def matches_legacy_entry(
    entry: PlannedRecording,
    recording: Recording,
    fingerprint: Fingerprint,
    existing: ExistingDataset,
    episode_index: int | None,
) -> bool:
    """Return whether `entry`, which starts when `recording` does, describes it.

    `episode_index` is one of the entry's episodes in `existing`, or None if it has none.
    """
    info = entry.info
    if info.content_id == recording.content_id:
        return True
    if entry.path == recording.path.resolve() or (info.is_clapboard_recording and info.name == recording.name):
        return True
    # A repaired copy is recognized through its original, if that is still where it was exported from.
    with suppress(ClapboardError, OSError):
        if entry.path and (original := open_recording(entry.path)).start_ns == info.start_ns:
            return is_same_recording(compute_fingerprint(original), fingerprint)
    with suppress(ClapboardError):
        return episode_index is not None and _has_episode_samples(recording, entry, existing, episode_index)
    return False


def _has_episode_samples(
    recording: Recording, entry: PlannedRecording, existing: ExistingDataset, episode_index: int
) -> bool:
    """Return whether `recording`, read with the rig of `entry`, has every numeric sample of the episode."""
    episode = existing.sidecar.episodes[episode_index]
    timeline = build_timeline(recording, entry.restore_rig().rig, shared_clock_topics=entry.info.shared_clock_topics)
    tables = (
        TableReader(existing.directory, STREAMS_FILE).read_episode(episode_index),
        build_streams_table(
            [series for all_series in timeline.numeric.values() for series in all_series],
            episode.start_ns - SAMPLE_SEARCH_MARGIN_NS,
            episode.end_ns + SAMPLE_SEARCH_MARGIN_NS,
        ),
    )
    stored_samples, samples = (
        {(row["topic"], np.array(row["values"], np.float32).tobytes()) for row in table.to_pylist()} for table in tables
    )
    return bool(stored_samples) and stored_samples <= samples
