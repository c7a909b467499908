"""A topic's timing and some of its messages, from a bag or from the live graph. `init` and `doctor` work on these."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from clapboard.common.arrays import NS_PER_S, Floats, Ints
from clapboard.errors import ClapboardError
from clapboard.images.headers import ImageHeader, parse_image_header
from clapboard.messages.deserializer import Buffer, FieldTree, MalformedMessageError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.streams import MessageTimes, NumericData
from clapboard.recording.reader import Recording
from clapboard.recording.topic import Topic, TopicKind
from clapboard.rig.features import Source

# Consecutive messages from the start: enough for a video's first keyframe, and for publishers that alternate.
INITIAL_PAYLOAD_COUNT = 64
# Further messages, at times that are evenly spaced over the recording and so comparable between topics.
SPACED_PAYLOAD_COUNTS = {TopicKind.NUMERIC: 400, TopicKind.IMAGE: 4}
# Spaced samples would miss the taps of a pedal, so a Joy topic of up to this many messages is read whole.
MAX_JOY_PAYLOAD_COUNT = 100_000
MAX_PAYLOAD_BYTES_PER_TOPIC = 32 << 20
# Two messages have only one interval, which is not a reliable rate.
MIN_STREAM_MESSAGE_COUNT = 3
# Header timestamps are used for the rate if more than this fraction of them increase.
MIN_INCREASING_STAMP_FRACTION = 0.9
# An interval over this multiple of the upper quartile is a pause or a lost message, and not part of the rate.
MAX_REGULAR_INTERVAL_RATIO = 1.5


@dataclass(frozen=True, eq=False)
class TopicSample:
    """The times of all observed messages of a topic, and the payloads of some. Its length is the message count."""

    name: str
    type_name: str
    receive_ns: Ints
    # Serialized messages, in order.
    payloads: Sequence[Buffer] = ()
    # None if the messages cannot be decoded, in which case `decode_error` gives the reason.
    decoder: LiveDecoder | None = None
    decode_error: str | None = None
    # The header.stamp of each message, if known.
    stamp_ns: Ints | None = None
    # The message index of each of `payloads`. None if they are the first messages.
    payload_indexes: Ints | None = None

    def __len__(self) -> int:
        return len(self.receive_ns)

    @property
    def short_type_name(self) -> str:
        """The type without its package, such as `JointState`."""
        return re.split(r"[/.]", self.type_name)[-1]

    @property
    def has_all_payloads(self) -> bool:
        """Whether `payloads` holds every observed message."""
        return len(self.payloads) == len(self)

    @cached_property
    def payload_times(self) -> MessageTimes:
        """The times of `payloads`."""
        stamp_ns = np.zeros(len(self), np.int64) if self.stamp_ns is None else self.stamp_ns
        indexes = np.arange(len(self.payloads)) if self.payload_indexes is None else self.payload_indexes
        return MessageTimes(stamp_ns[indexes], self.receive_ns[indexes], indexes)

    @cached_property
    def timed_messages(self) -> list[tuple[int, FieldTree]]:
        """The receive time and the field values of each of `payloads` that can be decoded."""
        messages = []
        for receive_ns, payload in zip(self.payload_times.receive_ns.tolist(), self.payloads, strict=True):
            if self.decoder:
                with suppress(MalformedMessageError):
                    messages.append((receive_ns, self.decoder.codec.read_values(payload)))
        return messages

    @cached_property
    def messages(self) -> list[FieldTree]:
        """The field values of each of `payloads` that can be decoded."""
        return [message for _, message in self.timed_messages]

    @cached_property
    def intervals_s(self) -> Floats:
        """The times between messages. Header timestamps are preferred, since a simulation may not run in real time."""
        if self.stamp_ns is not None and len(self.stamp_ns) > 1:
            intervals_ns = np.diff(self.stamp_ns)
            if (intervals_ns > 0).mean() > MIN_INCREASING_STAMP_FRACTION:
                return intervals_ns / NS_PER_S
        return np.diff(self.receive_ns) / NS_PER_S

    @property
    def nominal_rate_hz(self) -> float:
        """The rate while the topic is publishing, ignoring pauses and lost messages. 0 if it is unknown."""
        intervals_s = self.intervals_s[self.intervals_s >= 0]
        if not len(intervals_s):
            return 0.0
        max_interval_s = MAX_REGULAR_INTERVAL_RATIO * np.quantile(intervals_s, 0.75, method="lower")
        period_s = intervals_s[intervals_s <= max_interval_s].mean()
        return float(1 / period_s) if period_s else 0.0

    def select_consecutive_payloads(self) -> "TopicSample":
        """Return this sample with only the payloads that precede the first message that was not sampled."""
        payload_count = int((self.payload_times.message_index == np.arange(len(self.payloads))).sum())
        return replace(self, payloads=self.payloads[:payload_count], payload_indexes=None)

    def read_numeric_data(self, **source_keys: Any) -> NumericData:
        """Return what a rig source with `source_keys`, such as `joints` or `fields`, would read from the payloads."""
        if self.decoder is None:
            raise ClapboardError(self.decode_error or "it cannot be decoded")
        # A new decoder, because a decoder remembers the columns of earlier reads.
        decoder = LiveDecoder.from_codec(self.decoder.codec)
        source = Source(topic=self.name, **source_keys)
        return decoder.read_numeric_source(source, self.payloads, self.payload_times)

    def read_image_header(self) -> ImageHeader:
        """Return the header of the first readable image. If there is none, raises the error of the last image."""
        last_error = ClapboardError("no image was received")
        if self.decoder:
            for payload in self.payloads:
                try:
                    return parse_image_header(self.decoder.read_image(payload))
                except ClapboardError as error:
                    last_error = error
        raise last_error


def sample_recording_topics(recording: Recording) -> list[TopicSample]:
    """Return a sample of every topic of `recording`."""
    streams = [topic.times.receive_ns for topic in recording.topics.values() if len(topic) >= MIN_STREAM_MESSAGE_COUNT]
    start_ns = min((int(receive_ns.min()) for receive_ns in streams), default=0)
    end_ns = max((int(receive_ns.max()) for receive_ns in streams), default=0)
    return [_sample_topic(topic, start_ns, end_ns) for topic in recording.topics.values()]


def _sample_topic(topic: Topic, start_ns: int, end_ns: int) -> TopicSample:
    """Return the times of `topic` and a sample of its payloads, which stops after MAX_PAYLOAD_BYTES_PER_TOPIC."""
    indexes = _select_sample_indexes(topic, start_ns, end_ns)
    payloads: list[Buffer] = []
    total_bytes = 0
    for _, payload in topic.iter_payloads(indexes):
        payloads.append(bytes(payload))
        total_bytes += len(payload)
        if total_bytes > MAX_PAYLOAD_BYTES_PER_TOPIC:
            break
    return TopicSample(
        topic.name,
        topic.type_name,
        topic.times.receive_ns,
        payloads,
        None if topic.decode_error else LiveDecoder.from_codec(topic.codec),
        topic.decode_error,
        topic.times.stamp_ns,
        indexes[: len(payloads)],
    )


def _select_sample_indexes(topic: Topic, start_ns: int, end_ns: int) -> Ints:
    """Return the first messages of a numeric or image topic, and later ones from `start_ns` to `end_ns`.

    Corrupt images are skipped, and a numeric topic with few messages is selected whole.
    """
    if topic.kind not in SPACED_PAYLOAD_COUNTS or not len(topic):
        return np.zeros(0, np.int64)
    is_image = topic.kind == TopicKind.IMAGE
    valid_indexes = np.flatnonzero(~topic.image_stream.is_corrupt) if is_image else np.arange(len(topic))
    if not len(valid_indexes):
        # One corrupt image is still read, to report what is wrong with it.
        return np.arange(1)
    spaced_count = SPACED_PAYLOAD_COUNTS[topic.kind]
    is_joy = topic.type_name.endswith("/Joy")
    if len(valid_indexes) <= (MAX_JOY_PAYLOAD_COUNT if is_joy else INITIAL_PAYLOAD_COUNT + spaced_count):
        return valid_indexes
    times_ns = start_ns + np.linspace(0, end_ns - start_ns, spaced_count).astype(np.int64)
    spaced_indexes = np.searchsorted(topic.times.receive_ns[valid_indexes], times_ns).clip(max=len(valid_indexes) - 1)
    return np.union1d(valid_indexes[:INITIAL_PAYLOAD_COUNT], valid_indexes[spaced_indexes])
