"""Finds the tool frames in the sampled TF topics, and offers the pose of each as a candidate."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from clapboard.errors import ClapboardError
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.rig.poses import POSITION_NAMES, TF_TOPIC, FramePair
from clapboard.station.rig_generator.names import (
    Role,
    find_tool_rank,
    has_any_word,
    is_end_effector_name,
    is_scene_name,
)
from clapboard.station.rig_generator.numeric.candidates import Candidate, Column, Kind
from clapboard.station.topic_sample import MIN_STREAM_MESSAGE_COUNT, TopicSample
from clapboard.timeline.poses.branches import select_reference
from clapboard.timeline.poses.frame_tree import Edge, find_chain
from clapboard.timeline.poses.tf_reader import EdgeSamples, TransformReader

TF_TYPE_NAMES = ("TFMessage", "tfMessage")
STATIC_SUFFIX = "_static"
# A frame with one of these words is a command or a sensor, even if it is named after the tool.
_NON_TOOL_WORDS = {"target", "goal", "desired", "command", "cmd", "leader", "camera", "cam", "optical", "finger"}


class SampledFrames:
    """The transforms in the samples of the TF topic `topic` and of its `static_topic`."""

    def __init__(self, topic: TopicSample, static_topic: TopicSample | None) -> None:
        self._topic = topic
        self._dynamic_samples = _read_edges(topic)
        self._samples = (_read_edges(static_topic) if static_topic else {}) | self._dynamic_samples
        self._parents = {edge.child: edge.parent for edge in self._samples}

    def list_tool_candidates(self, parent: str = "") -> list[Candidate]:
        """Return the pose in the frame `parent` of each tool frame that joints move, nearest to the tool's tip first.

        If `parent` is empty, each pose is in the base frame of its own chain.
        """
        ranks = {
            frame: rank
            for frame in self._parents
            if (rank := find_tool_rank(frame)) is not None
            and not has_any_word(frame, _NON_TOOL_WORDS)
            and not is_scene_name(frame)
        }
        frames = sorted(ranks, key=lambda frame: (ranks[frame], len(frame)))
        return [candidate for frame in frames if (candidate := self._find_candidate(parent, frame))]

    def _find_candidate(self, parent: str, child: str) -> Candidate | None:
        """Return the pose of `child` in `parent`, or None unless one chain with a moving joint connects them."""
        # Imported here, since SciPy is slow to import and most rigs have no TF.
        from clapboard.timeline.poses.transforms import IDENTITY_POSE, Poses

        parent = parent or self._find_base_frame(child)
        try:
            chain = find_chain(self._samples, FramePair(parent=parent, child=child), self._topic.name)
        except (ClapboardError, ValueError):
            return None
        dynamic_times = [self._samples[edge].times for edge, _ in chain if edge in self._dynamic_samples]
        if not dynamic_times:
            return None
        times_ns, poses = dynamic_times[0].receive_ns, Poses.from_array(IDENTITY_POSE)
        for edge, is_inverted in chain:
            times, values = self._samples[edge]
            step = Poses.from_array(values[(np.searchsorted(times.receive_ns, times_ns, "right") - 1).clip(0)])
            poses @= step.invert() if is_inverted else step
        values = poses.to_array()
        columns = [
            Column(name, name, self._topic, receive_ns=times_ns, values=values[:, index])
            for index, name in enumerate(POSITION_NAMES)
        ]
        settings = {"tf": {"parent": parent, "child": child}}
        reference = select_reference(values[:, 3:])
        return Candidate(self._topic, Role.STATE, Kind.POSE, columns, settings, frame=parent, orientation=reference)

    def _find_base_frame(self, frame: str) -> str:
        """Return the nearest ancestor of `frame` whose name ends in `base_link`, or else the root of its tree."""
        ancestors = [frame]
        while (parent := self._parents.get(ancestors[-1])) is not None and parent not in ancestors:
            ancestors.append(parent)
        base_frames = (item for item in ancestors[1:] if item.endswith("base_link") and not is_end_effector_name(item))
        return next(base_frames, ancestors[-1])


def _read_edges(topic: TopicSample) -> dict[Edge, EdgeSamples]:
    """Return the transforms in the payloads of `topic`, or none if its messages do not have the standard fields."""
    if topic.decoder:
        batch = np.arange(len(topic.payloads)), PayloadBatch.from_messages(topic.payloads)
        with suppress(ClapboardError):
            return TransformReader(topic.name, topic.decoder.codec).read_batches([batch], topic.payload_times)
    return {}


def read_frame_trees(topics: Sequence[TopicSample]) -> list[SampledFrames]:
    """Return the frames of each TF topic among `topics`, with /tf first."""
    tf_topics = {topic.name: topic for topic in topics if topic.short_type_name in TF_TYPE_NAMES and topic.payloads}
    return [
        SampledFrames(tf_topics[name], tf_topics.get(name + STATIC_SUFFIX))
        for name in sorted(tf_topics, key=lambda name: name != TF_TOPIC)
        if not name.endswith(STATIC_SUFFIX) and len(tf_topics[name]) >= MIN_STREAM_MESSAGE_COUNT
    ]
