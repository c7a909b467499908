"""Measures opening a recording and reading its joints, with and without a cached index, beside the rosbags reader.

The default recordings are a tenth of the full size. Times exclude interpreter start-up.
"""

import argparse
import json
import resource
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import harness

NS_PER_S = 10**9
START_NS = 1_750_000_000 * NS_PER_S
FLUSH_PERIOD_NS = 250_000_000
TRANSPORT_DELAY_NS = 1_000_000
CAMERA_RATE_HZ = 30
DISTINCT_IMAGE_COUNT = 7
JOINT_TOPICS = ("/joint_states", "/joint_command")
JOINT_STATE, COMPRESSED_IMAGE = "sensor_msgs/msg/JointState", "sensor_msgs/msg/CompressedImage"


def generate_flush_batches(duration_s, rate_hz, joint_count, camera_count, start_ns=START_NS):
    """Yield {(topic, type name): list of ReceivedMessage} for each FLUSH_PERIOD_NS of a synthetic recording."""
    import cv2

    from clapboard.messages.serializer import serialize_message
    from clapboard.messages.streams import ReceivedMessage

    # Serializing every message would be slow, so stamps and positions are patched into templates.
    placeholder = 7.0
    names = [f"joint_{index}" for index in range(joint_count)]
    fields = {"name": names, "position": np.full(joint_count, placeholder), "velocity": np.zeros(joint_count)}
    state_template = serialize_message(JOINT_STATE, fields)
    position_offset = state_template.index(struct.pack("<d", placeholder))
    state_prefix, state_suffix = state_template[:position_offset], state_template[position_offset + 8 * joint_count :]
    image_templates = [
        serialize_message(COMPRESSED_IMAGE, {"format": "jpeg", "data": cv2.imencode(".jpg", noise)[1].tobytes()})
        for noise in np.random.default_rng(0).integers(0, 255, (DISTINCT_IMAGE_COUNT, 64, 80, 3), np.uint8)
    ]

    def build_message(template, sample_index, sample_rate_hz):
        stamp_ns = start_ns + sample_index * NS_PER_S // sample_rate_hz
        payload = template[:4] + struct.pack("<iI", *divmod(stamp_ns, NS_PER_S)) + template[12:]
        return ReceivedMessage(payload, stamp_ns + TRANSPORT_DELAY_NS, stamp_ns, 0)

    def get_sample_indexes(elapsed_ns, sample_rate_hz):
        """Return the indexes of the samples in the flush period that starts at `elapsed_ns`."""
        return range(
            *(-(-time_ns * sample_rate_hz // NS_PER_S) for time_ns in (elapsed_ns, elapsed_ns + FLUSH_PERIOD_NS))
        )

    for elapsed_ns in range(0, int(duration_s * NS_PER_S), FLUSH_PERIOD_NS):
        indexes = get_sample_indexes(elapsed_ns, rate_hz)
        positions = np.sin(np.array(indexes)[:, None] / rate_hz + np.arange(joint_count))
        states = [
            build_message(state_prefix + row.tobytes() + state_suffix, index, rate_hz)
            for index, row in zip(indexes, positions, strict=True)
        ]
        images = [
            build_message(image_templates[index % DISTINCT_IMAGE_COUNT], index, CAMERA_RATE_HZ)
            for index in get_sample_indexes(elapsed_ns, CAMERA_RATE_HZ)
        ]
        yield {(topic, JOINT_STATE): states for topic in JOINT_TOPICS} | {
            (f"/camera_{index}/compressed", COMPRESSED_IMAGE): images for index in range(camera_count)
        }


def write_mcap(directory, duration_s, rate_hz, joint_count, camera_count, start_ns=START_NS):
    """Write a synthetic recording with Clapboard's writer."""
    from clapboard.messages.serializer import generate_schema_text
    from clapboard.recording.writer import RecordingWriter

    topic_ids = {}
    with RecordingWriter(directory) as writer:
        for batch in generate_flush_batches(duration_s, rate_hz, joint_count, camera_count, start_ns):
            for (topic, type_name), messages in batch.items():
                if topic not in topic_ids:
                    topic_ids[topic] = writer.add_topic(topic, type_name, generate_schema_text(type_name))
                writer.write_messages(topic_ids[topic], messages)
            writer.flush()


def write_db3(directory, duration_s, rate_hz, joint_count, camera_count):
    """Write a synthetic rosbag2 SQLite recording with rosbags."""
    from rosbags.rosbag2 import Writer
    from rosbags.typesys import Stores, get_typestore

    connections, typestore = {}, get_typestore(Stores.ROS2_HUMBLE)
    with Writer(directory, version=8) as writer:
        for batch in generate_flush_batches(duration_s, rate_hz, joint_count, camera_count):
            for (topic, type_name), messages in batch.items():
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, type_name, typestore=typestore)
                for message in messages:
                    writer.write(connections[topic], message.receive_ns, message.payload)


def write_short_recordings(directory, recording_count):
    """Write `recording_count` recordings of one second, each with six joints and one camera."""
    for index in range(recording_count):
        write_mcap(directory / f"take_{index}", 1, 100, 6, 1, START_NS + index * 10 * NS_PER_S)


def read_with_clapboard(directory):
    """Index every recording in `directory` and decode its joints. Return the times taken, in seconds."""
    from clapboard.recording.discovery import find_recordings
    from clapboard.recording.reader import open_recording
    from clapboard.recording.topic import TopicKind
    from clapboard.rig.features import Source

    sources = [Source(topic=topic) for topic in JOINT_TOPICS]
    index_s, start_s, cpu_start_s = 0.0, time.perf_counter(), time.process_time()
    for path in find_recordings([directory]):
        index_start_s = time.perf_counter()
        recording = open_recording(path)
        camera_topics = [name for name, topic in recording.topics.items() if topic.kind is TopicKind.IMAGE]
        image_streams = [recording.get_image_stream(name) for name in camera_topics]
        index_s += time.perf_counter() - index_start_s
        joint_data = [recording.read_numeric_source(source) for source in sources]
        assert len(joint_data[0].streams[0].values)
        assert not any(stream.is_corrupt.any() for stream in image_streams)
    return {"index_s": index_s, "total_s": time.perf_counter() - start_s, "cpu_s": time.process_time() - cpu_start_s}


def read_with_rosbags(directory):
    """Deserialize every message in `directory` with rosbags. Return the time taken, in seconds."""
    from rosbags.highlevel import AnyReader

    start_s = time.perf_counter()
    for metadata_path in sorted(directory.rglob("metadata.yaml")):
        with AnyReader([metadata_path.parent]) as reader:
            rows = []
            for connection, _, payload in reader.messages():
                message = reader.deserialize(payload, connection.msgtype)
                rows.append((message.header.stamp.sec, getattr(message, "position", np.zeros(0)).copy()))
    return {"total_s": time.perf_counter() - start_s}


READERS = {"clapboard": read_with_clapboard, "rosbags": read_with_rosbags}


def measure_reader(reader_name, directory, cache_directory=None):
    """Run one of READERS on `directory` in a new process, and return its times and peak memory."""
    command = (sys.executable, "-m", "benchmarks.reading", "--read", reader_name, directory)
    return json.loads(harness.measure_command(*command, cache=cache_directory).output)


def define_workloads(duration_min, recording_count):
    """Return {table label: (cache name, function that writes the workload into a directory)}."""
    duration_s = 60 * duration_min
    return {
        f"{duration_min} min, three cameras, 100 Hz": (
            f"arm-{duration_min}",
            lambda directory: write_mcap(directory, duration_s, 100, 6, 3),
        ),
        f"{duration_min // 6} min, 64 joints, 1 kHz": (
            f"humanoid-{duration_min}",
            lambda directory: write_mcap(directory, duration_s // 6, 1000, 64, 3),
        ),
        f"{duration_min // 2} min, three cameras, db3": (
            f"db3-{duration_min}",
            lambda directory: write_db3(directory, duration_s // 2, 100, 6, 3),
        ),
        f"{recording_count} recordings of 1 s": (
            f"takes-{recording_count}",
            lambda directory: write_short_recordings(directory, recording_count),
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="one hour, and 2,000 short recordings; needs 6 GB of disk")
    parser.add_argument("--peer", action="store_true", help="also time rosbags, which takes much longer")
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        reader_name, directory = options.read
        result = READERS[reader_name](Path(directory))
        print(json.dumps(result | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}))
        return
    rows = []
    for label, (name, write_workload) in (
        define_workloads(60, 2000) if options.full else define_workloads(6, 200)
    ).items():
        directory = harness.prepare_workload(f"reading-{name}", write_workload)
        with tempfile.TemporaryDirectory() as cache_directory:
            cold = measure_reader("clapboard", directory, cache_directory)
            cached = measure_reader("clapboard", directory, cache_directory)
        times = [f"{result[key]:.2f} s" for result in (cold, cached) for key in ("index_s", "total_s")]
        rosbags_time = f"{measure_reader('rosbags', directory)['total_s']:.1f} s" if options.peer else "not run"
        rows.append([label, *times, f"{cold['cpu_s']:.2f} s", f"{cold['peak_mb']:.0f} MB", rosbags_time])
    headings = [
        "Recording",
        "Index",
        "with joints",
        "Cached index",
        "with joints",
        "CPU, cold",
        "Peak memory",
        "rosbags",
    ]
    harness.print_table(headings, rows)


if __name__ == "__main__":
    main()
