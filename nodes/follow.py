"""The `follow` node: exports finished takes during recording. It subscribes to marks and reads the rest from disk."""

import time
from collections.abc import Iterator
from pathlib import Path

from rclpy.serialization import deserialize_message
from std_msgs.msg import String

from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.incremental import is_take_on_disk, set_idle_priority, update_dataset
from clapboard.export.worker_preload import preload_export_workers
from clapboard.messages.protocol.marks import parse_marks
from clapboard.messages.protocol.topics import MARKS_TOPIC, RECORDER_STATUS_TOPIC
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.nodes.support.subscriptions import SubscriptionManager
from clapboard.recording.discovery import METADATA_FILE_NAME

POLL_INTERVAL_S = 0.1


def run_incremental_export(runtime: NodeRuntime) -> None:
    """Update the dataset `out` from the recording `folder` after each stop or discard mark, and at shutdown."""
    recording_directory = Path(runtime.require_parameter("folder"))
    dataset_directory = Path(runtime.require_parameter("out"))
    subscriptions = SubscriptionManager(runtime.node, [MARKS_TOPIC], known_types={MARKS_TOPIC: "std_msgs/msg/String"})
    set_idle_priority()
    # The receive time of the latest stop or discard mark that the dataset does not reflect yet.
    pending_mark_ns: int | None = None
    is_take_open = False
    for _ in runtime.iter_ticks(POLL_INTERVAL_S):
        for receive_ns, event in _iter_mark_events(subscriptions):
            if event == "start":
                is_take_open = True
                preload_export_workers()
            elif event in ("stop", "discard"):
                is_take_open, pending_mark_ns = False, receive_ns
        if pending_mark_ns is not None and is_take_on_disk(recording_directory, pending_mark_ns):
            pending_mark_ns = None
            _try_update_dataset(runtime, recording_directory, dataset_directory)
            # This export used up the workers that were preloaded for the open take.
            if is_take_open:
                preload_export_workers()
    _wait_for_recorder_exit(runtime, recording_directory)
    # An error here propagates, so that it sets the exit status.
    runtime.log.info(update_dataset(recording_directory, dataset_directory))


def _iter_mark_events(subscriptions: SubscriptionManager) -> Iterator[tuple[int, str]]:
    """Yield (receive_ns, event) for each valid mark that was received since the previous call."""
    for _, messages in subscriptions.take_messages():
        for payload, receive_ns, *_ in messages:
            marks, _warnings = parse_marks([(receive_ns, deserialize_message(payload, String).data)])
            yield from ((receive_ns, mark.event) for mark in marks)


def _try_update_dataset(runtime: NodeRuntime, recording_directory: Path, dataset_directory: Path) -> None:
    """Update the dataset, and log any error so that recording continues."""
    try:
        runtime.log.info(update_dataset(recording_directory, dataset_directory))
    except NothingToExportError as error:
        runtime.log.warning(str(error))
    except (ClapboardError, OSError) as error:
        runtime.log.error(f"The incremental export failed, which does not affect the recording. {error}")


def _wait_for_recorder_exit(runtime: NodeRuntime, recording_directory: Path) -> None:
    """`ros2 launch` stops all nodes at once, so wait until the recorder has closed the recording or has died."""
    status_topic = runtime.node.resolve_topic_name(RECORDER_STATUS_TOPIC)
    while not (recording_directory / METADATA_FILE_NAME).exists() and runtime.node.count_publishers(status_topic):
        time.sleep(POLL_INTERVAL_S)


def main() -> None:
    run_node("follow", run_incremental_export)


if __name__ == "__main__":
    main()
