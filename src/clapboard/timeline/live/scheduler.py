"""Decide the times of live rows, and when each row is ready. All times here are on the timeline."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from clapboard.common.arrays import NS_PER_S
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS
from clapboard.timeline.live.buffers import RETENTION_NS, is_sample_final
from clapboard.timeline.live.rig_buffers import RigBuffers
from clapboard.timeline.row_times import build_uniform_grid, compute_samples_per_row
from clapboard.timeline.tracks import get_configured_latency_ns, is_action_key


class RowReference(Enum):
    """What sets the row times. As in export, the first that matches the row rate is used."""

    LEAD_CAMERA = auto()
    CONTROL_SERIES = auto()
    UNIFORM_GRID = auto()


class ReadyRow(NamedTuple):
    """A row that can be built now, because each observation has either its final sample or has timed out."""

    time_ns: int
    timed_out_topics: list[str]


class _MissingSample(NamedTuple):
    """An observation whose next message a row needs. The row waits until `timeout_ns` after its own time."""

    topic: str
    timeout_ns: int


class RowScheduler:
    """Releases each row time once, in order, as soon as the samples in `buffers` determine the row."""

    def __init__(self, buffers: RigBuffers, fps: float) -> None:
        self._buffers, self._fps = buffers, fps
        self._reference = RowReference.UNIFORM_GRID
        self._samples_per_row = 0
        self._last_row_ns = 0
        # The time of the first row that is not ready yet, if it is known.
        self._next_row_ns: int | None = None

    def select_reference(self) -> None:
        """Choose what sets the row times, from the streams' current rates. Call it after each clock fit."""
        lead, control = self._buffers.lead_camera, self._buffers.find_control_series()
        if lead and (samples_per_row := compute_samples_per_row(lead.get_frame_times().capture_ns, self._fps)):
            self._reference, self._samples_per_row = RowReference.LEAD_CAMERA, samples_per_row
        elif control and compute_samples_per_row(control.capture_ns, self._fps) == 1:
            self._reference, self._samples_per_row = RowReference.CONTROL_SERIES, 1
        else:
            self._reference, self._samples_per_row = RowReference.UNIFORM_GRID, 0

    def are_cameras_ready(self, now_ns: int) -> bool:
        """Return False if the next row is certainly still waiting for a frame. Numeric sources are not examined."""
        if any(len(camera.times) and not camera.is_fitted for camera in self._buffers.cameras.values()):
            return True
        row_ns = self._next_row_ns
        if row_ns is None and self._reference is RowReference.LEAD_CAMERA:
            if not (row_times_ns := self._list_row_times(now_ns)):
                return False
            row_ns = row_times_ns[0]
        elif row_ns is None:
            # Rows are at least half a period apart, so this is the earliest possible time of the next one.
            row_ns = self._last_row_ns + round(NS_PER_S / self._fps / 2)
        return all(now_ns - row_ns > frame.timeout_ns for frame in self._iter_missing_frames(row_ns))

    def take_ready_rows(self, now_ns: int) -> list[ReadyRow]:
        """Return the rows that have become ready by `now_ns`, oldest first. Each row is returned only once."""
        rows = []
        self._next_row_ns = None
        for row_ns in self._list_row_times(now_ns):
            missing_samples = [*self._iter_missing_frames(row_ns), *self._iter_missing_values(row_ns)]
            if any(now_ns - row_ns <= sample.timeout_ns for sample in missing_samples):
                self._next_row_ns = row_ns
                break
            rows.append(ReadyRow(row_ns, [sample.topic for sample in missing_samples]))
            self._last_row_ns = row_ns
        return rows

    def _list_row_times(self, now_ns: int) -> list[int]:
        """Return the times of the rows after the last released one, as far as the buffered samples define them."""
        if self._last_row_ns > now_ns + MAX_DELIVERY_DELAY_NS:
            # The last row came from a clock that was ahead and has since been corrected.
            self._last_row_ns = now_ns
        previous_ns = max(self._last_row_ns, now_ns - RETENTION_NS)
        if self._reference is RowReference.UNIFORM_GRID:
            start_ns = max(previous_ns + 1, self._find_oldest_arrival_ns(default_ns=now_ns))
            return list(build_uniform_grid(start_ns, now_ns, self._fps).tolist())
        if self._reference is RowReference.LEAD_CAMERA and (lead := self._buffers.lead_camera):
            sample_ns = lead.get_frame_times().capture_ns
        elif control := self._buffers.find_control_series():
            sample_ns = control.capture_ns
        else:
            return []
        # Take every sample that is at least one row period, less half a sample period, after the previous row.
        min_interval_ns = NS_PER_S / self._fps * (1 - 0.5 / self._samples_per_row)
        row_times_ns = []
        for time_ns in sample_ns[sample_ns > previous_ns].tolist():
            if time_ns - previous_ns >= min_interval_ns:
                row_times_ns.append(time_ns)
                previous_ns = time_ns
        return row_times_ns

    def _find_oldest_arrival_ns(self, default_ns: int) -> int:
        """Return the arrival time of the oldest buffered message, or `default_ns` if there is none."""
        return min(
            (
                int(buffer.timebase.map_receive_times(buffer.times.receive_ns[:1])[0])
                for _, buffer in self._buffers.iter_streams()
                if len(buffer.times)
            ),
            default=default_ns,
        )

    def _iter_missing_frames(self, row_ns: int) -> Iterator[_MissingSample]:
        """Yield each camera whose next frame could be nearer to `row_ns` than its latest one."""
        for camera in self._buffers.cameras.values():
            if not is_sample_final(camera.get_frame_times().capture_ns, row_ns, camera.period_ns):
                capture_to_arrival_ns = max(camera.clock.delay_ns + camera.latency_ns - camera.image_age_ns, 0)
                yield _MissingSample(camera.config.topic, camera.dropout_timeout_ns + capture_to_arrival_ns)

    def _iter_missing_values(self, row_ns: int) -> Iterator[_MissingSample]:
        """Yield each periodic numeric observation with no sample at or after `row_ns`. Actions never block a row."""
        for source in self._buffers.all_sources:
            if source.source.on_silence != "gap" or is_action_key(source.feature):
                continue
            for series in chain.from_iterable(output.inputs for output in source.get_series()):
                if len(series.capture_ns) and not is_sample_final(series.capture_ns, row_ns):
                    capture_to_arrival_ns = series.clock.delay_ns + get_configured_latency_ns(series.source)
                    yield _MissingSample(series.topic, series.dropout_timeout_ns + capture_to_arrival_ns)
