"""Write a simulated recording directly to disk, without ROS and faster than real time."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Floats, Ints
from clapboard.common.files.user_files import dump_yaml
from clapboard.common.names import ACTION, STATE
from clapboard.messages.protocol.marks import encode_mark
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.recording.writer import RecordingWriter
from clapboard.sim import topics
from clapboard.sim.arm import JOINTS
from clapboard.sim.render import SimCamera, View
from clapboard.sim.runner import Outcome, PlannedTake, Tick, run_scripted_takes
from clapboard.sim.scenario import Scenario, Timing, TrueTake, Truth
from clapboard.sim.world import CAMERA_HZ, CONTROL_HZ, TICK_NS, State, interpolate_state

# The reading of the simulated monotonic clock at the start of the recording.
MONOTONIC_START_NS = 1000 * NS_PER_S
EVENT_DELAY_NS = NS_PER_MS
JOINT_STATE_TYPE = "sensor_msgs/msg/JointState"

# Returns the fields of the message with a given index. It is called lazily, so images are not all held in memory.
_FieldsBuilder = Callable[[int], Mapping[str, Any]]


@dataclass(frozen=True)
class _Stream:
    """The delivered messages of one topic. The arrays have one entry per message."""

    topic: str
    type_name: str
    capture_ns: Ints
    arrival_ns: Ints
    # Starts at 1, and skips the numbers of lost messages.
    sequence_numbers: Ints
    build_fields: _FieldsBuilder


def synthesize(directory: Path, scenario: Scenario | None = None) -> Truth:
    """Write a recording of `scenario` to `directory` in the recorder's format, and return its ground truth.

    The same scenario always gives the same messages.
    """
    scenario = scenario or Scenario()
    plans = [take if isinstance(take, PlannedTake) else PlannedTake(take) for take in scenario.takes]
    ticks = list(run_scripted_takes(plans, scenario.seed, scenario.rest_s))
    truth = Truth(
        directory=Path(directory),
        rig_text=_generate_rig_text(scenario) if scenario.rig_text is None else scenario.rig_text,
        start_ns=scenario.start_ns,
        end_ns=scenario.start_ns + (len(ticks) - 1) * TICK_NS,
        takes=_find_true_takes(ticks, plans, scenario.start_ns),
        exposure_ns={},
        joints=np.array([tick.state.joints for tick in ticks]),
        commands=np.array([tick.command for tick in ticks]),
    )
    builder = _StreamBuilder(scenario, ticks, truth)
    cameras = {_get_camera_feature(view): builder.build_camera_stream(view) for view in scenario.cameras}
    streams = [
        *cameras.values(),
        builder.build_joint_stream(topics.STATE, scenario.state, truth.state_at),
        builder.build_joint_stream(topics.COMMAND, scenario.command, truth.command_at),
        builder.build_event_stream(topics.SUCCESS, "std_msgs/msg/Bool", lambda tick, _: tick.is_solved),
    ]
    if scenario.marks:
        streams.append(builder.build_event_stream(topics.MARKS, "std_msgs/msg/String", _encode_tick_mark))
    if scenario.environment_state:
        streams.append(builder.build_environment_stream())
    with RecordingWriter(directory, rig_text=truth.rig_text, calibration_text=scenario.calibration_text) as writer:
        _write_streams(writer, streams, scenario.start_ns)
    return replace(truth, exposure_ns={feature: stream.capture_ns for feature, stream in cameras.items()})


class _StreamBuilder:
    """Samples the simulation's ticks into streams, with the scenario's timing faults."""

    def __init__(self, scenario: Scenario, ticks: list[Tick], truth: Truth) -> None:
        self._scenario, self._ticks, self._truth = scenario, ticks, truth

    def build_camera_stream(self, view: View) -> _Stream:
        """Return the JPEG stream of the camera `view`, whose exposures have a random phase."""
        scenario = self._scenario
        camera = SimCamera(view, scenario.size, scenario.picture_noise, scenario.seed)
        timing = scenario.world if view == "world" else scenario.wrist
        capture_ns = self._compute_capture_times(timing.rate_hz or CAMERA_HZ, phase=self._create_rng(view).random())

        def build_body(index: int) -> Mapping[str, Any]:
            return {"format": "jpeg", "data": camera.render_jpeg(self._interpolate_state(capture_ns[index]))}

        type_name = "sensor_msgs/msg/CompressedImage"
        return self._simulate_delivery(topics.CAMERAS[view], type_name, timing, capture_ns, build_body)

    def build_joint_stream(self, topic: str, timing: Timing, sample_values: Callable[[Ints], Floats]) -> _Stream:
        """Return a JointState stream of `sample_values(capture_ns)` plus encoder noise."""
        capture_ns = self._compute_capture_times(timing.rate_hz or CONTROL_HZ)
        rng = self._create_rng(f"noise on {topic}")
        values = rng.normal(sample_values(capture_ns), self._scenario.joint_noise_rad)

        def build_body(index: int) -> Mapping[str, Any]:
            return {"name": JOINTS, "position": values[index]}

        return self._simulate_delivery(topic, JOINT_STATE_TYPE, timing, capture_ns, build_body)

    def build_environment_stream(self) -> _Stream:
        """Return the stream of cube and target positions, which has the state's timing."""
        timing = self._scenario.state
        capture_ns = self._compute_capture_times(timing.rate_hz or CONTROL_HZ)

        def build_body(index: int) -> Mapping[str, Any]:
            scene = self._interpolate_state(capture_ns[index]).scene
            return {"name": topics.ENVIRONMENT_NAMES, "position": topics.get_environment_values(scene)}

        return self._simulate_delivery(topics.ENVIRONMENT, JOINT_STATE_TYPE, timing, capture_ns, build_body)

    def build_event_stream(self, topic: str, type_name: str, get_data: Callable[[Tick, int], Any]) -> _Stream:
        """Return a stream with one headerless message for each tick at which `get_data(tick, time_ns)` is not None."""
        tick_times_ns = range(self._truth.start_ns, self._truth.end_ns + 1, TICK_NS)
        events = {
            time_ns: data
            for tick, time_ns in zip(self._ticks, tick_times_ns, strict=True)
            if (data := get_data(tick, time_ns)) is not None
        }
        capture_ns, values = np.array(list(events), np.int64), list(events.values())
        arrival_ns, sequence_numbers = capture_ns + EVENT_DELAY_NS, np.arange(len(values)) + 1
        return _Stream(topic, type_name, capture_ns, arrival_ns, sequence_numbers, lambda i: {"data": values[i]})

    def _create_rng(self, purpose: str) -> np.random.Generator:
        """Return a generator seeded by `purpose`, so that changing one stream does not change the others."""
        return np.random.default_rng([self._scenario.seed, *purpose.encode()])

    def _compute_capture_times(self, rate_hz: float, phase: float = 0.0) -> Ints:
        """Return times at `rate_hz` over the whole recording, starting `phase` periods after its start."""
        period_count = (self._truth.end_ns - self._truth.start_ns) / NS_PER_S * rate_hz
        # The epsilon includes a sample that falls exactly on the end.
        return self._truth.start_ns + _round_to_int(np.arange(phase, period_count + 1e-9) * NS_PER_S / rate_hz)

    def _interpolate_state(self, time_ns: int) -> State:
        tick_index, remainder_ns = divmod(int(time_ns) - self._truth.start_ns, TICK_NS)
        next_tick = self._ticks[min(tick_index + 1, len(self._ticks) - 1)]
        return interpolate_state(self._ticks[tick_index].state, next_tick.state, remainder_ns / TICK_NS)

    def _simulate_delivery(
        self, topic: str, type_name: str, timing: Timing, capture_ns: Ints, build_body: _FieldsBuilder
    ) -> _Stream:
        """Stamp, delay and drop the samples at `capture_ns` as `timing` specifies.

        `build_body` returns a sample's fields other than the header, given its index in `capture_ns`.
        """
        rng, sample_count = self._create_rng(topic), len(capture_ns)
        elapsed_s = (capture_ns - self._truth.start_ns) / NS_PER_S
        latency_ms = timing.latency_ms + rng.normal(0, timing.stamp_jitter_ms, sample_count)
        clock_error_ms = 1000 * timing.clock_offset_s + timing.drift_ms_per_s * elapsed_s
        stamp_ns = capture_ns + _round_to_int((latency_ms + clock_error_ms) * NS_PER_MS)
        if not timing.stamped:
            stamp_ns = np.zeros_like(stamp_ns)
        delay_ms = np.maximum(latency_ms, 0) + timing.delay_ms + rng.exponential(timing.jitter_ms, sample_count)
        # The messages of one topic arrive in order.
        arrival_ns = np.maximum.accumulate(capture_ns + _round_to_int(delay_ms * NS_PER_MS))
        is_lost = rng.random(sample_count) < timing.drop_fraction
        for start_s, end_s in timing.silences_s:
            is_lost |= (start_s <= elapsed_s) & (elapsed_s < end_s)
        delivered = np.flatnonzero(~is_lost)

        def build_fields(message_index: int) -> Mapping[str, Any]:
            sample_index = int(delivered[message_index])
            return {"header": {"stamp": stamp_ns[sample_index]}, **build_body(sample_index)}

        return _Stream(topic, type_name, capture_ns[delivered], arrival_ns[delivered], delivered + 1, build_fields)


