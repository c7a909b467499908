"""Generates a rig from samples of topics. Each heuristic choice gets a comment, for the user to review."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from clapboard.common.arrays import NS_PER_S
from clapboard.common.files.operations import write_atomically
from clapboard.common.files.output_guard import validate_output_file
from clapboard.common.names import ACTION, STATE
from clapboard.common.text import format_truncated_list
from clapboard.errors import MAX_LISTED_CHOICES, ClapboardError
from clapboard.messages.protocol.recording_format import is_marks_topic
from clapboard.rig.features import Source
from clapboard.rig.loader import parse_rig
from clapboard.rig.poses import TF_TOPIC
from clapboard.station.rig_generator.cameras import ImageTopic, build_camera_features, select_cameras
from clapboard.station.rig_generator.clocks import find_sampled_ambiguities
from clapboard.station.rig_generator.names import Role, infer_role
from clapboard.station.rig_generator.numeric.candidates import Candidate, Choice
from clapboard.station.rig_generator.numeric.extraction import find_silent_gripper_command, iter_candidates
from clapboard.station.rig_generator.numeric.features import select_numeric_features
from clapboard.station.rig_generator.numeric.frames import STATIC_SUFFIX, read_frame_trees
from clapboard.station.rig_generator.numeric.sources import TimeSpan
from clapboard.station.rig_generator.pedals import JoyPedal, find_joy_pedal
from clapboard.station.rig_generator.yaml_writer import GeneratedRig
from clapboard.station.topic_sample import MIN_STREAM_MESSAGE_COUNT, TopicSample
from clapboard.timeline.values.publishers import CONFLICT_ADVICE
from clapboard.timeline.values.series_builder import describe_publisher_conflict

# Also the highest fps that is chosen for a rig without cameras.
DEFAULT_FPS = 30
MAX_CAMERA_FPS = 1000
# A measured rate within this fraction of a standard frame rate is rounded to it.
STANDARD_FRAME_RATES = (15, 20, 25, 30, 50, 60)
FRAME_RATE_TOLERANCE = 0.04
# Export covers only the time that all streams share, so a stream that is shorter than this fraction of the longest
# is not used.
MIN_DURATION_FRACTION = 0.5
_MOTION_TYPE_PATTERN = re.compile(r"Joint|Pose|Transform|Twist|MultiArray|Gripper|Cmd|Command|Bool")
# For each key of the rig's `episodes` section: the types of its topic, and the pattern of the name's last word.
_EPISODE_TOPIC_PATTERNS = {
    "task_topic": (("String",), "(task|instruction|prompt)(_description|_name)?"),
    "subtask_topic": (("String",), "subtask(_description|_name)?"),
    "done": (("Bool",), "done|terminated"),
    "truncated": (("Bool",), "truncated"),
    "success": (("Bool",), "success"),
    "reward": (("Float32", "Float64"), "reward"),
}


def generate_rig(topics: Sequence[TopicSample], origin: str, is_live: bool = False) -> GeneratedRig:
    """Return a rig for `topics`. `origin` names where they were observed, for comments and errors.

    If `is_live`, the samples cover only a few seconds, so a topic without messages or motion may have them later.
    Raises ClapboardError, with each topic's reason, if no topic can be a feature.
    """
    exclusion_reasons: dict[str, str] = {}
    image_topics, candidates = _find_candidates(topics, is_live, exclusion_reasons)
    cameras = select_cameras(image_topics, exclusion_reasons)
    numeric = select_numeric_features(candidates, read_frame_trees(topics), is_live, exclusion_reasons)
    streams = [camera.topic for camera in cameras]
    streams += [choice.candidate.topic for choice in numeric.state or numeric.action.choices]
    streams = [topic for topic in streams if len(topic) >= MIN_STREAM_MESSAGE_COUNT]
    if not streams:
        raise _build_no_stream_error(topics, exclusion_reasons, origin)

    span = TimeSpan(max(int(item.receive_ns[0]) for item in streams), min(int(item.receive_ns[-1]) for item in streams))
    rig = GeneratedRig(
        header_comments=[f"Generated from {origin}. Names and choices are heuristic: review them."],
        fps=_choose_fps(streams[0].nominal_rate_hz, is_camera=bool(cameras)),
        features=build_camera_features(cameras) | numeric.build_entries(span, exclusion_reasons),
        episodes=_find_episode_settings(topics),
        warnings=[*numeric.action.warnings, *_iter_publisher_warnings(numeric.state)],
    )
    grippers = [column for choice in numeric.state for column in choice.columns if column.is_gripper]
    if pedal := find_joy_pedal(topics, grippers, exclusion_reasons):
        rig.devices["pedal"] = pedal.device
        if not is_live and "segment" not in rig.episodes and not any(is_marks_topic(topic.name) for topic in topics):
            _configure_pedal_takes(rig, pedal)
    rig.clock_ambiguities = find_sampled_ambiguities(rig, topics)
    used_topics = _list_used_topics(rig)
    unused_topics = [topic for topic in topics if topic.name not in used_topics and "clapboard/" not in topic.name]
    rig.unused_topics = {
        topic.name: exclusion_reasons.get(topic.name) or f"{topic.short_type_name}, {_format_message_count(topic)}"
        for topic in sorted(unused_topics, key=lambda topic: not (len(topic) and topic.name in exclusion_reasons))
    }
    if is_live:
        _add_recorded_topics(rig, unused_topics, candidates)
    return rig


def add_missing_state_warning(rig: GeneratedRig) -> None:
    """Add a warning to `rig` if it has no state."""
    if STATE not in rig.features:
        rig.warnings.append(
            f"WARNING: this rig has no {STATE}, since no usable topic of joints or poses was found. A policy cannot be "
            f"trained without {STATE} and {ACTION}. If a topic that is not used has them, add it with its field paths, "
            f"as in `{STATE}: {{topic: /state, fields: [angles], names: [pan, lift]}}`."
        )


def save_rig_file(text: str, path: Path) -> None:
    """Validate the rig `text` and write it atomically to `path`, which must be absent or empty."""
    parse_rig(text, "The generated rig")
    validate_output_file(path)
    write_atomically(path, text)


def _find_candidates(
    topics: Sequence[TopicSample], is_live: bool, exclusion_reasons: dict[str, str]
) -> tuple[list[ImageTopic], list[Candidate]]:
    """Return the readable image topics and numeric candidates that last long enough. Adds to `exclusion_reasons`."""
    image_topics: list[ImageTopic] = []
    candidates: list[Candidate] = []
    for topic in topics:
        if topic.decode_error and (len(topic) or is_live):
            exclusion_reasons[topic.name] = topic.decode_error
        elif not len(topic):
            if is_live and (gripper := find_silent_gripper_command(topic)):
                candidates.append(gripper)
            else:
                exclusion_reasons[topic.name] = "no messages"
        else:
            try:
                if topic.decoder and topic.decoder.is_image:
                    image_topics.append(ImageTopic(topic, topic.read_image_header()))
                else:
                    candidates += iter_candidates(topic)
            except ClapboardError as error:
                # The numeric reader wraps an error to add a message index and time, which do not apply to a sample.
                cause = error.__cause__ if isinstance(error.__cause__, ClapboardError) else error
                exclusion_reasons[topic.name] = str(cause)
    # A command may be sent once and stay valid, so it need not be a stream.
    streams = [image.topic for image in image_topics] + [item.topic for item in candidates if item.role == Role.STATE]
    _exclude_short_streams(streams, exclusion_reasons)
    return (
        [image for image in image_topics if image.topic.name not in exclusion_reasons],
        [candidate for candidate in candidates if candidate.topic.name not in exclusion_reasons],
    )


def _configure_pedal_takes(rig: GeneratedRig, pedal: JoyPedal) -> None:
    """Make `rig` segment a bag without marks by the presses of `pedal`, or warn if their meaning is not clear."""
    if pedal.take_count:
        rig.episodes["segment"] = "marks"
        pedal.device.reason += f"; alternate taps start and stop a take, which gives {pedal.take_count} in this bag"
    elif pedal.has_presses:
        rig.warnings.append(
            f"WARNING: the presses on {pedal.device.settings['topic']} do not show how they delimit takes, so the bag "
            "is one take. To use them, correct the pedal's `buttons` and add `episodes: {segment: marks}`."
        )


def _iter_publisher_warnings(state: Sequence[Choice]) -> Iterator[str]:
    """Yield a warning for each topic of `state` whose first messages alternate between two publishers."""
    for choice in state:
        topic = choice.candidate.topic
        if choice.candidate.has_joint_names:
            source_keys = {"joints": [column.selector for column in choice.columns], **choice.candidate.settings}
            data = topic.select_consecutive_payloads().read_numeric_data(**source_keys)
            if conflict := describe_publisher_conflict(Source(topic=topic.name, **source_keys), data, topic.type_name):
                yield f"WARNING: {topic.name} {conflict}. Export refuses such data. {CONFLICT_ADVICE}"


def _list_used_topics(rig: GeneratedRig) -> set[str]:
    """Return the topics that the features, devices and `episodes` section of `rig` read."""
    topics = set(rig.episodes.values())
    for entry in [*chain.from_iterable(rig.features.values()), *rig.devices.values()]:
        if "tf" in entry.settings:
            topic = entry.settings.get("topic", TF_TOPIC)
            topics |= {topic, topic + STATIC_SUFFIX}
        elif "topic" in entry.settings:
            topics.add(entry.settings["topic"])
    return topics


def _add_recorded_topics(
    rig: GeneratedRig, unused_topics: Sequence[TopicSample], candidates: Sequence[Candidate]
) -> None:
    """Make `rig` record the robot's signals among `unused_topics`, so that a wrong choice does not lose data."""
    signal_topics = {candidate.topic for candidate in candidates}
    silent_commands = [
        topic.name
        for topic in unused_topics
        if not len(topic)
        and infer_role(topic.name, topic.short_type_name) == Role.COMMAND
        and _MOTION_TYPE_PATTERN.search(topic.short_type_name)
    ]
    rig.recorded_topics = [
        topic.name for topic in unused_topics if topic in signal_topics or topic.name in silent_commands
    ]
    if silent_commands and any("from" in entry.settings for entry in rig.features.get(ACTION, ())):
        rig.warnings.append(
            f"WARNING: no command arrived on {', '.join(silent_commands)}, so the action uses the next state. If the "
            "robot is teleoperated through one of these topics, run init again while you move it."
        )


