"""Commands that are published only on change, in a recording during which they were never published.

Such a source has no message to name its columns. It gets provisional names, which an export replaces with those of
its other recordings.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError
from clapboard.messages.codec import CDR
from clapboard.messages.column_selection import make_default_names
from clapboard.messages.numeric_reader import NumericSourceReader
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.messages.streams import MessageTimes, NumericData
from clapboard.recording.reader import Recording
from clapboard.recording.topic import Topic
from clapboard.rig.features import Source
from clapboard.rig.model import Rig
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import Series, build_empty_data

# An absent topic whose name is at least this similar to an unused topic's is taken to be misspelled.
MIN_MISSPELLING_SIMILARITY = 0.9
_CDR_HEADER = b"\0\1\0\0"
# Zeros decode as a message with empty strings and lists. This many are enough for any command.
_DEFAULT_MESSAGE_BYTES = 4096


def build_unsent_data(recording: Recording, rig: Rig, source: Source) -> NumericData | None:
    """Return empty data for `source` of `rig` if it is published on change and has no message, and otherwise None."""
    topic = recording.find_topic(source.topic)
    if source.on_silence == "gap" or source.tf or (source.is_pose and source.on_silence == "zero"):
        return None
    if _is_misspelled(recording, rig, source) if topic is None else len(topic):
        return None
    names = source.names or source.joints or _build_provisional_names(source, topic)
    data = build_empty_data(source.model_copy(update={"names": names}))
    assert data
    has_default = source.initial is not None or source.on_silence == "zero"
    warning = f"{source.topic} has no messages{'; it keeps the value that the rig gives it' if has_default else ''}."
    return replace(data, warnings=(warning,))


def list_message_column_names(timeline: Timeline) -> dict[str, tuple[str, ...]]:
    """Return the column names of each numeric feature of `timeline` that has no provisional ones."""
    return {
        feature: timeline.get_column_names(feature)
        for feature, feature_series in timeline.numeric.items()
        if not any(map(_has_provisional_names, feature_series))
    }


def name_unsent_sources(timeline: Timeline, column_names: Mapping[str, Sequence[str]]) -> Rig | None:
    """Return the rig of `timeline` with `names` for the sources whose provisional names differ from `column_names`.

    `column_names` is keyed by feature. Those sources get the names that no other source has. Returns None if no source
    needs that.
    """
    rig, features = timeline.rig, {}
    for feature, feature_series in timeline.numeric.items():
        expected_names = column_names.get(feature, ())
        misnamed = [
            series
            for series in feature_series
            if _has_provisional_names(series) and not set(series.names).issubset(expected_names)
        ]
        if not misnamed:
            continue
        used_names = set(timeline.get_column_names(feature)).difference(*(series.names for series in misnamed))
        unused_names = [name for name in expected_names if name not in used_names]
        names_by_source = {}
        for series in misnamed:
            name_count = len(unused_names) if series is misnamed[-1] else len(series.names)
            names_by_source[id(series.source)], unused_names = unused_names[:name_count], unused_names[name_count:]
        features[feature] = tuple(
            part.model_copy(update={"names": tuple(names)}) if (names := names_by_source.get(id(part))) else part
            for part in rig.get_parts(feature)
        )
    return rig.model_copy(update={"features": rig.features | features}) if features else None


def _has_provisional_names(series: Series) -> bool:
    source = series.source
    return not len(series.capture_ns) and not (source.names or source.joints or series.derivation)


def _is_misspelled(recording: Recording, rig: Rig, source: Source) -> bool:
    """Return whether `recording` has a topic that `rig` does not use, and whose name is nearly that of `source`."""
    name = normalize_topic(source.topic)
    used_topics = {recording.find_topic(used_name) for used_name in rig.feature_topics}
    unused_names = [topic.name for topic in recording.topics.values() if len(topic) and topic not in used_topics]
    is_in_namespace = any(unused_name.endswith(name) for unused_name in unused_names)
    return is_in_namespace or bool(get_close_matches(name, unused_names, cutoff=MIN_MISSPELLING_SIMILARITY))


def _build_provisional_names(source: Source, topic: Topic | None) -> tuple[str, ...]:
    """Return the columns of a default message of `topic`. Without one, infer them from `source`."""
    if topic is not None and not source.is_pose:
        payload = (_CDR_HEADER if topic.channel.encoding == CDR else b"") + bytes(_DEFAULT_MESSAGE_BYTES)
        batches, times = [(np.zeros(1, np.int64), PayloadBatch.from_messages([payload]))], np.zeros((3, 1), np.int64)
        with suppress(ClapboardError):
            return NumericSourceReader(topic.codec, source).read_batches(batches, MessageTimes(*times), True).names
    names = make_default_names(source.fields or ["data"], source)
    settings = (source.initial, source.scale, source.offset, source.wrap, source.threshold)
    column_count = next((len(setting) for setting in settings if isinstance(setting, tuple | list)), len(names))
    return names if column_count == len(names) else tuple(f"{names[0]}_{index}" for index in range(column_count))
