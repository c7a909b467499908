"""The measured poses of a rollout's end effectors, from the same TF, URDF and message code as a dataset's state."""

from collections.abc import Callable, Mapping

from clapboard.common.names import STATE
from clapboard.common.terminal_output import escape_control_characters
from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.nodes.aligned import AlignedIntake
from clapboard.nodes.support.runtime import NodeRuntime
from clapboard.rollout.poses.config import PoseCommand, build_measurement_source
from clapboard.timeline.poses.inputs import get_frame

MAX_RATE_HZ = 100


class PoseStateReader(AlignedIntake):
    """Passes the newest measured pose of `command` to `on_values`, with its time on the monotonic clock."""

    def __init__(
        self, runtime: NodeRuntime, command: PoseCommand, on_values: Callable[[Mapping[str, float], float], None]
    ) -> None:
        rig = runtime.rig_file.rig
        assert command.state_source and rig.policy
        self._source = build_measurement_source(command.state_source)
        self._log, self._command, self._on_values = runtime.log, command, on_values
        pose_rig = rig.model_copy(update={"features": {STATE: (self._source,)}})
        super().__init__(runtime.node, pose_rig, fps=min(rig.policy.rate_hz, MAX_RATE_HZ))

    def on_messages(self, topic: str, decoder: LiveDecoder, payloads: list[bytes], receive_ns: list[int]) -> None:
        """Queue the messages, or raise ClapboardError if their pose is in another frame than the commands."""
        expected_frame = self._command.state_frame
        frame = "" if self._source.tf else get_frame(decoder.decode_message(payloads[-1]))
        if frame and expected_frame and frame != expected_frame:
            raise ClapboardError(
                f"{topic}: its frame is '{frame}', but {self._command.effector.topic} has '{expected_frame}'."
            )
        super().on_messages(topic, decoder, payloads, receive_ns)

    def poll_messages(self) -> None:
        """Process the messages that have arrived. Invalid ones are logged and ignored."""
        try:
            rows = [row for row in self.poll() if not row.stale]
        except ClapboardError as error:
            self._log.warning(escape_control_characters(f"Ignored {error}"), throttle_duration_sec=5)
            return
        keys = self._command.effector.pose_keys
        # A message with only an orientation has fewer values.
        if rows and len(values := rows[-1].values[STATE].tolist()) == len(keys):
            self._on_values(dict(zip(keys, values, strict=True)), self.compute_monotonic_time_s(rows[-1]))