def _exclude_short_streams(streams: Sequence[TopicSample], exclusion_reasons: dict[str, str]) -> None:
    """Add a reason for each of `streams` that has too few messages, or lasts much shorter than the longest."""
    durations_s = {}
    for topic in streams:
        if len(topic) < MIN_STREAM_MESSAGE_COUNT:
            exclusion_reasons[topic.name] = f"only {_format_message_count(topic)}, and a dataset needs a stream"
        elif topic.name not in exclusion_reasons:
            durations_s[topic.name] = int(topic.receive_ns[-1] - topic.receive_ns[0]) / NS_PER_S
    max_duration_s = max(durations_s.values(), default=0)
    for name, duration_s in durations_s.items():
        if duration_s < MIN_DURATION_FRACTION * max_duration_s:
            exclusion_reasons[name] = f"published for only {duration_s:.3g} of {max_duration_s:.3g} s"


def _choose_fps(rate_hz: float, is_camera: bool) -> int:
    """Return the dataset's fps for a lead stream with the measured `rate_hz`."""
    matching_rates = (fps for fps in STANDARD_FRAME_RATES if abs(rate_hz - fps) <= FRAME_RATE_TOLERANCE * fps)
    return max(1, min(next(matching_rates, round(rate_hz)), MAX_CAMERA_FPS if is_camera else DEFAULT_FPS))


