"""Writes a recording on background threads, so that a slow disk never blocks the thread that receives messages."""

import os
import shutil
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path

from clapboard.errors import ClapboardError
from clapboard.messages.protocol import recording_format
from clapboard.messages.streams import ReceivedMessage
from clapboard.recording.writer import RecordingWriter
from clapboard.rig.sections import RecorderSettings

# A killed recorder loses at most the flush period. A power failure loses the sync period in addition.
FLUSH_PERIOD_S, SYNC_PERIOD_S = 0.2, 1.0
# A queue of this size is written without waiting for the timer, so that raw video keeps reusing the same memory.
IMMEDIATE_FLUSH_BYTES = 16 << 20
# A write or a sync that takes longer than this counts as a stall.
WRITE_STALL_TIMEOUT_S, SYNC_STALL_TIMEOUT_S = 1.0, 10.0
# Disk space reserved for the file's summary and metadata.yaml, in case another program fills the disk.
DISK_RESERVE_BYTES = 8 << 20
# The memory that Python uses for a queued message in addition to its payload.
MESSAGE_OVERHEAD_BYTES = 220
# The fraction of `buffer_mb` up to which each kind of message is queued: images are dropped first, and marks last.
IMAGE_BUFFER_FRACTION, STREAM_BUFFER_FRACTION, MARK_BUFFER_FRACTION = 0.9, 0.99, 1.0
# The write rate is averaged over this many flushes. At a lower rate than the minimum, no disk time is estimated.
RATE_WINDOW_FLUSH_COUNT = 100
MIN_RATE_BYTES_PER_S = 2000

_get_payload = itemgetter(ReceivedMessage._fields.index("payload"))


@dataclass(frozen=True)
class WriterProgress:
    """What had reached the file at the latest flush."""

    # Message counts by topic name.
    written_counts: dict[str, int] = field(default_factory=dict)
    written_bytes: int = 0
    # The time until the disk reaches `min_free_gb` at the recent write rate; None if almost nothing is written.
    disk_remaining_s: float | None = None
    # The wall-clock time at which the flush started. Everything that was enqueued earlier is in the file.
    flushed_ns: int = 0


def require_free_space(directory: Path, settings: RecorderSettings, pending_bytes: int = 0) -> int:
    """Return how many bytes can be written after `pending_bytes` before the disk reaches `settings.min_free_gb`.

    Raises ClapboardError if that is negative. If `directory` does not exist, its nearest existing parent is used.
    """
    existing_path = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_path).free
    remaining_bytes = free_bytes - pending_bytes - int(settings.min_free_gb * 1e9)
    if remaining_bytes < 0:
        raise ClapboardError(
            f"The disk of {directory} is nearly full: {free_bytes / 1e9:.2f} GB is free, and the rig's "
            f"recorder.min_free_gb is {settings.min_free_gb:g}.",
            "Free some space, or record to another disk.",
        )
    return remaining_bytes


