"""Finds the episodes in which a camera has moved or cameras are swapped, compared with most other episodes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from clapboard.images.views.comparison import ViewChanges, compare_views, compute_similarity, format_displacement
from clapboard.images.views.view import View, average_views, is_camera_fixed
from clapboard.quality.checks.findings import Finding

# The reference views of a group are the mean of its first episodes. Later ones would make it follow a slow drift.
MAX_AVERAGED_EPISODE_COUNT = 8
# A camera with more distinct views than this is repositioned on purpose, and is not reported.
MAX_GROUP_COUNT = 32

# By camera feature.
Views = Mapping[str, View]


@dataclass
class _Group:
    """Episodes whose views match."""

    references: Views
    episodes: list[int] = field(default_factory=list)


def check_views(views_by_episode: Mapping[int, Views]) -> Iterator[Finding]:
    """Yield the `swapped_cameras` and `moved_camera` findings. The keys are `episode_index` values, in order."""
    views_by_camera: dict[str, dict[int, View]] = {}
    for episode, views in views_by_episode.items():
        for camera, view in views.items():
            if not view.is_blank:
                views_by_camera.setdefault(camera, {})[episode] = view
    complete_views = {
        episode: {camera: views[camera] for camera in views_by_camera}
        for episode, views in views_by_episode.items()
        if len(views_by_camera) > 1 and all(episode in by_episode for by_episode in views_by_camera.values())
    }
    for episode, changes, context in _iter_differing_episodes(complete_views, find_moves=False):
        *others, last = (camera for camera in views_by_camera if camera in changes.swapped)
        message = f"{', '.join(others)} and {last} are swapped, {context}"
        yield Finding("swapped_cameras", "error", message, others[0], episode=episode)
        for camera in changes.swapped:
            del views_by_camera[camera][episode]
    for camera, by_episode in views_by_camera.items():
        if is_camera_fixed(by_episode.values()):
            fixed_views = {key: {camera: View(view.quantized_edges, is_fixed=True)} for key, view in by_episode.items()}
            for episode, changes, context in _iter_differing_episodes(fixed_views, find_moves=True):
                message = f"{camera} has moved {format_displacement(changes.moved[camera])}, {context}"
                yield Finding("moved_camera", "warning", message, camera, episode=episode)


def _iter_differing_episodes(
    views_by_episode: Mapping[int, Views], *, find_moves: bool
) -> Iterator[tuple[int, ViewChanges, str]]:
    """Yield each episode outside the largest group, its changes, and a clause that says where they happened."""
    groups = _group_episodes(views_by_episode, find_moves=find_moves)
    if not groups:
        return
    largest = max(groups, key=lambda group: len(group.episodes))
    baseline_episode = largest.episodes[0]
    for group in groups:
        if (
            group is not largest
            and (changes := compare_views(largest.references, group.references, find_moves=find_moves)).cameras
        ):
            first_episode = max(group.episodes[0], baseline_episode)
            context = f"compared with episode {baseline_episode}. The view changes at episode {first_episode}."
            yield from ((episode, changes, context) for episode in group.episodes)


def _group_episodes(views_by_episode: Mapping[int, Views], *, find_moves: bool) -> list[_Group]:
    """Add each episode to the most similar group, unless its views differ. Returns no group past MAX_GROUP_COUNT."""
    groups: list[_Group] = []
    for episode, views in views_by_episode.items():
        similarities = [sum(compute_similarity(group.references[key], views[key]) for key in views) for group in groups]
        group = groups[similarities.index(max(similarities))] if groups else None
        if group is None or compare_views(group.references, views, find_moves=find_moves).cameras:
            if len(groups) == MAX_GROUP_COUNT:
                return []
            group = _Group(views)
            groups.append(group)
        group.episodes.append(episode)
        if len(group.episodes) <= MAX_AVERAGED_EPISODE_COUNT:
            members = [views_by_episode[member] for member in group.episodes]
            group.references = {camera: average_views([member[camera] for member in members]) for camera in views}
    return groups
