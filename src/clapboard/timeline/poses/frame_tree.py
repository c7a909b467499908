"""Find the chain of edges between two frames, in a TF tree or among a URDF's links."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from clapboard.common.text import format_truncated_list
from clapboard.errors import MAX_LISTED_CHOICES, ClapboardError, format_choices
from clapboard.rig.poses import FramePair


class Edge(NamedTuple):
    """A transform that gives the pose of `child` in `parent`."""

    parent: str
    child: str

    def __str__(self) -> str:
        return f"{self.parent} -> {self.child}"


class ChainStep(NamedTuple):
    """One edge of a chain. It is inverted if the chain crosses it from child to parent."""

    edge: Edge
    is_inverted: bool


class MissingChainError(ClapboardError):
    """A frame is absent or the two are not connected. In a live tree, later messages can resolve that."""


def find_chain(edges: Collection[Edge], frames: FramePair, origin: str) -> tuple[ChainStep, ...]:
    """Return the steps whose product, in order, is the pose of `frames.child` in `frames.parent`.

    Raises ClapboardError unless there is exactly one such chain. `origin` names the source of `edges` in errors.
    """
    parents_by_frame: dict[str, list[str]] = defaultdict(list)
    for edge in sorted(edges):
        parents_by_frame[edge.child].append(edge.parent)
    known_frames = sorted({frame for edge in edges for frame in edge})
    for frame in (frames.parent, frames.child):
        if frame not in known_frames:
            raise MissingChainError(
                f"{origin} has no frame '{frame}'.",
                f"{format_choices(frame, known_frames, 'frames')} {_format_tree(edges)}".strip(),
            )
    upward, downward = (_find_ancestors(parents_by_frame, frame) for frame in (frames.parent, frames.child))
    try:
        TopologicalSorter({frame: parents_by_frame[frame] for frame in upward | downward}).prepare()
    except CycleError as error:
        raise ClapboardError(
            f"{origin} has a cycle: {' -> '.join(error.args[1])}.",
            f"Remove one of those transforms. {_format_tree(edges)}",
        ) from None
    common_ancestor = next((frame for frame in downward if frame in upward), None)
    if common_ancestor is None:
        raise MissingChainError(
            f"{origin} does not connect '{frames.parent}' to '{frames.child}'.",
            f"Choose two frames of one tree. {_format_tree(edges)}",
        )
    chain = [ChainStep(edge, True) for edge in reversed(_trace_edges(upward, common_ancestor))]
    chain += [ChainStep(edge, False) for edge in _trace_edges(downward, common_ancestor)]
    for edge, _ in chain:
        if len(parents := parents_by_frame[edge.child]) > 1:
            raise ClapboardError(
                f"{origin} gives '{edge.child}' several parents: {', '.join(parents)}.",
                f"Remove all but one of those transforms, or choose other frames. {_format_tree(edges)}",
            )
    return tuple(chain)


def _find_ancestors(parents_by_frame: Mapping[str, list[str]], frame: str) -> dict[str, str | None]:
    """Map `frame` and its ancestors, nearest first, to the child through which each is reached."""
    child_by_ancestor: dict[str, str | None] = {frame: None}
    queue = [frame]
    for child in queue:
        for parent in parents_by_frame[child]:
            if parent not in child_by_ancestor:
                child_by_ancestor[parent] = child
                queue.append(parent)
    return child_by_ancestor


def _trace_edges(child_by_ancestor: Mapping[str, str | None], ancestor: str) -> list[Edge]:
    """Return the edges from `ancestor` down to the frame that `child_by_ancestor` was computed for."""
    edges = []
    while (child := child_by_ancestor[ancestor]) is not None:
        edges.append(Edge(ancestor, child))
        ancestor = child
    return edges


def _format_tree(edges: Collection[Edge]) -> str:
    descriptions = [str(edge) for edge in sorted(edges)]
    return f"The tree is: {format_truncated_list(descriptions, MAX_LISTED_CHOICES)}." if edges else ""
