"""Recognizes a recording by its messages, through a rename, a copy, a repair and growth.

Each of those operations may add or lose messages, but never changes one. A fingerprint therefore holds a message count
and a digest for each topic in each of a few time windows. The windows lie on a grid of absolute receive times, so that
two readings of one recording share them even if they start or end at different times. Where the counts are equal, the
digests must be too. Marks are compared one by one, because simulated recordings may differ in nothing else.
"""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from clapboard.common.arrays import Ints
from clapboard.common.cache.disk_cache import compute_digest, load_entry, save_entry
from clapboard.messages.protocol.recording_format import is_marks_topic
from clapboard.recording.reader import Recording
from clapboard.recording.topic import Topic, TopicKind

# Fingerprints are stored in datasets and corrections files, so the next five values are part of those formats.
# The narrowest window lasts 2**28 ns. For that width and each doubling, the first few grid lines are boundaries.
_MIN_WINDOW_EXPONENT = 28
_BOUNDARIES_PER_WIDTH = 6
# One payload per 2**26 ns is hashed. These cells nest in the windows, so a loss changes no other window's sample.
_SAMPLE_CELL_EXPONENT = 26
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_MARK_COUNT = 64

_MAX_TOPIC_COUNT = 12
_MAX_INTACT_INTERVAL_COUNT = 4
# A message may be missing where two are further apart than this many median periods.
_MAX_INTACT_PERIOD_RATIO = 1.5
_COUNT_DTYPE, _DIGEST_DTYPE = np.dtype("<u2"), np.dtype("<u4")
# Both fields are sums that wrap around.
_WINDOW_DTYPE = np.dtype([("count", _COUNT_DTYPE), ("digest", _DIGEST_DTYPE)])
_MARK_DTYPE = np.dtype([("receive_ns", "<i8"), ("digest", _DIGEST_DTYPE)])

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Value = TypeVar("_Value")


class Fingerprint(BaseModel):
    """Identifies a recording. Compare two with `is_same_recording`: those of one recording need not be equal."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    start_ns: _Int64 = Field(description="The earliest receive time.")
    end_ns: _Int64 = Field(description="The latest receive time.")
    rig: str = Field(default="", description="A digest of the embedded rig; empty if there is none.")
    signals: dict[str, str] = Field(
        default={}, description="For each numeric or text topic, its message counts and digests, in base64."
    )
    cameras: dict[str, str] = Field(default={}, description="The same for each image topic.")
    marks: str = Field(default="", description="The receive times and digests of the first marks, in base64.")
    intact_ns: tuple[tuple[_Int64, _Int64], ...] = Field(
        default=(), description="Intervals of receive time in which no message is missing."
    )

    @model_validator(mode="after")
    def _validate_arrays(self) -> "Fingerprint":
        window_count = len(_compute_boundaries_ns(self.start_ns, self.end_ns)) + 1
        _decode_records(self.marks, _MARK_DTYPE)
        for text in (*self.signals.values(), *self.cameras.values()):
            if len(_decode_records(text, _WINDOW_DTYPE)) != window_count:
                raise ValueError("the fingerprint was edited. Restore or remove it")
        return self


def compute_fingerprint(recording: Recording) -> Fingerprint:
    """Return the fingerprint of `recording`, from the disk cache if possible. No image is read."""
    key = ("fingerprint", recording.signature)
    if recording.signature and (entry := load_entry(*key)):
        return Fingerprint.model_validate(entry[0])
    boundaries_ns = _compute_boundaries_ns(recording.start_ns, recording.end_ns)
    # Other kinds of topic, such as point clouds, are expensive to read and never exported.
    topics = [
        topic
        for topic in recording.topics.values()
        if len(topic) and (topic.kind is not TopicKind.OTHER or topic.type_name == "std_msgs/msg/String")
    ]
    mark_topics = [topic for topic in topics if is_marks_topic(topic.name)]
    topics = sorted((topic for topic in topics if topic not in mark_topics), key=len, reverse=True)[:_MAX_TOPIC_COUNT]
    cameras = [topic for topic in topics if topic.kind is TopicKind.IMAGE]
    signals = [topic for topic in topics if topic.kind is not TopicKind.IMAGE]
    numeric_topic = next((topic for topic in signals if topic.kind is TopicKind.NUMERIC), None)
    fingerprint = Fingerprint(
        start_ns=recording.start_ns,
        end_ns=recording.end_ns,
        rig=compute_digest(recording.rig_text)[:8] if recording.rig_text else "",
        signals={topic.name: _encode_windows(*_hash_sampled_payloads(topic), boundaries_ns) for topic in signals},
        cameras={topic.name: _encode_windows(*_hash_images(topic), boundaries_ns) for topic in cameras},
        marks=_encode_marks(mark_topics),
        intact_ns=_find_intact_intervals(numeric_topic) if numeric_topic and not recording.warnings else (),
    )
    if recording.signature:
        save_entry(key, fingerprint.model_dump(mode="json"), [])
    return fingerprint


def is_same_recording(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two fingerprints have messages in common, and differ only as growth or damage could explain."""
    return _DecodedFingerprint(first).matches(_DecodedFingerprint(second))


