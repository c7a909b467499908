"""Large inputs of unusual shapes, each exported by the command with an empty cache."""

import json
import time

import cv2
import numpy as np

from benchmarks import footage
from benchmarks.harness import CLAPBOARD, measure_command, prepare_workload
from benchmarks.reading import write_db3, write_mcap, write_short_recordings
from benchmarks.scale.result import ResultRow
from clapboard import open_dataset
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.recording.writer import RecordingWriter

SHORT_EPISODE_COUNT = 2000
RANDOM_READ_COUNT = 500
RAW_WIDTH, RAW_HEIGHT = 1280, 720
RAW_RIG = "features:\n  observation.images.head: {topic: /head}\n  observation.state: {topic: /joint_states}\n"


def build_small_camera_rig(camera_count):
    """Return the text of a rig for the recordings of `benchmarks.reading`, which have 80x64 cameras."""
    cameras = "".join(
        f"  observation.images.c{index}: {{topic: /camera_{index}/compressed}}\n" for index in range(camera_count)
    )
    return f"features:\n{cameras}  observation.state: {{topic: /joint_states}}\n  action: {{topic: /joint_command}}\n"


def prepare_one_hour_recording():
    """Return one hour of six joints at 100 Hz and three small cameras."""
    return prepare_workload("reading-arm-60", lambda path: write_mcap(path, 3600, 100, 6, 3))


def _measure_export(label, recordings, rig_text, work_directory, *options):
    rig_path = work_directory / "rig.yaml"
    rig_path.write_text(rig_text)
    arguments = ("export", recordings, "--rig", rig_path, "--task", "wave", "--out", work_directory / "dataset")
    run = measure_command(*CLAPBOARD, *arguments, *options)
    return ResultRow(label, f"{run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU, {run.peak_mb:.0f} MB")


def _measure_annotated_export(label, recording, work_directory, *, episode_count, duration_s, period_s):
    """Export `episode_count` episodes of `duration_s`, which start every `period_s`."""
    start_times_s = 0.2 + period_s * np.arange(episode_count)
    annotations_path = work_directory / "annotations.json"
    annotations_path.write_text(
        json.dumps([{"start_s": time_s, "end_s": time_s + duration_s} for time_s in start_times_s])
    )
    return _measure_export(
        label, recording, build_small_camera_rig(3), work_directory, "--annotations", annotations_path
    )


def measure_short_episodes(work_directory):
    label = f"Export {SHORT_EPISODE_COUNT:,} episodes of 1 s from one recording, three 80×64 cameras"
    recording = prepare_one_hour_recording()
    yield _measure_annotated_export(
        label, recording, work_directory, episode_count=SHORT_EPISODE_COUNT, duration_s=1, period_s=1.75
    )


def measure_many_recordings(work_directory):
    label = f"Export {SHORT_EPISODE_COUNT:,} recordings of 1 s, one 80×64 camera"
    recordings = prepare_workload(
        f"reading-takes-{SHORT_EPISODE_COUNT}", lambda path: write_short_recordings(path, SHORT_EPISODE_COUNT)
    )
    yield _measure_export(label, recordings, build_small_camera_rig(1), work_directory, "--segment", "whole")


def measure_humanoid(work_directory):
    label = "Export 10 minutes of 64 joints at 1 kHz, as 20 episodes"
    recording = prepare_workload("reading-humanoid-60", lambda path: write_mcap(path, 600, 1000, 64, 3))
    yield _measure_annotated_export(label, recording, work_directory, episode_count=20, duration_s=29, period_s=30)


def measure_sqlite_bag(work_directory):
    label = "Export 30 minutes of db3, three 80×64 cameras, as 60 episodes"
    recording = prepare_workload("reading-db3-60", lambda path: write_db3(path, 1800, 100, 6, 3))
    yield _measure_annotated_export(label, recording, work_directory, episode_count=60, duration_s=29, period_s=30)


def measure_raw_images(work_directory):
    label = f"Export 20 s of one raw {RAW_WIDTH}×{RAW_HEIGHT} camera"
    yield _measure_export(label, prepare_workload("raw-720p", _write_raw_recording), RAW_RIG, work_directory)


def _write_raw_recording(directory):
    """Write one take of the export workload, with its first camera as uncompressed images and without the others."""
    head_topic = next(iter(footage.CAMERA_TOPICS.values()))
    with RecordingWriter(directory) as writer:
        topic_ids = {}
        for receive_ns, topic, type_name, fields in footage.build_messages(0, 20, footage.load_camera_jpegs(), 10**18):
            if topic == head_topic:
                topic, type_name, fields = "/head", "sensor_msgs/msg/Image", _convert_to_raw_image(fields)
            elif topic in footage.CAMERA_TOPICS.values():
                continue
            if topic not in topic_ids:
                topic_ids[topic] = writer.add_topic(topic, type_name, generate_schema_text(type_name))
            writer.write_message(topic_ids[topic], serialize_message(type_name, fields), receive_ns, receive_ns)


def _convert_to_raw_image(compressed_fields):
    bgr = cv2.imdecode(np.frombuffer(compressed_fields["data"], np.uint8), cv2.IMREAD_COLOR)
    return {
        "header": compressed_fields["header"],
        "width": RAW_WIDTH,
        "height": RAW_HEIGHT,
        "step": 3 * RAW_WIDTH,
        "encoding": "bgr8",
        "data": cv2.resize(bgr, (RAW_WIDTH, RAW_HEIGHT)).tobytes(),
    }


def measure_random_reads(work_directory):
    measure_command(*CLAPBOARD, "export", footage.ensure_recordings(4, 20), "--out", work_directory / "dataset")
    samples = open_dataset(work_directory / "dataset").samples("all", chunk=50)
    start_s = time.perf_counter()
    for index in np.random.default_rng(0).integers(len(samples), size=RANDOM_READ_COUNT).tolist():
        samples[index]
    mean_ms = 1000 * (time.perf_counter() - start_s) / RANDOM_READ_COUNT
    yield ResultRow("A random sample from Python: three 640×480 images and 50 actions", f"{mean_ms:.1f} ms")


LARGE_PARTS = {
    "short": measure_short_episodes,
    "many": measure_many_recordings,
    "humanoid": measure_humanoid,
    "db3": measure_sqlite_bag,
    "raw": measure_raw_images,
    "reads": measure_random_reads,
}
