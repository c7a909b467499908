"""A recording's streams on one clock, from which the rows and gaps of any interval are computed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import overload

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Floats, Ints
from clapboard.common.names import STATE
from clapboard.errors import ClapboardError, format_choices
from clapboard.recording.reader import Recording
from clapboard.rig.calibration import Latency
from clapboard.rig.model import Rig
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.clock_warnings import find_step_gaps, format_restart_warning
from clapboard.timeline.clocks.decision import ClockDecision
from clapboard.timeline.clocks.hypotheses import MIN_SHIFT_DIFFERENCE_NS, ClockAmbiguity
from clapboard.timeline.clocks.model import ClockModel, format_duration
from clapboard.timeline.clocks.timebase import Timebase
from clapboard.timeline.corruption import compute_extent_ns, find_corruption_gaps
from clapboard.timeline.gaps import (
    find_conflict_gaps,
    find_dropouts,
    find_frame_loss,
    find_freezes,
    find_repeated_frame_runs,
)
from clapboard.timeline.image_age import estimate_image_age_ms
from clapboard.timeline.latency.latency_warnings import format_latency_warnings
from clapboard.timeline.poses.rows import BranchSelector, RotationReferences, link_deltas
from clapboard.timeline.row_times import compute_row_times
from clapboard.timeline.rows import Gap, Provenance, Rows
from clapboard.timeline.tracks import CameraTrack, Series, find_control_series
from clapboard.timeline.values.features import list_feature_names, sample_feature_rows
from clapboard.timeline.values.resample import find_nearest, resample_feature

# Streams normally start and end within this time of each other. One that ends earlier has a dropout.
MAX_STREAM_SKEW_NS = NS_PER_S


@dataclass(frozen=True)
class Timeline:
    """The rig's features with corrected capture times. Create one with `build_timeline`.

    All times are integer nanoseconds on the clock that `timebase` defines.
    """

    rig: Rig
    recording: Recording
    timebase: Timebase
    # Keyed by feature, in the rig's order.
    cameras: dict[str, CameraTrack]
    numeric: dict[str, tuple[Series, ...]]
    # From reading the recording. `warnings` includes them.
    build_warnings: tuple[str, ...] = ()
    # The argument of the last `with_latencies` call.
    latencies: Mapping[str, Latency] = field(default_factory=dict)
    # The quaternion whose branch each rotation of an episode starts on. The default is this recording's first.
    rotation_references: RotationReferences = field(default_factory=dict)
    # By camera feature, the time from an exposure to the row that shows it. It is empty with `exposure` timing.
    image_ages_ms: Mapping[str, float] = field(default_factory=dict)
    clock_decision: ClockDecision = field(default_factory=ClockDecision)

    @property
    def lead_camera(self) -> CameraTrack | None:
        """The rig's first camera, which sets the row times and frame numbers. None if the rig has no camera."""
        return next(iter(self.cameras.values()), None)

    @property
    def tracks(self) -> list[CameraTrack | Series]:
        """All camera tracks, followed by all numeric series. A pose is represented by its inputs."""
        return [*self.cameras.values(), *self._input_series]

    @property
    def clocks(self) -> dict[str, ClockModel]:
        """The clock model of each topic, keyed as in the rig. A topic with several series gives its first one's."""
        return {track.topic: track.clock for track in reversed(self.tracks)}

    @property
    def warnings(self) -> tuple[str, ...]:
        """Distinct sentences that tell the user what was corrected, excluded or ambiguous."""
        warnings = [*self.timebase.warnings, *(track.clock.describe_correction() for track in self.tracks)]
        warnings += self.build_warnings
        warnings += map(format_restart_warning, self.cameras.values())
        warnings += [ambiguity.format_undecided() for ambiguity in self.find_undecided_clocks(MIN_SHIFT_DIFFERENCE_NS)]
        warnings += [text for item in self.latencies.items() for text in format_latency_warnings(*item)]
        warnings += self._format_late_start_warnings()
        return tuple(dict.fromkeys(filter(None, warnings)))

    @property
    def start_ns(self) -> int:
        """The first time at which every stream has a value."""
        return self._bounds_ns[0]

    @property
    def end_ns(self) -> int:
        """The last time at which every stream has a value. A stream that ends much earlier has a gap instead."""
        return self._bounds_ns[1]

    def find_undecided_clocks(self, tolerance_ns: float | None = None) -> list[ClockAmbiguity]:
        """Return the clocks whose remaining hypotheses differ by more than `tolerance_ns`, by default one row."""
        tolerance_ns = tolerance_ns or NS_PER_S / self.rig.fps
        sources = {track.topic: self._get_latency_source(track, tolerance_ns) for track in self.cameras.values()}
        return self.clock_decision.find_undecided(tolerance_ns, self.clocks, sources)

    def require_decided_clocks(self) -> None:
        """Raise ClapboardError if an undecided clock could change the rows. Apply the latencies first."""
        if undecided := self.find_undecided_clocks():
            causes = " ".join(f"{ambiguity.describe_delay()}." for ambiguity in undecided)
            raise ClapboardError(
                f"{self.recording.path} cannot be aligned to within a row. {causes} Neither the lag from the commands "
                "to the state nor that from the state to the images decides which.",
                " ".join(ambiguity.format_advice() for ambiguity in undecided) + " Then export with --rig.",
            )

    def _get_latency_source(self, track: CameraTrack, tolerance_ns: float) -> str:
        """Return the `Latency.source` of `track`. A pooled latency that its own images confirm counts as measured."""
        if track.camera.latency_ms is not None:
            return "rig"
        if (latency := self.latencies.get(track.feature)) is None:
            return "none"
        is_confirmed = self.clock_decision.confirms_latency(track.topic, latency.latency_ms, tolerance_ns / NS_PER_MS)
        return "measured" if latency.source == "pooled" and is_confirmed else latency.source

    def get_series(self, feature: str) -> list[Series]:
        """Return the full-rate series of the numeric `feature`, or the state's if it has only `next_state` parts."""
        if feature not in self.numeric and self.rig.uses_next_state(feature):
            feature = STATE
        if feature not in self.numeric:
            raise ClapboardError(
                f"'{feature}' is not a numeric feature.", advice=format_choices(feature, self.numeric, "features")
            )
        return list(self.numeric[feature])

    def get_column_names(self, feature: str) -> tuple[str, ...]:
        """Return the names of the numeric `feature`'s columns in the result of `build_rows`."""
        self.get_series(feature)  # Raises if it is not numeric.
        return tuple(name for names in list_feature_names(self.rig, self.numeric, feature) for name in names)

    def sample_feature(self, feature: str, times_ns: Ints) -> Floats:
        """Return the [time, column] values of `get_series(feature)` at the instants `times_ns`."""
        return resample_feature(self.get_series(feature), np.asarray(times_ns, dtype=np.int64))

    @overload
    def map_receive_times(self, receive_ns: int) -> int: ...
    @overload
    def map_receive_times(self, receive_ns: Ints) -> Ints: ...
    def map_receive_times(self, receive_ns: int | Ints) -> int | Ints:
        """Return readings of the recorder's clock, such as the times of marks, as timeline times.

        Pass related readings together and in the order of reading, so that a backward clock step can be resolved.
        """
        mapped_ns = self.timebase.map_receive_times(np.atleast_1d(np.asarray(receive_ns, dtype=np.int64)))
        return mapped_ns if np.ndim(receive_ns) else int(mapped_ns[0])

    def get_frame_time_ns(self, frame_index: int) -> int:
        """Return the row time of the lead camera's frame `frame_index`. A corrupt frame's is interpolated."""
        lead = self.lead_camera
        if lead is None or not len(lead.frame_indexes):
            raise ClapboardError(
                "Frame numbers count the first camera's images, and there are none.", advice="Give seconds."
            )
        frame_count = len(lead.stream.times)
        if not 0 <= frame_index < frame_count:
            raise ClapboardError(f"There is no frame {frame_index}: {lead.topic} has frames 0 to {frame_count - 1}.")
        if frame_index < len(lead.frame_indexes) and lead.frame_indexes[frame_index] == frame_index:
            return int(lead.capture_ns[frame_index]) + self._get_age_ns(lead)
        order = np.argsort(lead.frame_indexes)
        origin_ns = int(lead.capture_ns[0])
        elapsed_ns = np.interp(frame_index, lead.frame_indexes[order], lead.capture_ns[order] - origin_ns)
        return origin_ns + round(float(elapsed_ns)) + self._get_age_ns(lead)

    def with_latencies(self, latencies: Mapping[str, Latency]) -> "Timeline":
        """Return a copy that uses `latencies`, keyed by camera feature, instead of any previous ones.

        A camera with `latency_ms` in the rig keeps that value. Any other camera without an entry gets 0.
        """
        cameras = dict(self.cameras)
        for feature, track in self.cameras.items():
            if track.camera.latency_ms is None:
                latency = latencies.get(feature) or Latency(latency_ms=0)
                changes_ns = tuple((new.start_ns, round(new.latency_ms * NS_PER_MS)) for new in latency.changes or ())
                latency_ns = round(latency.latency_ms * NS_PER_MS)
                cameras[feature] = replace(track, latency_ns=latency_ns, latency_changes_ns=changes_ns)
        return replace(self, cameras=cameras, latencies=dict(latencies))

    def with_timing(self, image_timing: ImageTiming) -> "Timeline":
        """Return a copy whose rows, gaps and bounds have `image_timing`. Apply the latencies first.

        The tracks keep their exposure times.
        """
        ages_ms = {}
        if image_timing.timing == "arrival":
            for feature, track in self.cameras.items():
                # Without valid receive times, the timestamps are the best estimate of the arrivals.
                arrival_ns = track.arrival_ns if track.clock.has_valid_arrivals else track.fitted_ns
                age_ms = image_timing.image_ages_ms.get(feature)
                ages_ms[feature] = estimate_image_age_ms(track.capture_ns, arrival_ns) if age_ms is None else age_ms
        return replace(self, image_ages_ms=ages_ms)

    def exclude_frames(self, corrupt_frames: Mapping[str, Collection[int]]) -> "Timeline":
        """Return a copy in which the frame indexes in `corrupt_frames`, keyed by camera feature, count as lost."""
        cameras = dict(self.cameras)
        for feature, track in self.cameras.items():
            if frame_indexes := corrupt_frames.get(feature):
                # Workers report only which frames failed. This finds out whether a CRC is the cause.
                self.recording.get_topic(track.topic).verify_messages(np.array(sorted(frame_indexes)))
                cameras[feature] = track.exclude_frames(np.isin(track.frame_indexes, list(frame_indexes)))
        return replace(self, cameras=cameras)

    def build_rows(self, start_ns: int, end_ns: int, fps: float) -> Rows:
        """Return the aligned rows of [start_ns, end_ns] at `fps`. Rows within a gap are included; see `find_gaps`."""
        for track in self.cameras.values():
            if not len(track.frame_indexes):
                raise ClapboardError(
                    f"{track.topic} has no usable image.", advice=f"Remove '{track.feature}' from the rig."
                )
        lead, control = self.lead_camera, find_control_series(self.numeric)
        lead_ns = lead.capture_ns + self._get_age_ns(lead) if lead else None
        control_ns = control.capture_ns if control else None
        time_ns, is_adjusted = compute_row_times(lead_ns, control_ns, start_ns, end_ns, fps)
        numeric = link_deltas(BranchSelector(self.rotation_references).select_branches(self.numeric, int(time_ns[0])))
        values, frames, provenances = {}, {}, []
        for feature in self.rig.features:
            if feature in self.cameras:
                track = self.cameras[feature]
                nearest = find_nearest(track.capture_ns, time_ns - self._get_age_ns(track))
                frames[feature] = track.frame_indexes[nearest]
                indexes = track.stream.times.message_index[frames[feature]]
                provenances.append(Provenance(feature, track.topic, indexes, indexes, track.capture_ns[nearest]))
                continue
            feature_values, feature_provenances = sample_feature_rows(self.rig, numeric, feature, time_ns, fps)
            values[feature] = feature_values.astype(np.float32)
            provenances += feature_provenances
        return Rows(time_ns, values, frames, is_adjusted, tuple(provenances))

    def find_gaps(self, start_ns: int, end_ns: int) -> list[Gap]:
        """Return the gaps within [start_ns, end_ns], sorted by start time. Gaps of different streams can overlap."""
        gaps = []
        for track in self.tracks:
            age_ns = self._get_age_ns(track)
            for gap in self._iter_track_gaps(track, start_ns - age_ns, end_ns - age_ns):
                gaps.append(replace(gap, start_ns=gap.start_ns + age_ns, end_ns=gap.end_ns + age_ns))
        return sorted(dict.fromkeys(gaps), key=lambda gap: gap.start_ns)

    def _iter_track_gaps(self, track: CameraTrack | Series, start_ns: int, end_ns: int) -> Iterator[Gap]:
        """Yield the gaps of `track` within [start_ns, end_ns], all in its capture times."""
        yield from find_dropouts(track, start_ns, end_ns)
        yield from find_step_gaps(track, self.timebase, start_ns, end_ns)
        if isinstance(track, Series):
            yield from find_conflict_gaps(track, start_ns, end_ns)
        yield from find_corruption_gaps(track, self.recording, self.timebase, start_ns, end_ns)
        if isinstance(track, CameraTrack):
            state = self.numeric.get(STATE) or self._all_series
            yield from find_freezes(track, self._repeated_frame_runs[track.feature], state, start_ns, end_ns)
            yield from find_frame_loss(track, start_ns, end_ns, self.rig.gaps.lost_fraction)

    def _get_age_ns(self, track: CameraTrack | Series) -> int:
        """Return the time from a capture of `track` to the row that shows it. It is 0 for a numeric series."""
        return round(self.image_ages_ms.get(track.feature, 0) * NS_PER_MS)

    @property
    def _all_series(self) -> list[Series]:
        return [series for feature_series in self.numeric.values() for series in feature_series]

    @property
    def _input_series(self) -> list[Series]:
        return [input_series for series in self._all_series for input_series in series.inputs]

    @cached_property
    def _repeated_frame_runs(self) -> dict[str, Ints]:
        return {feature: find_repeated_frame_runs(track) for feature, track in self.cameras.items()}

    @cached_property
    def _bounds_ns(self) -> tuple[int, int]:
        """(start_ns, end_ns). Tracks without samples are ignored."""
        tracks = [track for track in self.tracks if len(track.capture_ns)]
        if not tracks:
            return self.map_receive_times(self.recording.start_ns), self.map_receive_times(self.recording.end_ns)
        first_times_ns, required_times_ns, all_last_times_ns, last_times_ns = [], [], [], []
        for track in tracks:
            extent_ns = compute_extent_ns(track, self.recording, self.timebase)
            first_ns, last_ns = (time_ns + self._get_age_ns(track) for time_ns in extent_ns)
            first_times_ns.append(first_ns)
            all_last_times_ns.append(last_ns)
            if isinstance(track, CameraTrack) or not track.has_initial_value:
                required_times_ns.append(first_ns)
            if isinstance(track, CameraTrack) or track.source.on_silence == "gap":
                last_times_ns.append(last_ns)
        start_ns, latest_ns = (
            max(required_times_ns, default=min(first_times_ns)),
            max(last_times_ns or all_last_times_ns),
        )
        end_ns = min((ns for ns in last_times_ns if latest_ns - ns <= MAX_STREAM_SKEW_NS), default=latest_ns)
        if end_ns < start_ns:  # The streams do not overlap, as when each has a single image.
            start_ns = end_ns = int(tracks[0].capture_ns[0]) + self._get_age_ns(tracks[0])
        return start_ns, end_ns

    def _format_late_start_warnings(self) -> list[str]:
        """Name each stream that delays `start_ns` by more than MAX_STREAM_SKEW_NS."""
        tracks = [track for track in self.tracks if len(track.capture_ns)]
        if not tracks:
            return []
        delay_ns = self.start_ns - min(int(track.capture_ns[0]) for track in tracks)
        return [
            f"{track.topic} begins {format_duration(delay_ns)} after the first stream."
            for track in tracks
            if track.capture_ns[0] + self._get_age_ns(track) == self.start_ns and delay_ns > MAX_STREAM_SKEW_NS
        ]