class FingerprintIndex(Generic[_Value]):
    """Maps recordings to values. A lookup compares only the fingerprints that overlap it in time."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, _DecodedFingerprint, _Value]] = []

    def add_fingerprint(self, fingerprint: Fingerprint, value: _Value) -> None:
        """Store `value` under `fingerprint`."""
        self._entries.append((fingerprint.start_ns, fingerprint.end_ns, _DecodedFingerprint(fingerprint), value))

    def find_matches(self, fingerprint: Fingerprint) -> list[_Value]:
        """Return the values that were stored for the same recording as `fingerprint`, in insertion order."""
        query, query_start_ns, query_end_ns = _DecodedFingerprint(fingerprint), fingerprint.start_ns, fingerprint.end_ns
        return [
            value
            for start_ns, end_ns, candidate, value in self._entries
            if start_ns <= query_end_ns and end_ns >= query_start_ns and query.matches(candidate)
        ]


@dataclass
class _DecodedFingerprint:
    """A fingerprint whose arrays are decoded on first use, and then kept for further comparisons."""

    stored: Fingerprint

    def matches(self, other: "_DecodedFingerprint") -> bool:
        """Return whether both fingerprints are of one recording: nothing conflicts, and they share sampled content."""
        first, second = self.stored, other.stored
        if first.rig and second.rig and first.rig != second.rig:
            return False
        if first.marks != second.marks and self._has_conflicting_marks(other):
            return False
        if first.start_ns == second.start_ns and self._has_conflicting_prefix(other):
            return False
        if self._has_extra_stream(other) and other._has_extra_stream(self):
            return False
        shared_window_count = 0
        for name in first.signals.keys() & second.signals.keys():
            for is_equal in _compare_windows(self, other, first.signals[name], second.signals[name]):
                if not is_equal:
                    return False
                shared_window_count += 1
        # Generated recordings often share their images, so those alone are enough only if there is nothing else.
        if not shared_window_count and self._signal_streams and other._signal_streams:
            return first == second
        for name in first.cameras.keys() & second.cameras.keys():
            # An image may be corrupt without the index showing it, so a minority of windows may differ.
            results = list(_compare_windows(self, other, first.cameras[name], second.cameras[name]))
            if 2 * sum(results) < len(results):
                return False
            shared_window_count += sum(results)
        return shared_window_count > 0 or first == second

    @cached_property
    def boundary_indexes(self) -> dict[int, int]:
        """From each boundary's receive time to the number of windows before it, in time order."""
        boundaries_ns = _compute_boundaries_ns(self.stored.start_ns, self.stored.end_ns)
        return {boundary_ns: index for index, boundary_ns in enumerate(boundaries_ns, 1)}

    @cached_property
    def _marks(self) -> set[tuple[int, int]]:
        return set(_decode_records(self.stored.marks, _MARK_DTYPE).tolist())

    @cached_property
    def _signal_bytes(self) -> dict[str, tuple[bytes, bytes]]:
        """For each topic in `signals`, the bytes of its windows' counts, and those of their digests."""
        windows = {name: _decode_records(text, _WINDOW_DTYPE) for name, text in self.stored.signals.items()}
        return {name: (array["count"].tobytes(), array["digest"].tobytes()) for name, array in windows.items()}

    @cached_property
    def _signal_streams(self) -> set[str]:
        return _list_streams(self.stored.signals)

    @cached_property
    def _streams(self) -> set[str]:
        return self._signal_streams | _list_streams(self.stored.cameras)

    def _has_extra_stream(self, other: "_DecodedFingerprint") -> bool:
        """Return whether this has a stream that `other` lacks entirely, as when `other` is a filtered copy."""
        other_names = other.stored.signals.keys() | other.stored.cameras.keys()
        return len(other_names) < _MAX_TOPIC_COUNT and not self._streams <= other_names

    def _has_conflicting_prefix(self, other: "_DecodedFingerprint") -> bool:
        """A shortcut for two fingerprints with equal `start_ns`, whose windows are equal up to the earlier end.

        Generated recordings often start at one time, so an index must compare every pair of them.
        """
        window_count = min(len(self.boundary_indexes), len(other.boundary_indexes))
        window_count += self.stored.end_ns == other.stored.end_ns
        count_bytes, digest_bytes = window_count * _COUNT_DTYPE.itemsize, window_count * _DIGEST_DTYPE.itemsize
        for name, (counts, digests) in self._signal_bytes.items():
            other_counts, other_digests = other._signal_bytes.get(name, (b"", b""))
            if (
                counts[:count_bytes] == other_counts[:count_bytes]
                and digests[:digest_bytes] != other_digests[:digest_bytes]
            ):
                return True
        return False

    def _has_conflicting_marks(self, other: "_DecodedFingerprint") -> bool:
        """Return whether the two have different marks at one time, or one lacks a mark where it is intact."""
        unmatched_times_ns = {receive_ns for receive_ns, _ in self._marks - other._marks}
        other_times_ns = {receive_ns for receive_ns, _ in other._marks - self._marks}
        return (
            not unmatched_times_ns.isdisjoint(other_times_ns)
            or any(map(other._has_all_marks_at, unmatched_times_ns))
            or any(map(self._has_all_marks_at, other_times_ns))
        )

    def _has_all_marks_at(self, receive_ns: int) -> bool:
        if len(self._marks) >= _MAX_MARK_COUNT and receive_ns >= max(self._marks)[0]:
            return False
        return any(start_ns < receive_ns < end_ns for start_ns, end_ns in self.stored.intact_ns)


