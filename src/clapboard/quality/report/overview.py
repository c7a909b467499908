"""The parts of the report that describe the whole dataset: value distributions and time alignment."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from clapboard.common.arrays import NS_PER_MS, Floats
from clapboard.dataset.arrow import convert_to_numpy
from clapboard.dataset.lerobot.layout import get_camera_name
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.sidecar.model import ROWS_FILE, Sidecar
from clapboard.dataset.sidecar.table_reader import TableReader
from clapboard.errors import ClapboardError
from clapboard.quality.checks.runner import CheckResult
from clapboard.quality.checks.sampling import sample_evenly
from clapboard.quality.checks.tables.rows import get_column_names
from clapboard.quality.report.plots import Panel, plot_distribution, plot_lags, plot_motion
from clapboard.timeline.latency.plot import select_motion_curves
from clapboard.timeline.latency.result import LagEstimate

# These limits keep the report's size and rendering time independent of the dataset.
MAX_SAMPLED_EPISODE_COUNT = 200
MAX_SAMPLED_ROWS_PER_EPISODE = 500
MAX_PANEL_COUNT = 96
MAX_LAG_POINT_COUNT = 300
LATENCY_SOURCE_LABELS = {
    "rig": "set in the rig",
    "measured": "measured",
    "pooled": "pooled over recordings",
    "calibration": "from the calibration",
    "none": "unknown, assumed zero",
}


@dataclass(frozen=True)
class PanelGroup:
    """The plots under one heading."""

    title: str
    panels: list[Panel]
    omitted_panel_count: int = 0


@dataclass(frozen=True)
class AlignmentRow:
    """The formatted cells of one feature in the alignment table. A cell that does not apply is empty."""

    feature: str
    latency: str
    latency_source: str
    # Absolute time between a row and its sample.
    median_age: str
    q99_age: str


def build_distribution_groups(result: CheckResult, dataset: Dataset) -> list[PanelGroup]:
    """Plot the episode durations and each named column. Quantiles use all training rows, and histograms a sample."""
    groups = []
    if len(dataset) > 1:
        durations_s = np.array([entry.length for entry in dataset.entries]) / dataset.spec.fps
        panel = _build_distribution_panel("duration, s", durations_s, *np.quantile(durations_s, [0.01, 0.99]))
        groups.append(PanelGroup("Episodes", [panel]))
    keys = [key for key, column in dataset.spec.columns.items() if column.names and key in result.training_stats]
    samples_by_key = defaultdict(list)
    for index in sample_evenly(sorted(result.valid_episodes - result.held_out), MAX_SAMPLED_EPISODE_COUNT):
        values = dataset.values(index)
        for key in keys:
            stride = len(values[key]) // MAX_SAMPLED_ROWS_PER_EPISODE + 1
            samples_by_key[key].append(values[key][::stride, :MAX_PANEL_COUNT].astype(float))
    for key, samples in samples_by_key.items():
        stats, names = result.training_stats[key], get_column_names(dataset, key)
        plotted_names = names[: MAX_PANEL_COUNT // len(samples_by_key)]
        columns = zip(plotted_names, np.concatenate(samples).T, stats["q01"], stats["q99"], strict=False)
        panels = [_build_distribution_panel(*column) for column in columns]
        groups.append(PanelGroup(key, panels, len(names) - len(plotted_names)))
    return groups


def _build_distribution_panel(title: str, values: Floats, q01: float, q99: float) -> Panel:
    return Panel(title, plot_distribution(values, q01, q99), f"{q01:.3g} to {q99:.3g}")


def build_lag_groups(result: CheckResult, dataset: Dataset) -> list[PanelGroup]:
    """For each camera with a measured lag, plot its motion before and after correction, and the lag of each episode."""
    groups = []
    for camera, lags in result.camera_lags.items():
        if not lags.by_episode:
            continue
        indices = sample_evenly(list(lags.by_episode), MAX_LAG_POINT_COUNT)
        points_ms = np.array([(lag.lag_ms, lag.standard_error_ms) for lag in map(lags.by_episode.__getitem__, indices)])
        svg = plot_lags(np.array(indices), points_ms[:, 0], points_ms[:, 1], len(dataset))
        panels = [Panel("Lag in ms, by episode", svg, f"pooled: {_format_lag(lags.pooled)}")]
        title = get_camera_name(camera)
        if traced := {index: lag for index, lag in lags.by_episode.items() if lag.motion_trace}:
            index = min(traced, key=lambda index: traced[index].standard_error_ms)
            panels[:0] = _build_motion_panels(traced[index], _get_applied_latency_ms(result.sidecar, index, camera))
            title += f", in episode {dataset.entries[index].index}"
        groups.append(PanelGroup(title, panels))
    return groups


def _build_motion_panels(lag: LagEstimate, applied_latency_ms: float) -> list[Panel]:
    """Plot the motion before and after the export's correction or, if it made none, before and after removing `lag`."""
    curves = select_motion_curves(lag)
    stored_svg, stored_subtitle = plot_motion(curves, lag.lag_ms), f"lag {_format_lag(lag)}"
    if applied_latency_ms:
        recorded_lag_ms = lag.lag_ms + applied_latency_ms
        return [
            Panel("Before: as recorded", plot_motion(curves, recorded_lag_ms), f"lag {round(recorded_lag_ms)} ms"),
            Panel("After: as exported", stored_svg, stored_subtitle),
        ]
    return [
        Panel("Before: as stored", stored_svg, stored_subtitle),
        Panel("After: if the lag were removed", plot_motion(curves, 0)),
    ]


