"""Checks of the live graph: missing and unrecorded topics, and each topic's content, rate, QoS and clock."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.common.text import format_truncated_list
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.protocol.recording_format import IMAGE_TYPES
from clapboard.messages.streams import MessageTimes
from clapboard.rig.devices import CameraDevice, JointDevice
from clapboard.rig.features import Camera, Source
from clapboard.rig.model import Rig
from clapboard.sim.topics import NAMESPACE as SIM_NAMESPACE
from clapboard.station.dds import CYCLONE_DDS, CYCLONE_DDS_BUFFER_BYTES
from clapboard.station.doctor.findings import MIN_RATE_FRACTION, Finding, check_camera_rate
from clapboard.station.doctor.trial_take import check_trial_take
from clapboard.station.graph_snapshot import GraphSnapshot, is_internal_topic
from clapboard.station.recorded_topics import MIN_LIVE_TIMEOUT_S, list_recorded_topics
from clapboard.station.rig_generator.cameras import strip_transport_suffix
from clapboard.station.topic_sample import MIN_STREAM_MESSAGE_COUNT, TopicSample
from clapboard.timeline.clocks.hypotheses import list_unsettled_ambiguities
from clapboard.timeline.clocks.model import StreamTimestamps
from clapboard.timeline.clocks.timebase import fit_streams
from clapboard.timeline.tracks import compute_dropout_timeout_ns
from clapboard.timeline.values.publishers import CONFLICT_ADVICE
from clapboard.timeline.values.series_builder import describe_publisher_conflict

MAX_LISTED_TOPICS = 12
# Twice the recorder's minimum, since this check is an error and has only one short observation to go by.
MIN_STOPPED_TIMEOUT_S = 2 * MIN_LIVE_TIMEOUT_S
# A type whose name contains one of these may be useful to a policy, so leaving it unrecorded gets a warning.
SIGNAL_TYPE_WORDS = ("Joint", "Wrench", "Imu", "Pose", "Twist", "Odometry", "Joy", "MultiArray")
LARGE_MESSAGE_ADVICE = "Large messages need the DDS settings of docs/guide/recording.md, in the publisher too, or JPEG."
CYCLONE_DDS_BUFFER_ADVICE = (
    "Cyclone DDS loses large images, even reliable ones, unless the kernel allows a large socket buffer. "
    f"Publish JPEG, or run: sudo sysctl -w net.core.rmem_max={CYCLONE_DDS_BUFFER_BYTES}"
)

# One use of a topic by a feature of the rig.
TopicConfig = Camera | Source


def get_device_topics(rig: Rig) -> set[str]:
    """Return the topics that the rig's own devices publish. They exist only while `record` is running."""
    topics = {device.topic for device in rig.devices.values() if isinstance(device, CameraDevice | JointDevice)}
    # The simulator's topics, and those of a LeRobot robot's cameras, are known only by their prefix.
    prefixes = [f"{SIM_NAMESPACE}/" for device in rig.devices.values() if device.type == "sim"]
    prefixes += [f"{name}/" for name, device in rig.devices.items() if device.type == "lerobot"]
    return topics | {topic for topic in (*rig.feature_topics, *rig.record) if topic.startswith(tuple(prefixes))}


def get_urdf_topics(rig: Rig) -> set[str]:
    """Return the topics from which the rig's pose sources read a URDF. No take is exported without them."""
    sources = (source for sources in rig.sources.values() for source in sources)
    return {source.description_topic for source in sources if source.urdf and source.description_topic}


def check_topics(rig: Rig, snapshot: GraphSnapshot) -> list[Finding]:
    """Return the findings on the middleware and the topics in `snapshot`, and if none is an error, on a trial take."""
    findings = [*_describe_middleware(snapshot), *_check_each_topic(rig, snapshot)]
    if not any(finding.severity == "error" for finding in findings):
        findings += check_trial_take(rig, snapshot)
    return findings


def _describe_middleware(snapshot: GraphSnapshot) -> Iterator[Finding]:
    if middleware := snapshot.middleware:
        message = f"{middleware['name']} on {middleware['distribution'].capitalize()}."
        if middleware["loss_counts"] == "publish_times":
            message += " It reports no losses, so they are inferred, and only for streams with a constant rate."
        yield Finding("middleware", "ok", "middleware", message)