def _write_streams(writer: RecordingWriter, streams: list[_Stream], start_ns: int) -> None:
    """Write all messages in arrival order, with a clock pair and a flush every second as the recorder does."""

    def iter_arrivals(stream_index: int) -> Iterator[tuple[int, int, int]]:
        for message_index, arrival_ns in enumerate(streams[stream_index].arrival_ns.tolist()):
            yield arrival_ns, stream_index, message_index

    topic_ids = [
        writer.add_topic(stream.topic, stream.type_name, generate_schema_text(stream.type_name)) for stream in streams
    ]
    next_flush_ns = start_ns
    for arrival_ns, stream_index, message_index in heapq.merge(*map(iter_arrivals, range(len(streams)))):
        while next_flush_ns <= arrival_ns:
            writer.write_clock_pair(MONOTONIC_START_NS + next_flush_ns - start_ns, next_flush_ns)
            writer.flush()
            next_flush_ns += NS_PER_S
        stream = streams[stream_index]
        payload = serialize_message(stream.type_name, stream.build_fields(message_index))
        sequence_number = stream.sequence_numbers[message_index]
        writer.write_message(topic_ids[stream_index], payload, arrival_ns, arrival_ns, sequence_number)


def _find_true_takes(ticks: list[Tick], plans: list[PlannedTake], start_ns: int) -> tuple[TrueTake, ...]:
    """Return the take that each of `plans` produced. The physics, and not the plan, decides success or failure."""
    starts = [(index, tick.mark) for index, tick in enumerate(ticks) if tick.mark and tick.mark.event == "start"]
    end_indexes = [index for index, tick in enumerate(ticks) if tick.is_solved is not None]
    takes = []
    for plan, (start_index, mark), end_index in zip(plans, starts, end_indexes, strict=True):
        outcome: Outcome = plan.outcome
        if outcome in ("success", "failed"):
            outcome = "success" if ticks[end_index].is_solved else "failed"
        takes.append(
            TrueTake(start_ns + start_index * TICK_NS, start_ns + end_index * TICK_NS, mark.task or "", outcome)
        )
    return tuple(takes)


def _encode_tick_mark(tick: Tick, time_ns: int) -> str | None:
    return encode_mark(replace(tick.mark, stamp_ns=time_ns)) if tick.mark else None


def _generate_rig_text(scenario: Scenario) -> str:
    features: dict[str, Any] = {_get_camera_feature(view): {"topic": topics.CAMERAS[view]} for view in scenario.cameras}
    features[STATE] = {"topic": topics.STATE, "joints": list(JOINTS)}
    if scenario.environment_state:
        features["observation.environment_state"] = {
            "topic": topics.ENVIRONMENT,
            "joints": list(topics.ENVIRONMENT_NAMES),
        }
    features[ACTION] = {"topic": topics.COMMAND, "joints": list(JOINTS)}
    return dump_yaml({"robot_type": "pushcube", "fps": CAMERA_HZ, "features": features})


def _get_camera_feature(view: View) -> str:
    return f"observation.images.{view}"


def _round_to_int(values: Floats) -> Ints:
    return np.rint(values).astype(np.int64)
