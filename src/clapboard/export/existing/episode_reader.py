"""Reads the episodes that `--append` copies from the existing dataset."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from clapboard.common.arrays import Ints
from clapboard.common.files.operations import carry_over_file
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.model import EncodedVideo
from clapboard.dataset.sidecar.model import HISTOGRAMS_FILE, ROWS_FILE, STREAMS_FILE
from clapboard.dataset.sidecar.table_reader import TableReader
from clapboard.dataset.video.remux import extract_frames
from clapboard.export.existing.dataset import ExistingDataset


class ExistingEpisodeReader:
    """Gives the values, sidecar tables and encoded video of an existing dataset, by episode index."""

    def __init__(self, existing: ExistingDataset) -> None:
        self.dataset = open_dataset(existing.directory)
        self.rows_table = TableReader(existing.directory, ROWS_FILE)
        self.streams_table = TableReader(existing.directory, STREAMS_FILE)
        # By camera key. Empty if edits may have made the stored histograms stale.
        self._histograms: dict[str, Ints] = {}
        # By video file. Empty if edits may have changed what the files hold.
        self._episode_counts: Counter[Path] = Counter()
        if not existing.preserved_edits:
            self._episode_counts.update(span.path for entry in self.dataset.entries for span in entry.videos.values())
        if not any(name.endswith((".mp4", ".npz")) for name in existing.edits.changed_files):
            with np.load(existing.directory / HISTOGRAMS_FILE) as histograms:
                self._histograms = dict(histograms)

    def extract_videos(
        self, existing_indices: Mapping[int, int], camera: str, scratch_directory: Path
    ) -> Iterator[tuple[int, EncodedVideo]]:
        """Yield (new index, video of `camera`) for `existing_indices`, which maps new indices to existing ones.

        Its keys must ascend. Episodes that are adjacent in both datasets share one file in `scratch_directory`. A
        packed file that is retained entirely is therefore linked, not copied.
        """
        groups: list[list[int]] = []
        for new_index, existing_index in existing_indices.items():
            previous_index = existing_indices.get(new_index - 1)
            if previous_index is None or not self._are_adjacent(previous_index, existing_index, camera):
                groups.append([])
            groups[-1].append(new_index)
        video_info = self.dataset.features[camera]["info"]
        for new_indices in groups:
            path = scratch_directory / f"existing-{new_indices[0]}-{camera}.mp4"
            self._extract_episodes([existing_indices[new_index] for new_index in new_indices], camera, path)
            for new_index in new_indices:
                existing_index = existing_indices[new_index]
                frame_count = self.dataset.entries[existing_index].length
                histogram = self._load_histogram(existing_index, camera, scratch_directory)
                yield new_index, EncodedVideo(path, frame_count, histogram, frozenset(), video_info)

    def _are_adjacent(self, first_index: int, second_index: int, camera: str) -> bool:
        """Return whether the video of episode `second_index` directly follows that of `first_index` in one file."""
        entries = self.dataset.entries
        first, second = entries[first_index].videos[camera], entries[second_index].videos[camera]
        offset_frames = round((second.from_s - first.from_s) * self.dataset.spec.fps)
        return first.path == second.path and offset_frames == entries[first_index].length

    def _extract_episodes(self, adjacent_indices: Sequence[int], camera: str, output_path: Path) -> None:
        """Copy the video of `camera` for episodes that are adjacent in one file to `output_path`, without encoding."""
        entries = self.dataset.entries
        span = entries[adjacent_indices[0]].videos[camera]
        # The manifest has verified such a file, so it need not be opened.
        if self._episode_counts[span.path] == len(adjacent_indices):
            carry_over_file(span.path, output_path)
            return
        frame_count = sum(entries[index].length for index in adjacent_indices)
        extract_frames(span.path, span.from_s, frame_count, output_path, self.dataset.spec.fps)

    def _load_histogram(self, index: int, camera: str, scratch_directory: Path) -> Ints:
        """Return the pixel histogram of one episode from the sidecar, or compute it by decoding the video."""
        if self._histograms:
            return np.asarray(self._histograms[camera][index])
        from clapboard.dataset.video.histogram import compute_video_histogram

        path = scratch_directory / "histogram-input.mp4"
        self._extract_episodes([index], camera, path)
        is_depth = self.dataset.spec.cameras[camera].depth
        histogram = compute_video_histogram(path, self.dataset.entries[index].length, is_depth)
        path.unlink()
        return histogram
