"""Build a timeline from a recording and a rig."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from clapboard.common.arrays import NS_PER_MS
from clapboard.common.names import STATE
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.streams import ImageStream
from clapboard.recording.reader import Recording
from clapboard.rig.calibration import Latency
from clapboard.rig.features import InitialCommand, Source
from clapboard.rig.model import Rig
from clapboard.timeline.clocks.decision import decide_clocks, restore_decision
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.clocks.timebase import StreamFit, fit_streams
from clapboard.timeline.poses.rows import align_quaternion_signs, link_deltas
from clapboard.timeline.poses.source_inputs import SourceInputs
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import (
    CameraTrack,
    Series,
    build_camera_timestamps,
    build_source_timestamps,
    clamp_camera_latency_ns,
    compute_capture_order,
    compute_dropout_timeout_ns,
    fix_repeated_stamps,
    get_configured_latency_ns,
)
from clapboard.timeline.values.publishers import CONFLICT_ADVICE
from clapboard.timeline.values.series_builder import SeriesContext, build_series
from clapboard.timeline.values.unsent import build_unsent_data

# A topic that has two publishers for more than this fraction of a recording is an error. A shorter conflict is a gap.
MAX_CONFLICT_FRACTION = 0.9


def build_timeline(
    recording: Recording,
    rig: Rig,
    latencies: Mapping[str, Latency] | None = None,
    corrupt_frames: Mapping[str, Collection[int]] | None = None,
    *,
    shared_clock_topics: Collection[str] | None = None,
    can_decode_images: bool = True,
) -> Timeline:
    """Read the rig's streams from `recording`, fit their clocks, and return the timeline.

    If a clock is ambiguous, lags are measured to decide it, which decodes images unless `can_decode_images` is false.
    `shared_clock_topics`, from a previous export, restores that export's decision instead.

    `latencies` applies to cameras that have no `latency_ms` in the rig. `corrupt_frames` lists frame indexes to treat
    as lost. Both are keyed by camera feature.
    """
    timeline = _build_with_clocks(recording, rig, {})
    if ambiguities := timeline.timebase.ambiguities:
        build_alternative = partial(_build_with_clocks, recording, rig)
        if shared_clock_topics is None:
            # The estimator is slow to import, and most recordings do not need it here.
            from clapboard.timeline.latency.clock_evidence import measure_clock_evidence

            decision = decide_clocks(
                ambiguities, measure_clock_evidence(timeline, build_alternative, can_decode_images)
            )
        else:
            decision = restore_decision(ambiguities, timeline.clocks, shared_clock_topics)
        timeline = replace(build_alternative(decision.clocks) if decision.clocks else timeline, clock_decision=decision)
    return timeline.with_latencies(latencies or {}).exclude_frames(corrupt_frames or {})


def _build_with_clocks(recording: Recording, rig: Rig, overrides: Mapping[int, ClockModel]) -> Timeline:
    """Return the timeline without latencies. `overrides` replace the default clock models, by stream index."""
    image_streams = {feature: recording.get_image_stream(camera.topic) for feature, camera in rig.cameras.items()}
    numeric_sources = [
        (feature, source, _read_inputs(recording, rig, source))
        # The state is first, because a command can start from it.
        for feature, sources in sorted(rig.sources.items(), key=lambda item: item[0] != STATE)
        for source in sources
    ]
    timestamps = [build_camera_timestamps(rig.cameras[key], stream.times) for key, stream in image_streams.items()]
    for feature, _, inputs in numeric_sources:
        timestamps += [build_source_timestamps(feature, inputs.source, stream.times) for stream in inputs.data.streams]
    timebase, stream_fits = fit_streams(timestamps, recording.clock_pairs, recording.sim_clock, overrides)

    # The fits are consumed in the order in which their timestamps were listed.
    fits = iter(stream_fits)
    cameras = {key: _build_camera_track(rig, key, stream, next(fits)) for key, stream in image_streams.items()}
    numeric: dict[str, tuple[Series, ...]] = dict.fromkeys(rig.sources, ())
    for feature, source, (input_source, data, build_model) in numeric_sources:
        first_column = sum(len(series.columns) for series in numeric[feature])
        topic = recording.find_topic(source.topic)
        context = SeriesContext("" if topic is None else topic.type_name, numeric.get(STATE, ()))
        source_series = [
            build_series(
                feature, input_source, data, stream, next(fits), rig.gaps, 0 if build_model else first_column, context
            )
            for stream in data.streams
        ]
        for series in source_series:
            _require_one_publisher(series)
            _require_initial_state(series, context.state)
        if build_model:
            from clapboard.timeline.poses.derivation import build_pose_series

            model = build_model(timebase.map_receive_times)
            numeric[feature] += (build_pose_series(rig, source, source_series, model, first_column),)
        else:
            numeric[feature] += tuple(map(align_quaternion_signs, source_series))
    link_deltas(numeric)  # Raises now, and not when the first rows are built.

    warnings = [warning for _, _, inputs in numeric_sources for warning in inputs.data.warnings]
    warnings += [warning for group in numeric.values() for series in group for warning in _describe_wraps(series)]
    warnings += [text for group in numeric.values() for series in group for text in _describe_unknown_initial(series)]
    for track in cameras.values():
        if track.latency_ns != get_configured_latency_ns(track.camera):
            warnings.append(
                f"latency_ms of {track.topic} would put its exposures after their arrival; "
                f"{track.latency_ns / NS_PER_MS:.1f} ms was used. It applies after the clock is corrected."
            )
    return Timeline(rig, recording, timebase, cameras, numeric, tuple(warnings))


def _require_one_publisher(series: Series) -> None:
    """Raise ClapboardError if `series` has two publishers nearly throughout, so that no take could be exported."""
    if series.conflicts:
        first_ns, last_ns = int(series.capture_ns[0]), int(series.capture_ns[-1])
        conflict_ns = sum(min(span.end_ns, last_ns) - max(span.start_ns, first_ns) for span in series.conflicts)
        if conflict_ns > MAX_CONFLICT_FRACTION * (last_ns - first_ns):
            raise ClapboardError(f"{series.topic} {series.conflicts[0].description}.", CONFLICT_ADVICE)


def _require_initial_state(series: Series, state: Sequence[Series]) -> None:
    """Raise ClapboardError if `series` has `initial: state`, and `state` lacks the position of one of its columns."""
    if series.source.initial == "state" and series.initial is None:
        state_names = [name for state_series in state for name in state_series.names]
        choices = format_choices(series.names[0], state_names, "columns")
        raise ClapboardError(
            f"{series.topic} has 'initial: state', but {STATE} has no position for each of {', '.join(series.names)}.",
            f"Give 'initial' a number, or use the state's names. {choices}",
        )


def _describe_unknown_initial(series: Series) -> list[str]:
    """Return a sentence if `initial` of `series` selects a command by a joint's position, and none matches."""
    config = series.source.initial
    if not isinstance(config, InitialCommand) or series.initial is not None:
        return []
    return [
        f"{series.topic} has no value before its first message, because '{config.joint}' of {STATE} does not start "
        f"within {config.tolerance:g} of any of the 'positions' under 'initial'."
    ]


