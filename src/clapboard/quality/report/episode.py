"""The worker job that renders the thumbnails and joint plots of one episode for the report."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from clapboard.common.arrays import Floats
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.errors import CorruptDatasetError
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.video.clips import FileClip
from clapboard.quality.checks.episode import MotionBaseline
from clapboard.quality.checks.findings import Finding
from clapboard.quality.checks.tables.rows import get_column_names
from clapboard.quality.checks.tables.tracking import MIN_UNIT_RATIO, match_columns
from clapboard.quality.report.plots import Panel, plot_joint

MAX_CAMERA_COUNT = 6
MAX_PANEL_COUNT = 24
THUMBNAIL_SIZE_PX = 320
JPEG_QUALITY = 72
# The depth at the far end of the color map.
MAX_DISPLAYED_DEPTH_M = 3.0


class EpisodeSectionJob(NamedTuple):
    """The input of `build_episode_section`."""

    dataset: Dataset
    # Index in `dataset.entries`.
    episode_index: int
    findings: list[Finding]
    baseline: MotionBaseline


class Thumbnail(NamedTuple):
    """One frame of a camera. `data_url` is None if the frame cannot be decoded."""

    caption: str
    data_url: str | None


@dataclass(frozen=True)
class EpisodeSection:
    """The images and plots of one episode."""

    # By camera key.
    thumbnails: dict[str, list[Thumbnail]]
    panels: list[Panel]
    omitted_panel_count: int


class _JointSeries(NamedTuple):
    """The data of one plot, which has a state column, an action column or both."""

    name: str
    title: str
    state: Floats | None
    action: Floats | None


def build_episode_section(job: EpisodeSectionJob) -> EpisodeSection:
    """Render the section of one episode. If it has too many joints to plot, those with findings come first."""
    cameras = list(job.dataset.spec.cameras)[:MAX_CAMERA_COUNT]
    thumbnails = {camera: _build_thumbnails(job, camera) for camera in cameras}

    all_series = _read_joint_series(job.dataset, job.episode_index)
    motion_findings = [
        finding for finding in job.findings if finding.time_s is not None and finding.feature in (STATE, ACTION)
    ]
    highlights_s = [
        [_get_time_range_s(finding) for finding in motion_findings if finding.check == "idle" or name in finding.joints]
        for name in (series.name for series in all_series)
    ]
    highlighted_first = sorted(range(len(all_series)), key=lambda index: not highlights_s[index])
    panels = []
    for index in sorted(highlighted_first[:MAX_PANEL_COUNT]):
        series = all_series[index]
        joints = job.baseline.joints.get(ACTION if series.state is None else STATE)
        min_y_range = joints.scale[joints.names.index(series.name)] / 2 if joints else 0
        svg = plot_joint(series.state, series.action, job.dataset.spec.fps, highlights_s[index], min_y_range)
        panels.append(Panel(series.title, svg))
    return EpisodeSection(thumbnails, panels, len(all_series) - len(panels))


def _get_time_range_s(finding: Finding) -> tuple[float, float]:
    return finding.time_s or 0, finding.end_s or finding.time_s or 0


def _build_thumbnails(job: EpisodeSectionJob, camera: str) -> list[Thumbnail]:
    """Return the first, middle and last frame of `camera`, and the middle frame of its most severe finding."""
    fps, last_row = job.dataset.spec.fps, max(job.dataset.entries[job.episode_index].length - 1, 0)
    rows_by_label = {"start": 0, "middle": last_row // 2, "end": last_row}
    for finding in job.findings:
        if finding.feature == camera and finding.end_s is not None:
            middle_s = sum(_get_time_range_s(finding)) / 2
            rows_by_label[finding.check.replace("_", " ")] = min(round(middle_s * fps), last_row)
            break
    clip = job.dataset.get_clip(job.episode_index, camera)
    return [
        Thumbnail(f"{label}, {row / fps:.1f} s", _encode_thumbnail(clip, row)) for label, row in rows_by_label.items()
    ]


def _encode_thumbnail(clip: FileClip, row: int) -> str | None:
    """Return frame `row` of `clip` as a JPEG data URL, or None if it cannot be decoded."""
    single_frame = clip.slice_rows(row, row + 1)
    with suppress(CorruptDatasetError):
        if clip.shape.depth:
            gain = 255 / MAX_DISPLAYED_DEPTH_M
            gray_images = (cv2.convertScaleAbs(depth_m, alpha=gain) for depth_m in single_frame.depth_frames())
            bgr_images = [cv2.applyColorMap(gray, cv2.COLORMAP_TURBO) for gray in gray_images]
        else:
            bgr_images = [cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR) for rgb in single_frame.rgb_frames()]
        for bgr in bgr_images:
            scale = min(THUMBNAIL_SIZE_PX / max(bgr.shape), 1)
            size = [max(round(side * scale), 1) for side in (bgr.shape[1], bgr.shape[0])]
            resized = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
            jpeg = cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
            return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()
    return None


def _read_joint_series(dataset: Dataset, episode_index: int) -> list[_JointSeries]:
    """Return one series per plot. Matching state and action columns share a plot only if their units agree."""
    try:
        stored = dataset.read_stored_rows(episode_index)
    except CorruptDatasetError:
        return []

    def list_columns(key: str) -> list[tuple[str, Floats]]:
        if key not in stored:
            return []
        columns = stored[key].reshape(len(stored[key]), -1).T.astype(float)
        return list(zip(get_column_names(dataset, key), columns, strict=False))

    states, actions = list_columns(STATE), list_columns(ACTION)
    action_by_state = dict(match_columns([name for name, _ in states], [name for name, _ in actions]))
    unpaired_actions = dict(enumerate(actions))
    all_series = []
    for state_column, (name, state) in enumerate(states):
        action_column = action_by_state.get(state_column, -1)
        if action_column in unpaired_actions and _have_same_unit(state, actions[action_column][1]):
            action_name, action = unpaired_actions.pop(action_column)
            all_series.append(
                _JointSeries(name, name if action_name == name else f"{name} / {action_name}", state, action)
            )
        else:
            all_series.append(_JointSeries(name, f"{name} (state)", state, None))
    return all_series + [
        _JointSeries(name, f"{name} (action)", None, action) for name, action in unpaired_actions.values()
    ]


def _have_same_unit(state: Floats, action: Floats) -> bool:
    """Compare the 90th percentiles of the absolute values. The offset makes two columns near zero agree."""
    magnitudes = [
        np.quantile(np.abs(np.nan_to_num(values, posinf=0, neginf=0)), 0.9) + 0.01 for values in (state, action)
    ]
    return bool(max(magnitudes) < MIN_UNIT_RATIO * min(magnitudes))