class AsyncRecordingWriter:
    """Queues calls to `writer`, which it owns, and runs them on a writing thread. A second thread syncs the files.

    Call the methods from one thread. Only `close` waits for the disk.
    """

    def __init__(self, writer: RecordingWriter, settings: RecorderSettings) -> None:
        self.progress = WriterProgress()
        # By topic name, the messages that were dropped because the queue was full.
        self.dropped_counts: Counter[str] = Counter()
        # The first error of a background thread, which ends that thread. `close` raises it.
        self.failure: BaseException | None = None
        self._writer, self._settings = writer, settings
        self._topic_ids: dict[str, int] = {}
        self._queue_limits_bytes: dict[str, float] = {}
        # (call, the memory that it holds in bytes)
        self._queue: deque[tuple[Callable[[], object], int]] = deque()
        # Each counter is changed by one thread only, so no lock is needed.
        self._enqueued_bytes = self._dequeued_bytes = 0
        self._loss_counts: Mapping[str, int] = {}
        # (monotonic time in seconds, total written bytes) after each recent flush.
        self._size_history: deque[tuple[float, int]] = deque(maxlen=RATE_WINDOW_FLUSH_COUNT)
        self._last_flush_s = self._last_sync_s = time.monotonic()
        self._flush_requested, self._sync_requested = threading.Event(), threading.Event()
        self._close_requested = threading.Event()
        # The file is unnamed, so its space is released however the process ends.
        self._reserve_file = tempfile.TemporaryFile(dir=writer.directory)  # noqa: SIM115
        with suppress(OSError):
            os.posix_fallocate(self._reserve_file.fileno(), 0, DISK_RESERVE_BYTES)
        self._threads = [
            threading.Thread(target=self._call_and_store_failure, args=(loop,), daemon=True)
            for loop in (self._run_write_loop, self._run_sync_loop)
        ]
        for thread in self._threads:
            thread.start()

    def __contains__(self, topic: str) -> bool:
        return topic in self._queue_limits_bytes

    @property
    def queued_bytes(self) -> int:
        """The memory held by messages that have not been written yet."""
        return self._enqueued_bytes - self._dequeued_bytes

    @property
    def is_stalled(self) -> bool:
        """Whether a write or a sync is overdue."""
        now_s = time.monotonic()
        is_write_overdue = now_s - self._last_flush_s > FLUSH_PERIOD_S + WRITE_STALL_TIMEOUT_S
        return is_write_overdue or now_s - self._last_sync_s > SYNC_STALL_TIMEOUT_S

    def add_topic(self, topic: str, type_name: str, schema_text: str, qos: str = "", is_latched: bool = False) -> None:
        """Declare `topic`, as `RecordingWriter.add_topic` does. This must precede its first message."""

        def declare_topic() -> None:
            self._topic_ids[topic] = self._writer.add_topic(topic, type_name, schema_text, qos, is_latched)

        if recording_format.is_marks_topic(topic):
            fraction = MARK_BUFFER_FRACTION
        else:
            fraction = IMAGE_BUFFER_FRACTION if type_name in recording_format.IMAGE_TYPES else STREAM_BUFFER_FRACTION
        self._queue_limits_bytes[topic] = self._settings.buffer_mb * 1e6 * fraction
        self._queue.append((declare_topic, 0))

    def enqueue_messages(self, topic: str, messages: Sequence[ReceivedMessage]) -> None:
        """Queue `messages` for writing. If they do not fit the queue, all are dropped and added to `dropped_counts`."""
        size_bytes = sum(map(len, map(_get_payload, messages))) + MESSAGE_OVERHEAD_BYTES * len(messages)
        if self.queued_bytes + size_bytes > self._queue_limits_bytes[topic]:
            self.dropped_counts[topic] += len(messages)
            return
        self._enqueued_bytes += size_bytes
        self._queue.append((lambda: self._writer.write_messages(self._topic_ids[topic], messages), size_bytes))
        if self.queued_bytes > IMMEDIATE_FLUSH_BYTES:
            self._flush_requested.set()

    def enqueue_clock_pair(self, monotonic_ns: int, wall_ns: int) -> None:
        """Queue one simultaneous reading of both clocks. It is never dropped."""
        self._queue.append((partial(self._writer.write_clock_pair, monotonic_ns, wall_ns), 0))

    def enqueue_metadata(self, name: str, record: Mapping[str, str]) -> None:
        """Queue a copy of `record` for `RecordingWriter.write_metadata`. It is never dropped."""
        self._queue.append((partial(self._writer.write_metadata, name, dict(record)), 0))

    def set_loss_counts(self, loss_counts: Mapping[str, int]) -> None:
        """Set each topic's count of lost messages since the recording began. The next flush stores them."""
        self._loss_counts = dict(loss_counts)

    def request_flush(self) -> None:
        """Start the next flush now, without waiting for it to finish."""
        self._flush_requested.set()

    def close(self) -> None:
        """Write the queue and close the recording. After a failure, close what was written and raise the error."""
        self._close_requested.set()
        self._flush_requested.set()
        self._sync_requested.set()
        for thread in self._threads:
            thread.join()
        self._reserve_file.close()
        writer = self._writer
        self._call_and_store_failure(writer.close)
        self.progress = WriterProgress(writer.written_counts, writer.written_bytes, None, self.progress.flushed_ns)
        if isinstance(self.failure, OSError):
            raise ClapboardError(
                f"Could not write to {writer.directory}: {self.failure.strerror}.", "Free space, or check the disk."
            ) from self.failure
        if self.failure:
            raise self.failure

    def _call_and_store_failure(self, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:
            self.failure = self.failure or error

    def _run_write_loop(self) -> None:
        is_final_flush = False
        while not is_final_flush:
            self._flush_requested.wait(FLUSH_PERIOD_S)
            self._flush_requested.clear()
            is_final_flush = self._close_requested.is_set()
            self._flush_queue()

    def _flush_queue(self) -> None:
        """Write everything that is in the queue now, and update `progress`."""
        start_ns, call_count = time.time_ns(), len(self._queue)
        remaining_bytes = require_free_space(self._writer.directory, self._settings, self.queued_bytes)
        for _ in range(call_count):
            call, size_bytes = self._queue.popleft()
            call()
            self._dequeued_bytes += size_bytes
            if self._writer.needs_sync:
                self._sync_requested.set()
        self._writer.write_loss_counts(self._loss_counts)
        self._writer.flush()

        self._last_flush_s, written_bytes = time.monotonic(), self._writer.written_bytes
        self._size_history.append((self._last_flush_s, written_bytes))
        oldest_s, oldest_bytes = self._size_history[0]
        rate_bytes_per_s = (written_bytes - oldest_bytes) / max(self._last_flush_s - oldest_s, FLUSH_PERIOD_S)
        remaining_s = remaining_bytes / rate_bytes_per_s if rate_bytes_per_s > MIN_RATE_BYTES_PER_S else None
        self.progress = WriterProgress(self._writer.written_counts, written_bytes, remaining_s, start_ns)

    def _run_sync_loop(self) -> None:
        while not self._close_requested.is_set():
            self._sync_requested.wait(SYNC_PERIOD_S)
            self._sync_requested.clear()
            self._writer.sync()
            self._last_sync_s = time.monotonic()