def _check_each_topic(rig: Rig, snapshot: GraphSnapshot) -> Iterator[Finding]:
    """Yield the findings on each feature topic in `snapshot`, then on clocks, then on the other topics."""
    device_topics = {snapshot.resolve_topic(topic) for topic in get_device_topics(rig)}
    stamped_streams = []
    for name, configs in _group_configs_by_topic(rig, snapshot).items():
        topic, config = snapshot.samples.get(name), configs[0]
        if name in device_topics and (topic is None or not len(topic)):
            continue
        if topic is None:
            yield _report_missing_publisher(name, configs, snapshot, device_topics)
        elif finding := _check_delivery(topic, configs, snapshot) or _check_content(topic, configs, snapshot):
            yield finding
        else:
            findings = [*_check_rate(rig, topic, config, snapshot), *_check_qos(rig, topic, config, snapshot)]
            rate = f" at {topic.nominal_rate_hz:.1f} Hz" if topic.nominal_rate_hz else ""
            yield from findings or [Finding("rate", "ok", name, f"{topic.short_type_name}{rate}.")]
            is_camera = isinstance(config, Camera)
            if topic.stamp_ns is not None and topic.stamp_ns.any() and len(topic) >= MIN_STREAM_MESSAGE_COUNT:
                stamped_streams.append(StreamTimestamps(config, topic.stamp_ns, topic.receive_ns, is_camera))
            elif is_camera and config.stamp != "receive":
                message = "It has no usable timestamps, so it is aligned by receive time, which is less accurate."
                yield Finding("clock", "warning", name, f"{message} Make its driver set header.stamp.")
    if stamped_streams:
        yield from _check_clocks(rig, stamped_streams, snapshot)
    yield from _check_auxiliary_topics(rig, snapshot, device_topics)
    yield from _check_unrecorded_topics(rig, snapshot)


def _group_configs_by_topic(rig: Rig, snapshot: GraphSnapshot) -> dict[str, list[TopicConfig]]:
    """Return the rig's cameras and sources by fully qualified topic."""
    configs: list[TopicConfig] = list(rig.cameras.values())
    configs += [source for sources in rig.sources.values() for source in sources]
    configs_by_topic: dict[str, list[TopicConfig]] = {}
    for config in configs:
        configs_by_topic.setdefault(snapshot.resolve_topic(config.topic), []).append(config)
    return configs_by_topic


def _is_sent_on_change(config: TopicConfig) -> bool:
    return isinstance(config, Source) and config.on_silence != "gap"


def _report_missing_publisher(
    name: str, configs: Sequence[TopicConfig], snapshot: GraphSnapshot, device_topics: set[str]
) -> Finding:
    known_topics = sorted(device_topics | (snapshot.publishers.keys() - {"/rosout", "/parameter_events"}))
    return Finding(
        "silent",
        "warning" if all(map(_is_sent_on_change, configs)) else "error",
        name,
        f"Nothing publishes it on ROS domain {os.environ.get('ROS_DOMAIN_ID') or 0}. Start its driver, or correct "
        f"the rig. {format_choices(name, known_topics, 'topics')}",
    )


def _check_delivery(topic: TopicSample, configs: Sequence[TopicConfig], snapshot: GraphSnapshot) -> Finding | None:
    """Return a finding if `topic`, which has a publisher, has an undecodable type or delivered no message."""
    if topic.decode_error:
        return Finding("content", "error", topic.name, topic.decode_error)
    if len(topic):
        return None
    if all(map(_is_sent_on_change, configs)):
        return Finding("silent", "ok", topic.name, "It has a publisher, and is sent only on change.")
    node_names = ", ".join(publisher.node_name for publisher in snapshot.publishers.get(topic.name, []))
    message = f"It has a publisher ({node_names}), but nothing arrives. Check its device, its QoS and any firewall."
    if topic.type_name in IMAGE_TYPES:
        message += f" {LARGE_MESSAGE_ADVICE}"
    return Finding("silent", "error", topic.name, message)


def _check_content(topic: TopicSample, configs: Sequence[TopicConfig], snapshot: GraphSnapshot) -> Finding | None:
    """Return an error for the first of `configs` that cannot be read from the sampled messages of `topic`."""
    assert topic.decoder
    indices = np.arange(len(topic.payloads))
    times = MessageTimes(indices, topic.receive_ns[indices] - topic.receive_ns[0], indices)
    for config in configs:
        if isinstance(config, Source):
            try:
                conflict = _read_source(topic, config, times)
            except ClapboardError as error:
                return Finding("content", "error", topic.name, str(error))
            if conflict:
                node_names = ", ".join(publisher.node_name for publisher in snapshot.publishers.get(topic.name, []))
                message = f"It {conflict}. Its publishers are: {node_names}. {CONFLICT_ADVICE}"
                return Finding("publishers", "error", topic.name, message)
        elif not topic.decoder.is_image:
            message = f"Its type is {topic.type_name}, which is not an image. Name a camera's topic."
            return Finding("content", "error", topic.name, message)
        else:
            try:
                topic.read_image_header()
            except ClapboardError as error:
                message = f"Its images cannot be read: {str(error).rstrip('.')}. Choose another format in its driver."
                return Finding("content", "error", topic.name, message)
    return None


