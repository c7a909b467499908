"""Reads what a bag file's own metadata says about the recording that it belongs to. No message is read."""

import os
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from clapboard.common.limits import MIB
from clapboard.messages.protocol.recording_format import METADATA_NAME, RECORDED_AS_KEY
from clapboard.recording.storage.decompression_cache import SQLITE_MAGIC, open_database, resolve_readable_path
from clapboard.recording.storage.mcap import records as mcap
from clapboard.recording.storage.sqlite import list_tables

MAX_METADATA_BYTES = 4 * MIB
# A file name in a YAML block list, in a flow list, or after `path:`. Truncated or invalid YAML still matches.
_LISTED_FILE_PATTERN = re.compile(
    r"(?:^ *- (?:path: )?|[\[,]|path: ) {0,8}['\"]?([^\n,\[\]{}'\":]{1,500}\.(?:mcap|db3))", re.MULTILINE
)


@dataclass(frozen=True)
class SplitMetadata:
    """The evidence in one file about which other files belong to its recording. Both fields may be empty."""

    # The original names of the bag's files up to this one, as rosbag2 lists them. Humble's rosbag2 lists none.
    listed_file_names: tuple[str, ...] = ()
    # The sorted items of Clapboard's metadata record, which is the same in every split of one recording.
    clapboard_record: tuple[tuple[str, str], ...] = ()

    def is_first_split(self, previous_file_name: str) -> bool:
        """Return whether this file starts a bag, given the name of the file that sorts before it.

        Some versions of rosbag2 list only the earlier files, so a second split may also list exactly one name.
        """
        return len(self.listed_file_names) == 1 and self.listed_file_names[0] != previous_file_name

    @property
    def recorded_name(self) -> str | None:
        """The name that Clapboard's recorder gave the recording, which is the prefix of each of its files."""
        return dict(self.clapboard_record).get(RECORDED_AS_KEY)

    def is_continuation_of(self, previous: "SplitMetadata") -> bool:
        """Return whether this file lists the last file of `previous` as an earlier split."""
        return bool(previous.listed_file_names) and previous.listed_file_names[-1] in self.listed_file_names[:-1]


def parse_listed_file_names(metadata_text: str) -> tuple[str, ...]:
    """Return the distinct bag file names in rosbag2's YAML metadata, in order and without their directories."""
    text = metadata_text[max(0, metadata_text.find("relative_file_paths")) :]
    return tuple(dict.fromkeys(PureWindowsPath(path.strip()).name for path in _LISTED_FILE_PATTERN.findall(text)))


def read_split_metadata(path: Path) -> SplitMetadata:
    """Return the split metadata of the bag file at `path`. It is empty if the file has none or is corrupt."""
    readable_path = resolve_readable_path(path)
    try:
        with readable_path.open("rb", buffering=0) as file:
            magic = file.read(len(SQLITE_MAGIC))
            if magic.startswith(mcap.MCAP_MAGIC):
                return _read_mcap_metadata(file.fileno())
        return _read_database_metadata(readable_path) if magic == SQLITE_MAGIC else SplitMetadata()
    except (mcap.MalformedRecordError, sqlite3.Error, UnicodeDecodeError):
        return SplitMetadata()


def _read_mcap_metadata(descriptor: int) -> SplitMetadata:
    """Return the first Clapboard or rosbag2 metadata record of the open file, or empty metadata without one."""
    for record in mcap.iter_file_records(descriptor, len(mcap.MCAP_MAGIC), os.fstat(descriptor).st_size):
        # Stop at a message outside a chunk, because skipping such messages would take one read each.
        if record.opcode in (mcap.OP_MESSAGE, mcap.OP_DATA_END):
            break
        if record.opcode == mcap.OP_METADATA and record.body_bytes <= MAX_METADATA_BYTES:
            fields = mcap.FieldReader(record.read_body(descriptor))
            name, values = fields.read_string(), fields.read_string_map()
            if name == METADATA_NAME:
                return SplitMetadata(clapboard_record=tuple(sorted(values.items())))
            if name == "rosbag2" and "serialized_metadata" in values:
                return SplitMetadata(parse_listed_file_names(values["serialized_metadata"]))
    return SplitMetadata()


def _read_database_metadata(path: Path) -> SplitMetadata:
    with closing(open_database(path)) as database:
        if "metadata" not in list_tables(database):
            return SplitMetadata()
        row = database.execute(f"SELECT substr(metadata, 1, {MAX_METADATA_BYTES}) FROM metadata LIMIT 1").fetchone()
    return SplitMetadata(parse_listed_file_names(str(row[0]))) if row else SplitMetadata()
