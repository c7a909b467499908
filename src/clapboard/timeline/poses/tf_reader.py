"""Read the transforms of TFMessage batches, each with its own timestamp."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clapboard.common.arrays import Bools, Floats, Ints
from clapboard.errors import ClapboardError
from clapboard.messages.codec import Codec
from clapboard.messages.field_path import NumericField, iter_numeric_fields
from clapboard.messages.numeric_reader import read_fields, read_times_ns
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.messages.streams import MessageTimes, NumericData, NumericStream
from clapboard.rig.poses import POSITION_NAMES, ROTATION_NAMES, normalize_frame
from clapboard.timeline.poses.branches import MAX_NORM_ERROR
from clapboard.timeline.poses.frame_tree import Edge

POSE_NAMES = (*POSITION_NAMES, *ROTATION_NAMES["quaternion"])


class EdgeSamples(NamedTuple):
    """The samples of one edge, in arrival order."""

    # The `stamp_ns` are those of the transforms.
    times: MessageTimes
    # [len(times), len(POSE_NAMES)]
    values: Floats


class _TransformLayout(NamedTuple):
    edge: Edge
    stamp: tuple[NumericField, NumericField]
    pose: list[NumericField]


class TransformReader:
    """Reads the TF topic `topic`, whose messages `codec` decodes."""

    def __init__(self, topic: str, codec: Codec) -> None:
        self._topic, self._codec = topic, codec
        # Every edge in the messages read so far.
        self.edges: set[Edge] = set()
        # About the messages and samples that the last `read_batches` excluded.
        self.warnings: list[str] = []

    def read_batches(
        self,
        batches: Iterable[tuple[Ints, PayloadBatch]],
        times: MessageTimes,
        requested_edges: Collection[Edge] | None = None,
    ) -> dict[Edge, EdgeSamples]:
        """Return the valid samples of `requested_edges`, or of all edges. An edge that has none is omitted.

        Each of `batches` is a pair of indexes into `times` and the messages at those indexes.
        """
        parts: dict[Edge, list[tuple[Ints, Ints, Floats]]] = defaultdict(list)
        malformed_count = 0
        for message_indexes, payloads in batches:
            errors: dict[int, str] = {}
            for group in self._codec.group_by_layout(payloads, errors):
                indexes = message_indexes[group.indexes]
                # If a message repeats an edge, its last transform is used.
                for edge, stamp, pose in {layout.edge: layout for layout in self._iter_layouts(group.tree)}.values():
                    self.edges.add(edge)
                    if requested_edges is None or edge in requested_edges:
                        parts[edge].append((indexes, read_times_ns(group.rows, stamp), read_fields(group.rows, pose)))
            malformed_count += len(errors)
        self.warnings = [f"{self._topic}: excluded {malformed_count} malformed messages."] if malformed_count else []
        samples = {}
        while parts:
            edge, edge_parts = parts.popitem()
            indexes, stamp_ns, values = map(np.concatenate, zip(*edge_parts, strict=True))
            order = np.argsort(indexes, kind="stable")
            order = order[mask_valid_poses(values)[order]]
            if excluded_count := len(indexes) - len(order):
                self.warnings.append(f"{self._topic}: excluded {excluded_count} invalid transforms of {edge}.")
            if len(order):
                edge_times = times.select_samples(indexes[order])
                edge_times = MessageTimes(stamp_ns[order], edge_times.receive_ns, edge_times.message_index)
                samples[edge] = EdgeSamples(edge_times, values[order])
        return samples

    def _iter_layouts(self, tree: Any) -> Iterator[_TransformLayout]:
        """Yield the edge, timestamp fields and pose fields of each transform in the message layout `tree`."""
        try:
            # A TransformStamped message is a list of one.
            for element in tree.get("transforms", [tree]):
                header, transform = element["header"], element["transform"]
                seconds, nanoseconds = (field for _, field in iter_numeric_fields(header["stamp"], ""))
                yield _TransformLayout(
                    Edge(normalize_frame(header["frame_id"]), normalize_frame(element["child_frame_id"])),
                    (seconds, nanoseconds),
                    [transform["translation"][axis] for axis in "xyz"]
                    + [transform["rotation"][axis] for axis in "xyzw"],
                )
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ClapboardError(
                f"{self._topic} holds {self._codec.type_name}, not transforms.",
                "Give 'tf' a topic of tf2_msgs/msg/TFMessage, or add 'urdf' if the topic has joints.",
            ) from None


def mask_valid_poses(values: Floats) -> Bools:
    """Return a mask of the rows of `values` that are finite and end in a quaternion of about unit length."""
    with np.errstate(over="ignore", invalid="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->i", values[:, -4:], values[:, -4:]))
        return np.asarray((abs(norms - 1) <= MAX_NORM_ERROR) & np.isfinite(values.sum(axis=1)))


def build_edge_data(
    topic: str, edges: Sequence[Edge], samples: Mapping[Edge, EdgeSamples], warnings: Sequence[str] = ()
) -> NumericData:
    """Return `samples` as the columns POSE_NAMES of each of `edges`. Edges with equal times share one stream."""
    width = len(POSE_NAMES)
    groups: list[tuple[MessageTimes, list[int]]] = []
    for index, edge in enumerate(edges):
        if edge not in samples:
            continue
        times = samples[edge].times
        group = next((group for group in groups if _have_equal_times(group[0], times)), None)
        if group is None:
            groups.append(group := (times, []))
        group[1].append(index)
    streams = tuple(
        NumericStream(
            times,
            tuple(width * index + column for index in indexes for column in range(width)),
            np.hstack([samples[edges[index]].values for index in indexes]),
        )
        for times, indexes in groups
    )
    names = tuple(f"{edge.child}.{name}" for edge in edges for name in POSE_NAMES)
    quaternions = tuple((end - 4, end - 3, end - 2, end - 1) for end in range(width, len(names) + 1, width))
    return NumericData(topic, names, streams, quaternions, tuple(warnings))


def _have_equal_times(first: MessageTimes, second: MessageTimes) -> bool:
    return np.array_equal(first.message_index, second.message_index) and np.array_equal(first.stamp_ns, second.stamp_ns)
