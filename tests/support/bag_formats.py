"""Writes a BagBuilder in each container format that other tools produce, and reads messages back for comparison.

Each `write_` function takes the builder and a path without an extension, and returns the path of the bag.
"""

import sqlite3
from contextlib import closing
from functools import cache, partial

import zstandard
from mcap.reader import make_reader
from mcap.writer import CompressionType, IndexType
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from clapboard.errors import ClapboardError
from clapboard.messages.serializer import generate_schema_text
from clapboard.recording.image_reader import read_images
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter

# Small, so that even a short bag has many chunks.
CHUNK_BYTES = 4000

load_typestore = cache(get_typestore)


def write_mcap(bag, path, **writer_options):
    """Write a bare MCAP file with the `mcap` package."""
    return bag.write_external_mcap(path.with_suffix(".mcap"), **{"chunk_size": CHUNK_BYTES} | writer_options)


def write_zstd_mcap(bag, path):
    """Write an MCAP file that is compressed as a whole."""
    uncompressed_path = write_mcap(bag, path, compression=CompressionType.NONE)
    compressed_path = path.with_suffix(".mcap.zstd")
    compressed_path.write_bytes(zstandard.compress(uncompressed_path.read_bytes()))
    uncompressed_path.unlink()
    return compressed_path


def write_rosbag2(bag, path, plugin="SQLITE3", compression_mode=None):
    """Write a rosbag2 directory with the `rosbags` package. `compression_mode` is FILE, MESSAGE or None."""
    writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[plugin])
    if compression_mode:
        writer.set_compression(rosbag2.CompressionMode[compression_mode], rosbag2.CompressionFormat.ZSTD)
    with writer:
        typestore = load_typestore(Stores.ROS2_JAZZY)
        connections = {
            topic: writer.add_connection(topic, type_name, typestore=typestore)
            for topic, type_name in bag.types.items()
        }
        for receive_ns, topic, payload in bag.get_sorted_messages():
            writer.write(connections[topic], receive_ns, payload)
    return path


def write_ros1_bag(bag, path, compression=None):
    """Write a ROS 1 bag with the `rosbags` package. `compression` is BZ2, LZ4 or None."""
    writer = rosbag1.Writer(path.with_suffix(".bag"))
    writer.chunk_threshold = CHUNK_BYTES
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    ros1_typestore, ros2_typestore = load_typestore(Stores.ROS1_NOETIC), load_typestore(Stores.ROS2_JAZZY)
    with writer:
        connections = {
            topic: writer.add_connection(topic, type_name, typestore=ros1_typestore)
            for topic, type_name in bag.types.items()
        }
        for receive_ns, topic, payload in bag.get_sorted_messages():
            writer.write(connections[topic], receive_ns, ros2_typestore.cdr_to_ros1(payload, bag.types[topic]))
    return writer.path


def open_humble_db3(bag, path, journal_mode="MEMORY"):
    """Write a database at `path` as Humble does, without definitions, and return the connection still open."""
    database = sqlite3.connect(path)
    database.executescript(
        f"""PRAGMA journal_mode = {journal_mode}; PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 0;
        CREATE TABLE topics(id INTEGER PRIMARY KEY, name TEXT, type TEXT, serialization_format TEXT);
        CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id INTEGER, timestamp INTEGER, data BLOB);"""
    )
    topic_ids = {topic: topic_id for topic_id, topic in enumerate(bag.types, 1)}
    topic_rows = [(topic_ids[topic], topic, type_name) for topic, type_name in bag.types.items()]
    database.executemany("INSERT INTO topics VALUES (?, ?, ?, 'cdr')", topic_rows)
    message_rows = [(topic_ids[topic], receive_ns, payload) for receive_ns, topic, payload in bag.get_sorted_messages()]
    database.executemany("INSERT INTO messages VALUES (NULL, ?, ?, ?)", message_rows)
    database.commit()
    return database


def write_humble_db3(bag, path):
    """Write a closed database as Humble does, without definitions."""
    with closing(open_humble_db3(bag, path.with_suffix(".db3"))):
        return path.with_suffix(".db3")


def record_incrementally(bag, directory, messages_per_flush, **writer_options):
    """Write `bag` as the recorder does. After each flush, yield the first file and the sorted messages so far."""
    with RecordingWriter(directory, **writer_options) as writer:
        topic_ids = {
            topic: writer.add_topic(topic, type_name, generate_schema_text(type_name))
            for topic, type_name in bag.types.items()
        }
        messages = bag.get_sorted_messages()
        for written_count, (receive_ns, topic, payload) in enumerate(messages, 1):
            writer.write_message(topic_ids[topic], payload, receive_ns, receive_ns)
            if written_count % messages_per_flush == 0 or written_count == len(messages):
                writer.flush()
                yield directory / f"{directory.name}_0.mcap", sorted(messages[:written_count])


def read_all_messages(recording):
    """Return (receive_ns, topic, payload) for every message, sorted, for comparison with `sorted(bag.messages)`."""
    return sorted(
        (receive_ns, name, bytes(payload))
        for name, topic in recording.topics.items()
        for receive_ns, payload in topic.iter_payloads()
    )


def read_recovered_messages(path):
    """Like `read_all_messages` for the bag at `path`, but empty if the bag is rejected for having no messages."""
    try:
        return read_all_messages(open_recording(path))
    except ClapboardError as error:
        assert "holds no messages" in str(error)
        return []


def read_image_bytes(recording, topic):
    """Return the encoded data of each image on `topic`."""
    return [bytes(image.data) for image in read_images(recording.get_image_stream(topic).refs)]


def read_with_mcap_library(path):
    """Return (topic, message) for each message of an MCAP file, as the `mcap` package reads it with CRC checks."""
    with path.open("rb") as file:
        return [(channel.topic, message) for _, channel, message in make_reader(file, True).iter_messages()]


def truncate_data(data, size_bytes, zero_fill):
    """Return the first `size_bytes` of `data`. With `zero_fill`, pad to the original size, as a power failure does."""
    return data[:size_bytes].ljust(len(data) if zero_fill else 0, b"\0")


BAG_WRITERS = {
    "clapboard": lambda bag, path: bag.write_recording(path),
    "clapboard, split": lambda bag, path: bag.write_recording(path, split_bytes=1),
    "mcap, zstd chunks": write_mcap,
    "mcap, lz4 chunks": partial(write_mcap, compression=CompressionType.LZ4),
    "mcap, uncompressed chunks": partial(write_mcap, compression=CompressionType.NONE),
    "mcap, no checksums": partial(write_mcap, compression=CompressionType.NONE, enable_crcs=False),
    "mcap, no indexes": partial(write_mcap, index_types=IndexType.NONE, repeat_channels=False, repeat_schemas=False),
    "mcap, no chunks": partial(write_mcap, use_chunking=False),
    "mcap, zstd file": write_zstd_mcap,
    "mcap, zstd messages": partial(write_rosbag2, plugin="MCAP", compression_mode="MESSAGE"),
    "db3": write_rosbag2,
    "db3, no definitions": write_humble_db3,
    "db3, zstd file": partial(write_rosbag2, compression_mode="FILE"),
    "db3, zstd messages": partial(write_rosbag2, compression_mode="MESSAGE"),
    "ros1": write_ros1_bag,
    "ros1, bz2": partial(write_ros1_bag, compression="BZ2"),
    "ros1, lz4": partial(write_ros1_bag, compression="LZ4"),
}
