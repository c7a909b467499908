"""`check` names the episodes whose views differ from those of most episodes."""

import pytest

from clapboard.quality.checks.video.views import check_views
from tests.support.scenes import build_fixed_view, build_wrist_view


def build_episodes(shifts_px):
    return {
        episode: {"world": build_fixed_view(shift=(shift, 0), object_x=9 * episode), "wrist": build_wrist_view(episode)}
        for episode, shift in enumerate(shifts_px)
    }


@pytest.mark.parametrize(
    ("shifts_px", "expected_episodes", "change_episode"),
    [([0, 0, 0], [], None), ([0, 0, 0, 8, 8], [3, 4], 3), ([0, 8, 0, 0], [1], 1), ([0, 0, 8, 8, 8], [0, 1], 2)],
)
def test_check_views_with_moved_camera_reports_minority_episodes(shifts_px, expected_episodes, change_episode):
    findings = list(check_views(build_episodes(shifts_px)))
    assert [(item.check, item.feature, item.episode) for item in findings] == [
        ("moved_camera", "world", episode) for episode in expected_episodes
    ]
    assert all("by 5%" in item.message and f"changes at episode {change_episode}." in item.message for item in findings)


def test_check_views_with_half_of_episodes_swapped_reports_swap_and_no_move():
    episodes = build_episodes([0] * 6)
    for views in (episodes[3], episodes[4]):
        views["world"], views["wrist"] = views["wrist"], views["world"]
    episodes[2]["world"] = build_fixed_view(gain=0)
    del episodes[5]["wrist"]
    findings = [(item.check, item.episode) for item in check_views(episodes)]
    assert findings == [("swapped_cameras", 3), ("swapped_cameras", 4)]
