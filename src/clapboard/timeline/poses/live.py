"""The live buffer of a pose source, which learns its chain from the messages as they arrive."""

from collections.abc import Sequence

import numpy as np

from clapboard.errors import ClapboardError
from clapboard.messages.codec import Codec
from clapboard.messages.deserializer import Buffer
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.messages.streams import MessageTimes
from clapboard.rig.features import Source
from clapboard.rig.model import Rig
from clapboard.rig.poses import FramePair
from clapboard.timeline.live.buffers import SourceBuffer
from clapboard.timeline.poses.derivation import build_pose_series
from clapboard.timeline.poses.frame_tree import Edge, find_chain
from clapboard.timeline.poses.inputs import (
    build_constant_source,
    build_input_source,
    get_frame,
    prepare_pose_columns,
    select_message_model,
)
from clapboard.timeline.poses.models import PoseModel, StaticFactor, TwistModel, build_tf_model
from clapboard.timeline.poses.tf_reader import EdgeSamples, TransformReader, build_edge_data
from clapboard.timeline.tracks import Series


class PoseBuffer(SourceBuffer):
    """The recent inputs of a pose source. This class reads poses from messages, and its subclasses compute them."""

    def __init__(self, rig: Rig, feature: str, source: Source, state: Sequence[SourceBuffer]) -> None:
        super().__init__(feature, source, state)
        self._rig = rig
        self._model: PoseModel | TwistModel | None = None
        self._set_inputs(build_input_source(source))

    @property
    def names(self) -> tuple[str, ...]:
        return series[0].names if (series := self.get_series()) else self.source.names or ()

    def add_messages(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        data = decoder.read_numeric_source(self._inputs.source, payloads, times)
        if data.streams:
            if self._model is None:
                first_index = int(data.streams[0].times.message_index[0] - times.message_index[0])
                frame = get_frame(decoder.decode_message(payloads[first_index]))
                self._model = select_message_model(self.source, data, frame)
            self._inputs.add_data(prepare_pose_columns(data, self._model))
            self.invalidate_series()

    def invalidate_series(self) -> None:
        super().invalidate_series()
        self._inputs.invalidate_series()

    def get_series(self) -> list[Series]:
        """Return the source's one series. It has none while an input is missing, or if it integrates a twist.

        A twist is integrated up to the next row, which does not exist yet.
        """
        if self._cached_series is None:
            self._cached_series = []
            if isinstance(self._model, PoseModel) and (inputs := self._inputs.get_series()):
                self._cached_series = [build_pose_series(self._rig, self.source, inputs, self._model, has_values=False)]
        return self._cached_series

    def _set_inputs(self, input_source: Source) -> None:
        """Discard the buffered inputs, and buffer `input_source` from now on."""
        self._inputs = SourceBuffer(self.feature, input_source, self._state_buffers)
        self.column_buffers = self._inputs.column_buffers
        self.invalidate_series()


class UrdfPoseBuffer(PoseBuffer):
    """The joints of a source with `urdf`."""

    def __init__(
        self, rig: Rig, feature: str, source: Source, state: Sequence[SourceBuffer], frames: FramePair
    ) -> None:
        from clapboard.timeline.poses.urdf import load_configured_urdf

        super().__init__(rig, feature, source, state)
        self._frames = frames
        if source.description_topic:
            self.missing_reason = f"{source.description_topic} has not given a URDF"
        else:
            self._load_urdf(load_configured_urdf(source))

    def add_description(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        texts = [value for value in decoder.codec.read_values(payloads[-1]).values() if isinstance(value, str)]
        self._load_urdf(texts[0] if texts else "")

    def add_messages(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        if self._inputs.source.joints:
            self._inputs.add_messages(decoder, payloads, times)
            self.invalidate_series()

    def _load_urdf(self, xml: str) -> None:
        from clapboard.timeline.poses.urdf import build_urdf_model, format_urdf_origin

        self._model, joints = build_urdf_model(xml, self._frames, format_urdf_origin(self.source))
        if joints != self._inputs.source.joints:
            self._set_inputs(build_input_source(self.source, joints) if joints else build_constant_source(self.source))
        self.missing_reason = f"{self.source.topic} has not given each of {', '.join(joints)}"
        self.invalidate_series()


class TfPoseBuffer(PoseBuffer):
    """The transforms of a source with `tf`. While the tree has no valid chain, `missing_reason` says why."""

    def __init__(
        self, rig: Rig, feature: str, source: Source, state: Sequence[SourceBuffer], frames: FramePair
    ) -> None:
        super().__init__(rig, feature, source, state)
        self._frames = frames
        self._static_factors: dict[Edge, StaticFactor] = {}
        self._observed_edges: set[Edge] = set()
        self._moving_edges: list[Edge] | None = None

    def add_description(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        samples = _read_transforms(self.source.description_topic or "", decoder.codec, payloads, times)
        self._static_factors |= {edge: StaticFactor(values[-1:]) for edge, (_, values) in samples.items()}
        self._update_chain()

    def add_messages(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        samples = _read_transforms(self.source.topic, decoder.codec, payloads, times)
        if not self._observed_edges.issuperset(samples):
            self._observed_edges.update(samples)
            self._update_chain()
        if self._moving_edges:
            self._inputs.add_data(build_edge_data(self.source.topic, self._moving_edges, samples))
            self.invalidate_series()

    def _update_chain(self) -> None:
        """Rebuild the pose model from the TF edges received so far, or record why the frames are not connected."""
        self.invalidate_series()
        try:
            chain = find_chain(self._observed_edges | self._static_factors.keys(), self._frames, "The TF tree")
        except ClapboardError as error:
            self._model, self.missing_reason = None, str(error).removesuffix(".")
            return
        moving_edges = [edge for edge, _ in chain if edge in self._observed_edges]
        if moving_edges != self._moving_edges:
            self._moving_edges = moving_edges
            self._set_inputs((build_input_source if moving_edges else build_constant_source)(self.source))
        self._model = build_tf_model(chain, moving_edges, self._static_factors, self._frames.parent)
        self.missing_reason = f"{self.source.topic} has not given every transform"


def create_pose_buffer(rig: Rig, feature: str, source: Source, state: Sequence[SourceBuffer]) -> PoseBuffer:
    """Return the buffer for the pose `source` of `feature` in `rig`. `state` is as in SourceBuffer."""
    if source.tf:
        return (UrdfPoseBuffer if source.urdf else TfPoseBuffer)(rig, feature, source, state, source.tf)
    return PoseBuffer(rig, feature, source, state)


def _read_transforms(
    topic: str, codec: Codec, payloads: Sequence[Buffer], times: MessageTimes
) -> dict[Edge, EdgeSamples]:
    batch = np.arange(len(payloads)), PayloadBatch.from_messages(payloads)
    return TransformReader(topic, codec).read_batches([batch], times)