def _find_episode_settings(topics: Sequence[TopicSample]) -> dict[str, str]:
    """Return the `episodes` section: each key that exactly one topic matches. Empty if there are marks."""
    readable_topics = [topic for topic in topics if len(topic) and not topic.decode_error]
    if any(is_marks_topic(topic.name) for topic in readable_topics):
        return {}
    settings = {}
    for key, (type_names, pattern) in _EPISODE_TOPIC_PATTERNS.items():
        names = [
            topic.name
            for topic in readable_topics
            if topic.short_type_name in type_names and re.search(rf"(^|[/_])({pattern})$", topic.name)
        ]
        if len(names) == 1:
            settings[key] = names[0]
    return {"segment": "done", **settings} if "done" in settings else settings


def _build_no_stream_error(
    topics: Sequence[TopicSample], exclusion_reasons: dict[str, str], origin: str
) -> ClapboardError:
    # Topics that were rejected for a specific reason come first.
    ordered_topics = sorted(topics, key=lambda topic: not (len(topic) and topic.name in exclusion_reasons))
    descriptions = [
        f"{topic.name} ({topic.short_type_name}): {exclusion_reasons.get(topic.name, 'not joints, a pose or images')}"
        for topic in ordered_topics
    ]
    lines = [f"No rig can be generated: {origin} has no usable stream of joints, poses or images."]
    if descriptions:
        lines.append("  " + format_truncated_list(descriptions, MAX_LISTED_CHOICES, "\n  "))
    lines.append("To use numbers of another type, write a rig that selects them with 'fields'.")
    return ClapboardError("\n".join(lines))


def _format_message_count(topic: TopicSample) -> str:
    return "1 message" if len(topic) == 1 else f"{len(topic)} messages"
