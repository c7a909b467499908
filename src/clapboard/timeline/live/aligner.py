"""Align messages into rows as they arrive, with the clock fitting and resampling of export. It needs no ROS."""

from collections.abc import Collection, Mapping, Sequence

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.messages.deserializer import Buffer
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.rig.calibration import Latency
from clapboard.rig.model import Rig
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS
from clapboard.timeline.live.health import StreamHealth, compute_rig_health
from clapboard.timeline.live.rig_buffers import RigBuffers
from clapboard.timeline.live.rows import LiveRow, build_live_rows
from clapboard.timeline.live.scheduler import RowScheduler
from clapboard.timeline.poses.rows import RotationReferences

# The time after the first message that is needed to estimate rates and clocks.
WARM_UP_NS = 400 * NS_PER_MS
# A fit takes a few milliseconds. After REFIT_PERIOD_NS it runs in the first poll that has no row to deliver, and after
# MAX_REFIT_PERIOD_NS it runs regardless.
REFIT_PERIOD_NS = NS_PER_S
MAX_REFIT_PERIOD_NS = 1200 * NS_PER_MS
# While a row waits for a frame and none arrives, its timeout is checked at this period.
TIMEOUT_CHECK_PERIOD_NS = 50 * NS_PER_MS


class LiveAligner:
    """Produces the rows that export would, from live messages. No image is decoded.

    Pass messages to `add` and call `poll_rows` regularly. The rows do not depend on how the messages are batched.
    Unlike export, it produces no row for a lost frame of the lead camera, and no `next_state` action.
    """

    def __init__(
        self,
        rig: Rig,
        latencies: Mapping[str, Latency] | None = None,
        fps: float | None = None,
        *,
        true_stamps: Collection[str] = (),
        rotation_references: RotationReferences | None = None,
        image_timing: ImageTiming | None = None,
    ) -> None:
        """Align the features of `rig` at `fps` rows per second, which defaults to the rig's rate.

        `latencies` is keyed by camera feature, and can come from another run. `true_stamps` lists topics that are known
        to be on the shared clock. They are not corrected for as long as transport can explain their delay.
        `rotation_references` are those of a dataset, whose branches the rotations then start on. `image_timing` is
        that of a dataset too, and defaults to the rig's `timing`.
        """
        self.rig, self.fps = rig, fps or rig.fps
        self._latencies = dict(latencies or {})
        self._shared_clock_topics = true_stamps
        self._rotation_references = rotation_references or {}
        self._image_timing = image_timing or ImageTiming(rig.timing or "exposure")
        self._reset()

    def _reset(self) -> None:
        self._buffers = RigBuffers(self.rig, self._latencies, self._rotation_references, self._image_timing)
        self._scheduler = RowScheduler(self._buffers, self.fps)
        # These four are on the clock of the receive times.
        self._first_receive_ns: int | None = None
        self._last_fit_ns: int | None = None
        self._last_poll_ns = 0
        self._next_check_ns = 0

    def add(self, topic: str, decoder: LiveDecoder, payloads: Sequence[Buffer], receive_ns: Sequence[int]) -> None:
        """Queue the serialized `payloads` of `topic`, in arrival order. They are decoded when a row needs them."""
        if payloads:
            self._buffers.queue_messages(topic, decoder, payloads, receive_ns)
            self._first_receive_ns = self._first_receive_ns or receive_ns[0]

    def poll_rows(self, now_ns: int) -> list[LiveRow]:
        """Return the rows that have become ready, oldest first. `now_ns` is on the clock of the receive times."""
        if now_ns < self._last_poll_ns - MAX_DELIVERY_DELAY_NS:
            # The clock stepped backward, so the buffered times are invalid.
            self._reset()
        self._last_poll_ns = now_ns
        if self._first_receive_ns is None or now_ns - self._first_receive_ns < WARM_UP_NS:
            return []
        buffers = self._buffers
        if now_ns < self._next_check_ns and not buffers.has_pending_images:
            return []

        # Decoding numeric messages is the main cost, so it is deferred until the cameras allow a row.
        buffers.decode_camera_messages()
        is_waiting = self._is_waiting_for_frame(now_ns)
        is_refit_due = self._is_refit_due(now_ns, REFIT_PERIOD_NS if is_waiting else MAX_REFIT_PERIOD_NS)
        if is_waiting and not is_refit_due:
            self._next_check_ns = now_ns + TIMEOUT_CHECK_PERIOD_NS
            return []
        self._next_check_ns = 0

        buffers.decode_all_messages()
        has_new_stream = any(len(buffer.times) and not buffer.is_fitted for _, buffer in buffers.iter_streams())
        if is_refit_due or has_new_stream:
            self._last_fit_ns = now_ns
            buffers.refit(self._shared_clock_topics)
            self._scheduler.select_reference()
        return build_live_rows(buffers, self._scheduler.take_ready_rows(buffers.map_receive_time(now_ns)), self.fps)

    def get_column_names(self, feature: str) -> tuple[str, ...]:
        """Return the column names of the numeric `feature`. Names that the rig omits are known after a message."""
        return tuple(name for source in self._buffers.sources.get(feature, ()) for name in source.names)

    def compute_row_age_ns(self, row: LiveRow, now_ns: int) -> int:
        """Return the time from `row` to `now_ns`. If all streams arrive late, a row is old without being stale."""
        return self._buffers.map_receive_time(now_ns) - row.time_ns

    def compute_stream_health(self, now_ns: int) -> list[StreamHealth]:
        """Return the status at `now_ns` of each stream of the rig, including streams that have sent nothing."""
        self._buffers.decode_all_messages()
        return compute_rig_health(self._buffers, now_ns, self.fps)

    # Public spellings from release 0.1.0.
    rows = poll_rows
    names = get_column_names
    age_ns = compute_row_age_ns
    health = compute_stream_health

    def _is_waiting_for_frame(self, now_ns: int) -> bool:
        if self._last_fit_ns is None:
            return False
        return not self._scheduler.are_cameras_ready(self._buffers.map_receive_time(now_ns))

    def _is_refit_due(self, now_ns: int, period_ns: int) -> bool:
        return self._last_fit_ns is None or now_ns - self._last_fit_ns >= period_ns
