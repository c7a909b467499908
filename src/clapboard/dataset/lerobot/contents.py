"""Lists and hashes the files that make up a LeRobot dataset. Other files in its directory are ignored."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.metadata import find_episode_files
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.lerobot.sarm import PROPORTIONS_FILES

# Each is included if it exists.
METADATA_FILES = (
    layout.INFO_FILE,
    layout.STATS_FILE,
    layout.SPLITS_FILE,
    layout.TASKS_FILE,
    layout.V21_TASKS_FILE,
    layout.V21_EPISODES_FILE,
    layout.V21_EPISODE_STATS_FILE,
    layout.MODALITY_FILE,
    *PROPORTIONS_FILES.values(),
)
READ_BLOCK_BYTES = 1 << 20


def list_dataset_files(dataset: Dataset) -> list[Path]:
    """Return the dataset's videos, data files and metadata files, in that order, without the sidecar.

    Raises CorruptDatasetError if a file that the metadata names is missing.
    """
    paths = [span.path for entry in dataset.entries for span in entry.videos.values()]
    paths += [entry.data_path for entry in dataset.entries]
    if dataset.version == "v3.0":
        paths += find_episode_files(dataset.directory)
    paths += [dataset.directory / name for name in METADATA_FILES if (dataset.directory / name).exists()]
    paths = list(dict.fromkeys(paths))
    for path in paths:
        with translate_read_errors(path):
            path.stat()
    return paths


def compute_content_digest(dataset: Dataset) -> str:
    """Return a digest of every byte of the files in `list_dataset_files`. It does not depend on their location."""
    with ThreadPoolExecutor() as executor:
        return xxhash.xxh3_64_hexdigest(b"".join(executor.map(_compute_file_digest, list_dataset_files(dataset))))


def _compute_file_digest(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(READ_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()
