"""Reads the takes of the existing dataset as plan entries, and finds the given recordings among its sources."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from clapboard.dataset.sidecar.model import ExclusionInfo, read_recording_paths
from clapboard.export.existing.dataset import ExistingDataset
from clapboard.export.existing.legacy_identity import matches_legacy_entry
from clapboard.export.plan import ExistingEpisode, PlannedRecording, PlannedTake, Span
from clapboard.recording.identity import Fingerprint, FingerprintIndex
from clapboard.recording.reader import Recording

# (index in `Sidecar.recordings`, take number, span, occurrence). Release 0.1.0 could export a take several times.
_TakeKey = tuple[int, int, tuple[int, int] | None, int]


class StoredTakes:
    """The recordings and takes of `existing`. A recording has one entry for each set of settings that it used."""

    def __init__(self, existing: ExistingDataset) -> None:
        sidecar, paths = existing.sidecar, read_recording_paths(existing.directory)
        self.existing = existing
        self.recordings = [
            PlannedRecording(
                info=record,
                rig_json=sidecar.rigs[record.rig_index],
                settings=None if record.settings_index is None else sidecar.settings[record.settings_index],
                path=paths.get(record.content_id),
            )
            for record in sidecar.recordings
        ]
        self._by_fingerprint: FingerprintIndex[PlannedRecording] = FingerprintIndex()
        # Release 0.1.0 stored no fingerprints.
        self._by_start_ns: dict[int, list[PlannedRecording]] = defaultdict(list)
        for recording in self.recordings:
            if recording.info.fingerprint:
                self._by_fingerprint.add_fingerprint(Fingerprint.model_validate(recording.info.fingerprint), recording)
            else:
                self._by_start_ns[recording.info.start_ns].append(recording)
        # The last episode of each entry that has any.
        self._episode_indices = {
            self.recordings[episode.recording_index]: index for index, episode in enumerate(sidecar.episodes)
        }
        self._sort_keys = {
            entry: (entry in self._episode_indices, index) for index, entry in enumerate(self.recordings)
        }

    def find_entries(self, recording: Recording, fingerprint: Fingerprint) -> tuple[PlannedRecording, ...]:
        """Return the entries of `recording`, or of a copy or an earlier state of it, with the most recent one last."""
        entries = [*self._by_fingerprint.find_matches(fingerprint)]
        entries += [
            entry
            for entry in self._by_start_ns.get(recording.start_ns, ())
            if matches_legacy_entry(entry, recording, fingerprint, self.existing, self._episode_indices.get(entry))
        ]
        return tuple(sorted(entries, key=self._sort_keys.__getitem__))

    @cached_property
    def takes(self) -> list[PlannedTake]:
        """The takes with episodes in dataset order, followed by those that were excluded entirely."""
        episodes: dict[_TakeKey, list[ExistingEpisode]] = defaultdict(list)
        for key, episode in self._iter_episodes():
            episodes[key].append(episode)
        exclusions: dict[_TakeKey, list[ExclusionInfo]] = defaultdict(list)
        for entry in self.existing.sidecar.excluded_takes:
            exclusions[entry.recording_index, entry.take_number, entry.take_span_ns, 1].append(entry)
        return [
            PlannedTake(
                recording=self.recordings[key[0]],
                stored_span=Span(*key[2]) if key[2] else None,
                episodes=tuple(episodes.get(key, ())),
                exclusions=tuple(exclusions.get(key, ())),
            )
            for key in dict.fromkeys([*episodes, *exclusions])
        ]

    def _iter_episodes(self) -> Iterator[tuple[_TakeKey, ExistingEpisode]]:
        """Yield each episode of the existing dataset after the key that groups the segments of its take."""
        existing = self.existing
        # The labels in an edited dataset's own metadata take precedence over the sidecar.
        dataset = existing.open_for_append() if existing.edits.changed_files else None
        occurrence_counts: Counter[object] = Counter()
        for index, record in enumerate(existing.sidecar.episodes):
            info, key = record, (record.recording_index, record.take_number, record.take_span_ns)
            occurrence_counts[key] += record.segment_index == 0
            if dataset:
                task = next(iter(dataset.entries[index].tasks), record.task)
                info = record.model_copy(update={"task": task, "held_out": index in dataset.held_out})
            episode = ExistingEpisode(info, index, index in existing.corrupt_videos_by_episode)
            yield (*key, occurrence_counts[key]), episode