def _list_streams(windows_by_topic: dict[str, str]) -> set[str]:
    """Return the topics that have messages in most windows, unlike one that is published once or on change."""
    counts = {name: _decode_records(text, _WINDOW_DTYPE)["count"] for name, text in windows_by_topic.items()}
    return {name for name, array in counts.items() if 2 * np.count_nonzero(array) > len(array)}


def _compare_windows(
    first: _DecodedFingerprint, second: _DecodedFingerprint, first_text: str, second_text: str
) -> Iterator[bool]:
    """Yield whether the digests are equal, for each common window in which one topic has equal, nonzero counts.

    A common window lies between two consecutive boundaries that both fingerprints have.
    """
    common_ns = [boundary_ns for boundary_ns in first.boundary_indexes if boundary_ns in second.boundary_indexes]
    columns = []
    for fingerprint, text in ((first, first_text), (second, second_text)):
        windows = _decode_records(text, _WINDOW_DTYPE)
        offsets = [0, *(fingerprint.boundary_indexes[boundary_ns] for boundary_ns in common_ns)]
        columns += [np.add.reduceat(windows[name], offsets, dtype=windows[name].dtype) for name in ("count", "digest")]
    first_counts, first_digests, second_counts, second_digests = (column.tolist() for column in columns)
    # If the two start or end at different times, each may have messages in that window that the other lacks.
    partial_indexes = {
        index
        for index, is_partial in (
            (0, first.stored.start_ns != second.stored.start_ns),
            (len(common_ns), first.stored.end_ns != second.stored.end_ns),
        )
        if is_partial
    }
    for index, count in enumerate(first_counts):
        is_equal = first_digests[index] == second_digests[index]
        if count and count == second_counts[index] and (is_equal or index not in partial_indexes):
            yield is_equal