def _get_applied_latency_ms(sidecar: Sidecar | None, index: int, camera: str) -> float:
    """Return how much earlier than its timestamps the export placed `camera` in the episode `index`.

    It is 0 if that is unknown, or changed during the recording.
    """
    if sidecar is None or index >= len(sidecar.episodes):
        return 0.0
    recording = sidecar.recordings[sidecar.episodes[index].recording_index]
    latency = recording.latency.get(camera)
    if latency is None or latency.changes:
        return 0.0
    return latency.latency_ms - recording.image_age_ms.get(camera, 0.0)


def _format_lag(lag: LagEstimate) -> str:
    return f"{round(lag.lag_ms)} ± {max(round(lag.standard_error_ms), 1)} ms"


def build_alignment_rows(dataset: Dataset, sidecar: Sidecar) -> list[AlignmentRow]:
    """Return, for each feature, the latency that the export applied and the time between its samples and the rows."""
    ages_ms, rows = _read_sample_ages_ms(dataset), []
    for key in (*dataset.spec.cameras, *dataset.spec.columns):
        latency = latency_source = median_age = q99_age = ""
        if latencies := [recording.latency[key] for recording in sidecar.recordings if key in recording.latency]:
            values_ms = [entry.latency_ms for entry in latencies]
            low, high = f"{min(values_ms):.1f}", f"{max(values_ms):.1f}"
            latency = f"{low} ms" if low == high else f"{low} to {high} ms"
            latency_source = ", ".join(dict.fromkeys(LATENCY_SOURCE_LABELS[entry.source] for entry in latencies))
        if key in ages_ms:
            quantiles_ms = np.quantile(np.abs(np.concatenate(ages_ms[key])), [0.5, 0.99])
            median_age, q99_age = (f"{age_ms:.1f} ms" for age_ms in quantiles_ms)
        if latency or median_age:
            rows.append(AlignmentRow(key, latency, latency_source, median_age, q99_age))
    return rows


def _read_sample_ages_ms(dataset: Dataset) -> dict[str, list[Floats]]:
    """Return one array of ages per sampled episode, by feature key. It is empty if the rows table is unreadable."""
    ages_by_feature = defaultdict(list)
    with suppress(ClapboardError, OSError, LookupError, pa.ArrowException):
        reader = TableReader(dataset.directory, ROWS_FILE)
        for index in sample_evenly(range(len(dataset)), MAX_SAMPLED_EPISODE_COUNT):
            table = reader.read_episode(index)
            features, ages_ms = np.array(table["feature"].to_pylist()), convert_to_numpy(table["age_ns"]) / NS_PER_MS
            for key in set(features.tolist()):
                ages_by_feature[key].append(ages_ms[features == key])
    return ages_by_feature
