import errno
import os
import shutil
import threading
from types import SimpleNamespace

import pytest

from clapboard.errors import ClapboardError
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.messages.streams import ReceivedMessage
from clapboard.recording import async_writer
from clapboard.recording.async_writer import AsyncRecordingWriter
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter
from clapboard.rig.sections import RecorderSettings
from tests.support.ros import wait_until

CAMERA_TOPIC, MARKS_TOPIC = "/cam", "/clapboard/marks"
TOPIC_TYPES = {CAMERA_TOPIC: "sensor_msgs/msg/CompressedImage", MARKS_TOPIC: "std_msgs/msg/String"}
PAYLOADS = {
    CAMERA_TOPIC: serialize_message(TOPIC_TYPES[CAMERA_TOPIC], {"format": "jpeg", "data": bytes(100_000)}),
    MARKS_TOPIC: serialize_message(TOPIC_TYPES[MARKS_TOPIC], {"data": '{"event": "start"}'}),
}


@pytest.fixture(autouse=True)
def short_timers(monkeypatch):
    monkeypatch.setattr(async_writer, "FLUSH_PERIOD_S", 0.02)
    monkeypatch.setattr(async_writer, "SYNC_PERIOD_S", 0.05)
    monkeypatch.setattr(async_writer, "WRITE_STALL_TIMEOUT_S", 0.1)


@pytest.fixture
def disk_ready(monkeypatch):
    """An event that blocks all writes while it is cleared."""
    event, writev = threading.Event(), os.writev
    event.set()
    monkeypatch.setattr(os, "writev", lambda *arguments: event.wait() and writev(*arguments))
    yield event
    event.set()


def enqueue_message(writer, topic, sequence):
    writer.enqueue_messages(topic, [ReceivedMessage(PAYLOADS[topic], 1 + sequence, 1, sequence)])


def start_writer(directory, **settings):
    """Return a writer with both topics declared, after its timer has flushed one mark."""
    writer = AsyncRecordingWriter(RecordingWriter(directory), RecorderSettings(**{"min_free_gb": 0, **settings}))
    for topic, type_name in TOPIC_TYPES.items():
        writer.add_topic(topic, type_name, generate_schema_text(type_name))
    enqueue_message(writer, MARKS_TOPIC, 0)
    wait_until(lambda: writer.progress.written_counts.get(MARKS_TOPIC), "the first flush")
    return writer


def test_single_message_is_flushed_and_synced_by_timers(tmp_path, monkeypatch):
    synced_sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_sizes.append(os.fstat(descriptor).st_size))
    writer = start_writer(tmp_path)
    assert len(open_recording(tmp_path).read_marks()) == 1
    wait_until(lambda: writer.progress.written_bytes in synced_sizes, "a sync of all written bytes")
    writer.close()


def test_disk_stall_is_reported_and_loses_no_message(tmp_path, disk_ready):
    writer = start_writer(tmp_path)
    disk_ready.clear()
    for sequence in range(200):
        enqueue_message(writer, CAMERA_TOPIC, sequence)
    wait_until(lambda: writer.is_stalled, "the stall to be reported")
    assert writer.progress.written_counts[CAMERA_TOPIC] == 0
    disk_ready.set()
    wait_until(lambda: writer.progress.written_counts[CAMERA_TOPIC] == 200, "the queue to be written")
    wait_until(lambda: not writer.is_stalled, "the stall to end")
    writer.close()
    assert len(open_recording(tmp_path).topics[CAMERA_TOPIC]) == 200
    assert not writer.dropped_counts


def test_full_queue_drops_images_before_marks(tmp_path, disk_ready):
    writer = start_writer(tmp_path, buffer_mb=1)
    disk_ready.clear()
    for sequence in range(1, 101):
        enqueue_message(writer, CAMERA_TOPIC, sequence)
        enqueue_message(writer, MARKS_TOPIC, sequence)
        assert writer.queued_bytes <= 1e6
    assert list(writer.dropped_counts) == [CAMERA_TOPIC]
    writer.set_loss_counts(writer.dropped_counts)
    disk_ready.set()
    writer.close()
    topics = open_recording(tmp_path).topics
    assert len(topics[MARKS_TOPIC]) == 101
    assert topics[CAMERA_TOPIC].lost_count == 100 - len(topics[CAMERA_TOPIC]) > 70


def test_low_disk_space_stops_writer_with_valid_recording(tmp_path, monkeypatch):
    disk_usage = SimpleNamespace(free=11e9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    writer = start_writer(tmp_path, min_free_gb=1)
    enqueue_message(writer, CAMERA_TOPIC, 1)
    wait_until(lambda: writer.progress.written_counts[CAMERA_TOPIC], "the image to be written")
    # 10 GB remain, and about 100 kB were written in at least one flush period of 0.02 s.
    assert wait_until(lambda: writer.progress.disk_remaining_s, "an estimate") > 1000
    disk_usage.free = 0.9e9
    wait_until(lambda: writer.failure, "the writer to stop")
    with pytest.raises(ClapboardError, match=r"nearly full: 0\.90 GB"):
        writer.close()
    recording = open_recording(tmp_path)
    assert len(recording.topics[CAMERA_TOPIC]) == 1
    assert not recording.warnings
    assert (tmp_path / "metadata.yaml").exists()


def test_failed_sync_raises_its_cause_on_close(tmp_path, monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    writer = start_writer(tmp_path)
    monkeypatch.setattr(os, "fsync", raise_io_error)
    wait_until(lambda: writer.failure, "the sync to fail")
    with pytest.raises(ClapboardError, match="Input/output error"):
        writer.close()
