"""Read the inputs of a pose source from a recording."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from clapboard.common.arrays import Ints
from clapboard.common.text import format_truncated_list
from clapboard.errors import MAX_LISTED_CHOICES, ClapboardError
from clapboard.messages.streams import NumericData
from clapboard.recording.reader import Recording
from clapboard.recording.topic import Topic
from clapboard.rig.features import Source
from clapboard.rig.poses import FramePair
from clapboard.timeline.poses.frame_tree import ChainStep, Edge, find_chain
from clapboard.timeline.poses.inputs import (
    build_constant_source,
    build_empty_twist_source,
    build_input_source,
    get_frame,
    prepare_pose_columns,
    select_message_model,
)
from clapboard.timeline.poses.models import PoseModel, StaticFactor, build_tf_model
from clapboard.timeline.poses.source_inputs import SourceInputs
from clapboard.timeline.poses.tf_reader import EdgeSamples, TransformReader, build_edge_data
from clapboard.timeline.tracks import build_empty_data

# The chain is first looked for in this many messages, so that a long topic is usually read only once.
TREE_PROBE_MESSAGE_COUNT = 1000


def read_pose_inputs(recording: Recording, source: Source) -> SourceInputs:
    """Return the inputs of `source`, which must be a pose source. Raises ClapboardError if `recording` lacks any."""
    if source.tf:
        return (_read_joint_inputs if source.urdf else _read_tf_inputs)(recording, source, source.tf)
    if source.on_silence == "zero" and not len(recording.get_topic(source.topic)):
        input_source = build_empty_twist_source(source)
        data = _build_empty_data(input_source)
    else:
        input_source = build_input_source(source)
        data = recording.read_numeric_source(input_source)
    if len(data.frames) > 1:
        raise ClapboardError(
            f"{source.topic} changes its frame_id ({format_truncated_list(data.frames, MAX_LISTED_CHOICES)}), "
            "so its columns would mix those frames.",
            "Publish it in one frame. For this recording, read the state with 'tf' and the action from 'next_state'.",
        )
    _, first_message = next(recording.iter_messages(source.topic), (0, None))
    model = select_message_model(source, data, get_frame(first_message))
    data = prepare_pose_columns(data, model)
    if not data.streams:
        raise ClapboardError(f"No quaternion of {source.topic} has unit length.", "Fix the node that publishes it.")
    return SourceInputs(input_source, data, lambda _: model)


def _build_empty_data(input_source: Source) -> NumericData:
    data = build_empty_data(input_source)
    assert data
    return data


def _read_joint_inputs(recording: Recording, source: Source, frames: FramePair) -> SourceInputs:
    """Return the joint positions and the URDF model that give the pose between `frames`."""
    from clapboard.timeline.poses.urdf import build_urdf_model, format_urdf_origin, load_configured_urdf

    if topic := source.description_topic:
        texts = [text for _, text in recording.read_texts(topic)] if recording.find_topic(topic) else []
        if not texts:
            raise ClapboardError(
                f"{recording.path} has no URDF on {topic}.",
                f"Give 'urdf' the path of a URDF file. The topics are: {', '.join(recording.topics)}.",
            )
    else:
        texts = [load_configured_urdf(source)]
    origin = format_urdf_origin(source)
    model, joints = build_urdf_model(texts[0], frames, origin)
    for text in set(texts[1:]):
        if not _has_same_kinematics((model, joints), build_urdf_model(text, frames, origin)):
            raise ClapboardError(
                f"{origin} changes between '{frames.parent}' and '{frames.child}' during the recording.",
                "Give 'urdf' the path of the correct URDF file, or remove it to read the pose from /tf.",
            )
    if not joints:
        input_source = build_constant_source(source)
        return SourceInputs(input_source, _build_empty_data(input_source), lambda _: model)
    input_source = build_input_source(source, joints)
    return SourceInputs(input_source, recording.read_numeric_source(input_source), lambda _: model)


def _has_same_kinematics(*models: tuple[PoseModel, tuple[str, ...]]) -> bool:
    """Return whether two (model, joint names) pairs have the same joints, and one pose for arbitrary positions."""
    (first, first_joints), (second, second_joints) = models
    if first_joints != second_joints:
        return False
    arguments = np.linspace(0.3, 1.1, len(first_joints))[None], np.zeros(1, np.int64)
    return np.allclose(first.compute_poses(*arguments).to_array(), second.compute_poses(*arguments).to_array())


def _read_tf_inputs(recording: Recording, source: Source, frames: FramePair) -> SourceInputs:
    """Return the moving transforms between `frames`, with a model that chains them with the static ones."""
    moving_topic, static_topic = map(recording.find_topic, (source.topic, source.description_topic or ""))
    static_samples: dict[Edge, EdgeSamples] = {}
    if static_topic is None:
        moving_topic = recording.get_topic(source.topic)
    else:
        reader = TransformReader(static_topic.name, static_topic.codec)
        static_samples = reader.read_batches(static_topic.iter_batches(), static_topic.times)
    origin = f"The TF tree of {recording.path}"
    if not static_samples:
        origin += f" (where {source.description_topic} was not recorded)"
    chain, samples, warnings = _read_chain(moving_topic, static_samples, frames, origin)
    moving_edges = [edge for edge, _ in chain if edge in samples]
    static_edges = [edge for edge, _ in chain if edge not in samples]
    if invalid_edge := next((edge for edge in static_edges if edge not in static_samples), None):
        raise ClapboardError(f"No transform {invalid_edge} on {source.topic} is valid.", "Fix its publisher.")

    def build_model(map_receive_times: Callable[[Ints], Ints]) -> PoseModel:
        static_factors = {}
        for edge in static_edges:
            times, values = static_samples[edge]
            change_indexes = np.flatnonzero(np.diff(values, axis=0).any(axis=1)) + 1
            change_ns = map_receive_times(times.receive_ns[change_indexes]).tolist() if len(change_indexes) else []
            static_factors[edge] = StaticFactor(values[np.append(0, change_indexes)], change_ns)
        return build_tf_model(chain, moving_edges, static_factors, frames.parent)

    if not moving_edges:
        input_source = build_constant_source(source)
        return SourceInputs(input_source, _build_empty_data(input_source), build_model)
    data = replace(build_edge_data(source.topic, moving_edges, samples), warnings=tuple(warnings))
    return SourceInputs(build_input_source(source), data, build_model)


def _read_chain(
    topic: Topic | None, static_samples: Mapping[Edge, EdgeSamples], frames: FramePair, origin: str
) -> tuple[tuple[ChainStep, ...], dict[Edge, EdgeSamples], list[str]]:
    """Return the chain of `frames`, the samples of its edges on `topic`, and warnings. Other edges are not decoded."""
    if topic is None:
        return find_chain(static_samples, frames, origin), {}, []
    reader = TransformReader(topic.name, topic.codec)
    reader.read_batches(topic.iter_batches(np.arange(min(len(topic), TREE_PROBE_MESSAGE_COUNT))), topic.times, ())
    expected_chain: tuple[ChainStep, ...] = ()
    with suppress(ClapboardError):
        expected_chain = find_chain(reader.edges | static_samples.keys(), frames, origin)
    samples = reader.read_batches(topic.iter_batches(), topic.times, {edge for edge, _ in expected_chain})
    chain = find_chain(reader.edges | static_samples.keys(), frames, origin)
    if chain != expected_chain:
        samples = reader.read_batches(topic.iter_batches(), topic.times, {edge for edge, _ in chain})
    return chain, samples, reader.warnings