def _read_source(topic: TopicSample, source: Source, times: MessageTimes) -> str | None:
    """Read `source` from the samples of `topic`, and describe a conflict of two publishers if there is one."""
    assert topic.decoder
    # A chain spans more messages than are sampled, so it is validated with the first take.
    if source.tf:
        return None
    input_source = source
    if source.is_pose:
        from clapboard.timeline.poses.inputs import build_input_source, select_message_model

        input_source = build_input_source(source)
    data = topic.decoder.read_numeric_source(input_source, topic.payloads, times, is_complete=True)
    if source.is_pose:
        select_message_model(source, data)
    return describe_publisher_conflict(input_source, data, topic.type_name)


def _check_rate(rig: Rig, topic: TopicSample, config: TopicConfig, snapshot: GraphSnapshot) -> Iterator[Finding]:
    """Yield a finding if a continuous `topic` has stopped, has a dropout, or is slower than the dataset's fps."""
    if _is_sent_on_change(config):
        return
    hold_advice = " If it is sent only on change, write 'on_silence: hold'." if isinstance(config, Source) else ""
    timeout_s = compute_dropout_timeout_ns(config, rig.gaps, topic.receive_ns) / NS_PER_S
    last_message_age_s = (snapshot.end_ns - int(topic.receive_ns[-1])) / NS_PER_S
    rate_hz = topic.nominal_rate_hz
    if len(topic) < MIN_STREAM_MESSAGE_COUNT or last_message_age_s > max(timeout_s, MIN_STOPPED_TIMEOUT_S):
        message = f"It sent {len(topic)} message(s) and then stopped. Check its device and its driver."
        yield Finding("silent", "error", topic.name, message + hold_advice)
    elif (max_interval_s := float(topic.intervals_s.max())) > timeout_s:
        message = (
            f"It paused for {max_interval_s:.2f} s, and a pause over {timeout_s:.2f} s is a gap. Reduce the load on "
            "its computer or its network, or raise 'max_gap_s'."
        )
        yield Finding("rate", "warning", topic.name, message + hold_advice)
    elif isinstance(config, Camera):
        if finding := check_camera_rate(topic.name, rate_hz, rig.fps, "set a fixed exposure in its driver"):
            yield finding
    elif rate_hz < MIN_RATE_FRACTION * rig.fps:
        message = f"Its rate is {rate_hz:.1f} Hz, below the dataset's fps of {rig.fps:g}. Raise its rate."
        yield Finding("rate", "warning", topic.name, message)


def _check_qos(rig: Rig, topic: TopicSample, config: TopicConfig, snapshot: GraphSnapshot) -> Iterator[Finding]:
    """Yield findings on lost messages, on incompatible subscribers, and on a camera with several publishers."""
    publishers = snapshot.publishers.get(topic.name, [])
    if lost_count := snapshot.lost_counts.get(topic.name, 0):
        sent_count = lost_count + len(topic)
        is_reliable = all(publisher.is_reliable for publisher in publishers)
        advice = "Increase its QoS history depth." if is_reliable else "Publish it as reliable."
        if isinstance(config, Camera):
            is_cyclone = snapshot.middleware.get("name") == CYCLONE_DDS
            advice = CYCLONE_DDS_BUFFER_ADVICE if is_cyclone else f"{advice} {LARGE_MESSAGE_ADVICE}"
        # Export rejects missing frames whatever their cause, but accepts a source that skips messages or pauses.
        is_inferred = snapshot.middleware.get("loss_counts") == "publish_times" and not isinstance(config, Camera)
        if is_inferred:
            advice += " The count is inferred, so it includes any that the publisher skipped."
        yield Finding(
            "qos",
            "error" if lost_count > rig.gaps.lost_fraction * sent_count and not is_inferred else "warning",
            topic.name,
            f"{lost_count} of {sent_count} messages were lost. {advice}",
        )
    yield from _check_qos_compatibility(topic.name, snapshot)
    if isinstance(config, Camera) and len(publishers) > 1:
        node_names = ", ".join(publisher.node_name for publisher in publishers)
        message = f"Several nodes publish it ({node_names}), so their images would be mixed. Stop all but one."
        yield Finding("publishers", "error", topic.name, message)


def _check_qos_compatibility(topic_name: str, snapshot: GraphSnapshot) -> Iterator[Finding]:
    """Yield a warning for each subscriber that requests a QoS policy which a publisher does not offer."""
    for subscriber in snapshot.subscribers.get(topic_name, []):
        # Clapboard's nodes subscribe once per offered QoS, so one of their subscriptions always matches.
        if subscriber.node_name.startswith("clapboard_"):
            continue
        for publisher in snapshot.publishers.get(topic_name, []):
            if subscriber.is_reliable and not publisher.is_reliable:
                policy = "reliable"
            elif subscriber.is_transient_local and not publisher.is_transient_local:
                policy = "transient local"
            else:
                continue
            yield Finding(
                "qos",
                "warning",
                topic_name,
                f"{subscriber.node_name} requests {policy} QoS and {publisher.node_name} does not offer it, so that "
                "node receives nothing, although the recorder will. Give both the same QoS.",
            )


