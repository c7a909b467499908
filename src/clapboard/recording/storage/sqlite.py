"""Indexes a rosbag2 SQLite (.db3) file."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import xxhash

from clapboard.common.limits import MAX_DEFINITION_BYTES, MAX_MESSAGE_BYTES, MAX_TOPICS
from clapboard.errors import ClapboardError
from clapboard.messages.codec import CDR
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.recording.storage.blocks import BATCH_BYTES, Block, BlockEncoding
from clapboard.recording.storage.decompression_cache import open_database
from clapboard.recording.storage.file_index import IndexBuilder

# For a message over the size limit, the last column is its length, so that its data is never loaded. NULLs are
# filtered in Python: SQLite omits an IS NOT NULL test on a NOT NULL column, which a corrupt row can still violate.
_MESSAGES_QUERY = f"""
    SELECT rowid, CAST(topic_id AS INTEGER), CAST(timestamp AS INTEGER),
        CASE WHEN length(data) > {MAX_MESSAGE_BYTES} THEN length(data) ELSE CAST(data AS BLOB) END
    FROM messages ORDER BY rowid
"""
_DEFINITIONS_QUERY = f"""
    SELECT topic_type, encoding, substr(encoded_message_definition, 1, {MAX_DEFINITION_BYTES + 1})
    FROM message_definitions LIMIT {MAX_TOPICS}
"""
# Counted per row towards BATCH_BYTES, which bounds the length of a batch of tiny messages.
_ROW_OVERHEAD_BYTES = 128
# A row's offset from the first row of its block is stored as a uint32.
_MAX_BLOCK_ROW_SPAN = 2**32

# (row id, channel id, receive_ns, payload), as SQLite returns it.
_MessageRow = tuple[int, int, int, bytes]


def scan_database(builder: IndexBuilder, path: Path) -> None:
    """Add the topics and messages of the database at `path` to `builder`, up to any corruption."""
    rows: list[_MessageRow] = []
    null_row_count = 0
    try:
        with closing(open_database(path)) as database:
            _declare_channels(builder, database)
            first_row_id = batch_bytes = 0
            for row in database.execute(_MESSAGES_QUERY):
                row_id, channel_id, receive_ns, payload = row
                if payload is None or channel_id is None or receive_ns is None:
                    null_row_count += 1
                    continue
                if isinstance(payload, int):
                    builder.check_message_size(channel_id, payload)
                    row = row_id, channel_id, receive_ns, (payload := b"")
                if not rows or batch_bytes >= BATCH_BYTES or not 0 < row_id - first_row_id < _MAX_BLOCK_ROW_SPAN:
                    _add_block(builder, rows)
                    rows, first_row_id, batch_bytes = [], row_id, 0
                rows.append(row)
                batch_bytes += len(payload) + _ROW_OVERHEAD_BYTES
    except (sqlite3.Error, UnicodeDecodeError) as error:
        builder.index.defects.append(f"is corrupt or truncated (SQLite reports: {error})")
    _add_block(builder, rows)
    if null_row_count:
        builder.index.defects.append(f"has corrupt data: {null_row_count:,} rows with a NULL value were skipped")


def list_tables(database: sqlite3.Connection) -> set[str]:
    """Return the names of the stored tables. Views and virtual tables are omitted: reading one may never end."""
    return {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage")}


def _declare_channels(builder: IndexBuilder, database: sqlite3.Connection) -> None:
    """Add a channel to `builder` for each row of the `topics` table, with its definition if the bag has one."""
    tables = list_tables(database)
    if not tables >= {"topics", "messages"}:
        raise ClapboardError(
            f"{builder.path} is an SQLite database but not a bag: it lacks the table 'topics' or 'messages'."
        )
    definitions = {}
    if "message_definitions" in tables:
        for type_name, language, text in database.execute(_DEFINITIONS_QUERY):
            definitions[type_name] = str(text or ""), language == "ros2idl"
    # The columns differ between rosbag2 versions.
    with closing(database.execute("SELECT * FROM topics")) as cursor:
        for values in cursor:
            row = dict(zip((column[0] for column in cursor.description), values, strict=True))
            if isinstance(row.get("id"), int):
                type_name = str(row.get("type") or "")
                definition, is_idl = definitions.get(type_name, ("", False))
                encoding, qos = str(row.get("serialization_format") or CDR), str(row.get("offered_qos_profiles") or "")
                builder.add_channel(row["id"], str(row.get("name")), type_name, encoding, definition, is_idl, qos)


def _add_block(builder: IndexBuilder, rows: list[_MessageRow]) -> None:
    if not rows:
        return
    row_ids, channel_ids, receive_ns, messages = zip(*rows, strict=True)
    payloads = PayloadBatch.from_messages(messages)
    digest = xxhash.xxh3_64_intdigest(payloads.buffer.data)
    block = Block(row_ids[0], 0, 0, crc=0, digest=digest, encoding=BlockEncoding.SQLITE_ROWS)
    block_index, offsets = builder.add_blocks([block]), np.array(row_ids) - row_ids[0]
    builder.add_messages(np.array(channel_ids), np.array(receive_ns), block_index, offsets, payloads)