def _compute_boundaries_ns(start_ns: int, end_ns: int) -> list[int]:
    """Return the sorted window boundaries after `start_ns`, up to `end_ns`. Their number grows logarithmically."""
    boundaries_ns: set[int] = set()
    for exponent in range(_MIN_WINDOW_EXPONENT, max(_MIN_WINDOW_EXPONENT, (end_ns - start_ns).bit_length()) + 1):
        first_ns = ((start_ns >> exponent) + 1) << exponent
        boundaries_ns.update(range(first_ns, end_ns + 1, 1 << exponent)[:_BOUNDARIES_PER_WIDTH])
    return sorted(boundaries_ns)


def _hash_sampled_payloads(topic: Topic) -> tuple[Ints, NDArray[np.uint64]]:
    """Return each valid message's receive time and payload hash. The hash is 0 unless it is first in its cell."""
    receive_ns = topic.times.receive_ns
    hashes = np.zeros(len(receive_ns), np.uint64)
    sampled_indexes = np.sort(np.unique(receive_ns >> _SAMPLE_CELL_EXPONENT, return_index=True)[1])
    for indexes, payloads in topic.iter_batches(sampled_indexes):
        hashes[indexes] = np.fromiter(map(xxhash.xxh3_64_intdigest, payloads), np.uint64, len(payloads))
    # Reading may reveal a chunk that fails its checksum. Its messages count as lost, as they are after a repair.
    is_valid = np.ones(len(receive_ns), bool)
    for start_ns, end_ns in topic.corrupt_ranges_ns:
        is_valid &= (receive_ns < start_ns) | (receive_ns > end_ns)
    return receive_ns[is_valid], hashes[is_valid]


def _hash_images(topic: Topic) -> tuple[Ints, NDArray[np.uint64]]:
    """Return the receive time of each valid image, and the hash of a sample of its bytes, both from the index."""
    records = [part.messages[~part.messages["is_corrupt"]] for part in topic.parts]
    receive_ns, hashes = (np.concatenate([part[name] for part in records]) for name in ("receive_ns", "fingerprint"))
    return receive_ns, hashes


def _encode_windows(receive_ns: Ints, hashes: NDArray[np.uint64], boundaries_ns: list[int]) -> str:
    """Sum the messages by window. A sum does not depend on message order, and adjacent windows can be merged."""
    digests = (hashes ^ receive_ns.astype(np.uint64)) * _HASH_MULTIPLIER
    digests = ((digests ^ digests >> np.uint64(32)) * _HASH_MULTIPLIER >> np.uint64(32)).astype(np.uint32)
    window_indexes = np.searchsorted(np.array(boundaries_ns, np.int64), receive_ns, side="right")
    sums = np.zeros(len(boundaries_ns) + 1, np.uint32)
    np.add.at(sums, window_indexes, digests)
    windows = np.zeros(len(sums), _WINDOW_DTYPE)
    windows["count"], windows["digest"] = np.bincount(window_indexes, minlength=len(sums)), sums
    return base64.b64encode(windows.tobytes()).decode()


def _encode_marks(topics: list[Topic]) -> str:
    marks = sorted(
        (receive_ns, xxhash.xxh32_intdigest(payload))
        for topic in topics
        for receive_ns, payload in topic.iter_payloads()
    )
    return base64.b64encode(np.array(marks[:_MAX_MARK_COUNT], _MARK_DTYPE).tobytes()).decode()


def _find_intact_intervals(topic: Topic) -> tuple[tuple[int, int], ...]:
    """Return the longest intervals in which `topic` arrives regularly. A lost chunk would have interrupted it."""
    receive_ns = np.sort(topic.times.receive_ns)
    if len(receive_ns) < 2:
        return ()
    periods_ns = np.diff(receive_ns)
    break_indexes = np.flatnonzero(periods_ns > _MAX_INTACT_PERIOD_RATIO * np.median(periods_ns))
    starts_ns, ends_ns = receive_ns[np.r_[0, break_indexes + 1]], receive_ns[np.r_[break_indexes, -1]]
    longest_indexes = np.sort(np.argsort(starts_ns - ends_ns, kind="stable")[:_MAX_INTACT_INTERVAL_COUNT])
    return tuple(zip(starts_ns[longest_indexes].tolist(), ends_ns[longest_indexes].tolist(), strict=True))


def _decode_records(text: str, dtype: np.dtype[np.void]) -> NDArray[Any]:
    """Raises ValueError unless `text` is the base64 of records of `dtype`."""
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)
