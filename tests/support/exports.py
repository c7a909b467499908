"""Helpers for tests that export small recordings and compare the resulting datasets."""

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import LOCAL_FILE
from clapboard.episodes.settings import SegmentationSettings
from clapboard.export.encoding.jobs import ENCODING_STAGE
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from tests.support.bags import read_image_number

WORLD = "observation.images.world"


def add_take(bag, start_s, end_s, task="wave", success=True):
    """Add a start and a stop mark to the BagBuilder `bag`, and return it."""
    return bag.add_mark(start_s, "start", task=task).add_mark(end_s, "stop", success=success)


def build_settings(output_directory, task="wave", **options):
    """Return ExportSettings that encode in this process, and give `task` to the takes that have none."""
    return ExportSettings(output_directory, segmentation=SegmentationSettings(task=task), worker_count=1, **options)


def export_recordings(recordings, output_directory, **options):
    """Export with `build_settings(output_directory, **options)`, and return the number of frames that were encoded."""
    frame_counts = [0]

    def record_progress(stage, completed_count, total_count):
        if stage == ENCODING_STAGE:
            frame_counts.append(total_count)

    export_dataset(recordings, build_settings(output_directory, **options), record_progress)
    return max(frame_counts)


def read_frame_numbers(dataset_directory, episode_index=0):
    """Return the number that `make_numbered_image` drew in each frame of an episode's world camera."""
    clip = open_dataset(dataset_directory).get_clip(episode_index, WORLD)
    return [read_image_number(rgb) for rgb in clip.rgb_frames()]


def read_dataset_files(dataset_directory):
    """Return the content of each file by relative path, except the file of machine-specific paths."""
    paths = (path for path in dataset_directory.rglob("*") if path.is_file() and path != dataset_directory / LOCAL_FILE)
    return {path.relative_to(dataset_directory): path.read_bytes() for path in paths}


def list_entry_names(directory):
    """Return the sorted names in `directory`, including hidden ones."""
    return sorted(path.name for path in directory.iterdir())
