"""Settles the ambiguous clocks of a generated rig: from a bag's evidence, or by asking the user."""

from collections.abc import Callable, Sequence
from itertools import chain

from clapboard.errors import ClapboardError
from clapboard.recording.reader import Recording
from clapboard.rig.features import TopicTimingConfig
from clapboard.rig.loader import parse_rig
from clapboard.rig.poses import TF_TOPIC
from clapboard.station.rig_generator.yaml_writer import GeneratedRig, format_rig_yaml
from clapboard.station.topic_sample import TopicSample
from clapboard.timeline.builder import build_timeline
from clapboard.timeline.clocks.hypotheses import ClockAmbiguity, list_unsettled_ambiguities
from clapboard.timeline.clocks.model import StreamTimestamps
from clapboard.timeline.clocks.timebase import fit_streams


def find_sampled_ambiguities(rig: GeneratedRig, topics: Sequence[TopicSample]) -> list[ClockAmbiguity]:
    """Return the clocks of the features of `rig` that the timestamps of `topics` leave open by more than a row."""
    used_topics = {entry.settings.get("topic") for entry in chain.from_iterable(rig.features.values())}
    streams = [
        StreamTimestamps(TopicTimingConfig(topic=topic.name), topic.stamp_ns, topic.receive_ns, topic.decoder.is_image)
        for topic in topics
        if topic.name in used_topics and len(topic) and topic.stamp_ns is not None and topic.decoder
    ]
    try:
        timebase, _ = fit_streams(streams)
    except ClapboardError:  # `doctor` and export report it.
        return []
    return list_unsettled_ambiguities(timebase.ambiguities, [str(topic) for topic in used_topics if topic], rig.fps)


def settle_clocks_from_recording(rig: GeneratedRig, recording: Recording) -> None:
    """Write the clocks that export's evidence decides into `rig`, and remove them from its `clock_ambiguities`."""
    try:
        timeline = build_timeline(recording, parse_rig(format_rig_yaml(rig), "The generated rig"))
    except ClapboardError:  # Export reports it.
        return
    settings = dict(timeline.clock_decision.iter_rig_keys())
    for ambiguity in list(rig.clock_ambiguities):
        if setting := settings.get(ambiguity.topics[0]):
            _apply_setting(rig, ambiguity.topics, setting, "the lags in the bag show")
            rig.clock_ambiguities.remove(ambiguity)


def settle_clocks_by_asking(rig: GeneratedRig, confirm: Callable[[str], bool] | None) -> None:
    """Resolve each of the `clock_ambiguities` of `rig` with an answer from `confirm`. Without it, add a warning."""
    for ambiguity in rig.clock_ambiguities:
        if confirm is None:
            rig.warnings.append(f"WARNING: {ambiguity.format_undecided()}")
        else:
            is_synchronized = confirm(f"{ambiguity.describe_delay()}. Is the publisher's clock synchronized?")
            _apply_setting(rig, ambiguity.topics, ambiguity.get_rig_key(is_synchronized), "you answered")


def _apply_setting(rig: GeneratedRig, topics: Sequence[str], setting: str, origin: str) -> None:
    """Add `setting`, such as "clock: shared", to each entry of `rig` that reads one of `topics`."""
    key, value = setting.split(": ")
    for entry in chain.from_iterable(rig.features.values()):
        if entry.settings.get("topic", TF_TOPIC if "tf" in entry.settings else None) in topics:
            entry.settings[key] = value
            entry.comments.append(f"Its messages arrive long after their timestamps. '{setting}' is what {origin}.")