def _check_clocks(rig: Rig, streams: list[StreamTimestamps], snapshot: GraphSnapshot) -> list[Finding]:
    """Fit the clocks of `streams` as export would, and report those that are ambiguous or not this computer's."""
    try:
        timebase, fits = fit_streams(streams)
    except ClapboardError as error:
        return [Finding("clock", "error", "clocks", str(error))]
    findings = [
        Finding("clock", "warning", "clocks", f"{warning} If this is a real robot, set its computer's clock.")
        for warning in timebase.warnings
    ]
    unsettled = list_unsettled_ambiguities(timebase.ambiguities, list(rig.feature_topics), rig.fps)
    for ambiguity in unsettled:
        message = (
            f"{ambiguity.format_undecided()} `chronyc tracking` on each computer shows whether it is synchronized."
        )
        findings.append(Finding("clock", "error", snapshot.resolve_topic(ambiguity.topics[0]), message))
    for stream, fit in zip(streams, fits, strict=True):
        if any(stream.config.topic in ambiguity.topics for ambiguity in unsettled):
            continue
        is_declared_in_rig = stream.config.clock or stream.config.stamp == "receive"
        if fit.clock.kind in ("foreign", "receive") and not is_declared_in_rig:
            is_external = fit.clock.kind == "foreign"
            advice = "Synchronize the computers with chrony or PTP." if is_external else "Fix its timestamps."
            message = f"{fit.clock.describe_stamps()}. Export corrects this, but less accurately than a shared clock."
            topic_name = snapshot.resolve_topic(stream.config.topic)
            findings.append(Finding("clock", "warning", topic_name, f"{message} {advice}"))
    return findings or [Finding("clock", "ok", "clocks", "Every timestamp is on this computer's clock.")]


def _check_auxiliary_topics(rig: Rig, snapshot: GraphSnapshot, device_topics: set[str]) -> Iterator[Finding]:
    """Yield a finding for each topic outside the rig's features that cannot be recorded, or that nothing publishes."""
    feature_topics = set(map(snapshot.resolve_topic, rig.feature_topics))
    for name, error in snapshot.subscription_errors.items():
        if name not in feature_topics:
            yield Finding("content", "error", name, f"It cannot be recorded. {error}")
    urdf_topics = set(map(snapshot.resolve_topic, get_urdf_topics(rig)))
    for name in sorted(urdf_topics - snapshot.subscription_errors.keys()):
        if not snapshot.samples.get(name):
            message = "No URDF arrives on it. Start robot_state_publisher, or name the URDF file in the rig."
            yield Finding("silent", "error", name, message)
    patterns = [*rig.record, *rig.episodes.get_topics(), *rig.description_topics]
    patterns += [
        device.commands for device in rig.devices.values() if isinstance(device, JointDevice) and device.commands
    ]
    patterns += [device.topic for device in rig.devices.values() if device.type == "pedal" and device.kind == "joy"]
    for pattern in dict.fromkeys(snapshot.resolve_topic(name) for name in patterns if name not in rig.feature_topics):
        if not any(fnmatchcase(topic, pattern) for topic in (*snapshot.publishers, *device_topics, *urdf_topics)):
            yield Finding("silent", "warning", pattern, "Nothing publishes it. Start its node, or correct the rig.")


def _check_unrecorded_topics(rig: Rig, snapshot: GraphSnapshot) -> Iterator[Finding]:
    """Yield one warning that lists the published cameras and signals which the rig would not record."""
    patterns = [snapshot.resolve_topic(topic) for topic in list_recorded_topics(rig, snapshot.namespace)]
    recorded_cameras = {strip_transport_suffix(snapshot.resolve_topic(camera.topic)) for camera in rig.cameras.values()}
    unrecorded_topics = [
        name
        for name, (publisher, *_) in sorted(snapshot.publishers.items())
        if publisher.type_name in IMAGE_TYPES or any(word in publisher.type_name for word in SIGNAL_TYPE_WORDS)
        if not is_internal_topic(name) and strip_transport_suffix(name) not in recorded_cameras
        if not any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
    if unrecorded_topics:
        yield Finding(
            "unrecorded",
            "warning",
            "topics",
            f"These will not be recorded: {format_truncated_list(unrecorded_topics, MAX_LISTED_TOPICS)}. A take cannot "
            "be repeated, so add any that you may need to the rig's 'record' list.",
        )
