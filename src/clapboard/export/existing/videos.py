"""Tells a corrupt video of the existing dataset from one that the user has edited."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from clapboard.dataset.errors import CorruptDatasetError
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.video.container import open_video, translate_video_errors


def find_corrupt_videos(directory: Path, names: Collection[str], dataset: Dataset | None) -> list[str]:
    """Return those of the video files `names` that are missing, fail to decode, or lack frames that `dataset` needs."""
    frame_counts: Counter[Path] = Counter()
    for entry in dataset.entries if dataset else ():
        frame_counts.update({span.path.resolve(): entry.length for span in entry.videos.values()})
    return [name for name in names if not _is_decodable(directory / name, frame_counts[(directory / name).resolve()])]


def map_episodes_to_videos(directory: Path, names: Collection[str], dataset: Dataset) -> dict[int, Path]:
    """Return, by episode index, one of the video files `names` that holds frames of the episode."""
    paths = {(directory / name).resolve() for name in names}
    return {
        index: span.path
        for index, entry in enumerate(dataset.entries)
        for span in entry.videos.values()
        if span.path.resolve() in paths
    }


def _is_decodable(path: Path, min_frame_count: int) -> bool:
    """Return whether every frame of `path` decodes without error, and there are at least `min_frame_count`."""
    try:
        with translate_video_errors(path), open_video(path) as container:
            stream = container.streams.video[0]
            # By default the decoder conceals errors.
            stream.codec_context.options = {"err_detect": "explode"}
            frame_count = sum(not frame.is_corrupt for frame in container.decode(stream))
            return frame_count >= max(min_frame_count, stream.frames, 1)
    except CorruptDatasetError:
        return False