def _describe_wraps(series: Series) -> list[str]:
    """Return a sentence for each column of `series` whose wrapping was detected and not configured."""
    if series.wrap is None or series.source.wrap is not None:
        return []
    return [
        f"'{name}' of {series.topic} wraps with a period of {period:g}, so it is interpolated along the shorter arc."
        for name, period in zip(series.names, series.wrap.tolist(), strict=True)
        if period
    ]


def _build_camera_track(rig: Rig, feature: str, stream: ImageStream, fit: StreamFit) -> CameraTrack:
    """Return the frames of `stream` in order of the capture times in `fit`, with the corrupt ones excluded."""
    camera = rig.cameras[feature]
    # This counter changes whenever the image does, so it can replace the pixels in the comparison of values.
    image_ids = np.cumsum(~stream.is_repeated, dtype=np.float64)[:, None]
    fitted_ns = fix_repeated_stamps(fit.fitted_ns, fit.arrival_ns, image_ids)
    frame_indexes = np.arange(len(fitted_ns))[compute_capture_order(fitted_ns)]
    track = CameraTrack(
        feature,
        camera,
        stream,
        fit.clock,
        frame_indexes,
        fitted_ns[frame_indexes],
        fit.arrival_ns[frame_indexes],
        dropout_timeout_ns=compute_dropout_timeout_ns(camera, rig.gaps, fitted_ns[frame_indexes]),
        corrupt_frame_ns=np.empty(0, np.int64),
        latency_ns=clamp_camera_latency_ns(camera, fit.clock),
    )
    return track.exclude_frames(stream.is_corrupt[frame_indexes])


def _read_inputs(recording: Recording, rig: Rig, source: Source) -> SourceInputs:
    """Return what `source` is computed from: a placeholder if it was never sent, its columns, or a pose's inputs."""
    if data := build_unsent_data(recording, rig, source):
        return SourceInputs(source, data)
    if not source.is_pose:
        return SourceInputs(source, recording.read_numeric_source(source))
    # SciPy is slow to import, and only poses need it.
    from clapboard.timeline.poses.recorded import read_pose_inputs

    return read_pose_inputs(recording, source)
