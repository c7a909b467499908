"""The live view: a station's cameras and console state in the browser. It subscribes only while a page polls it."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import numpy as np
import xxhash
from fastapi import APIRouter
from rclpy.node import Node

from clapboard.common.arrays import NS_PER_S
from clapboard.common.rates import compute_rate_hz
from clapboard.errors import ClapboardError
from clapboard.images.convert import convert_to_jpeg
from clapboard.images.decoding.decoder import ImageDecoder
from clapboard.images.headers import PACKET_CODECS, parse_image_header
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.protocol.recorder_status import encode_recorder_status, parse_recorder_status
from clapboard.messages.protocol.topics import RECORDER_STATUS_TOPIC
from clapboard.messages.streams import ReceivedMessage
from clapboard.nodes.support.runtime import NodeRuntime, open_node, run_node
from clapboard.nodes.support.subscriptions import PolledSubscription, SubscriptionManager
from clapboard.rig.features import Camera
from clapboard.rig.loader import RigFile, load_rig
from clapboard.rig.model import Rig
from clapboard.station.bringup import resolve_station_namespace
from clapboard.station.console.state import CONSOLE_STATE_TOPIC, encode_state, parse_state
from clapboard.station.console.stream_monitor import StreamMonitor
from clapboard.station.views.references import get_views_path
from clapboard.web.app import build_app
from clapboard.web.live_routes import LiveCameraStatus, LiveStatus, build_live_router
from clapboard.web.server import open_browser, serve_app

# The subscriptions are destroyed this long after the last request.
IDLE_TIMEOUT_S = 3.0
# Messages are also processed between requests, so that a slow page cannot make it miss the recorder's final status.
PROCESSING_PERIOD_S = 0.1
# An older image or state is not shown.
MAX_MESSAGE_AGE_NS = 2 * NS_PER_S
# One second of a camera, so that a video topic loses no packet between two requests.
QUEUE_DEPTH = 30
FREEZE_TIMEOUT_S = 1.0
FREEZE_RECORD_DTYPE = np.dtype([("receive_ns", "<i8"), ("fingerprint", "<u8")])
# At the end of a session, the server waits this long at most for an open page to learn how the recorder ended.
FINAL_POLL_TIMEOUT_S = 5.0

Status = TypeVar("Status")


class LatestMessage:
    """The last message of a topic, and the receive times of the recent ones."""

    def __init__(self, subscription: PolledSubscription) -> None:
        self.decoder = LiveDecoder(subscription.type_name, subscription.schema_text)
        self.payload = b""
        self.receive_times_ns: deque[int] = deque(maxlen=QUEUE_DEPTH)

    def on_messages(self, messages: list[ReceivedMessage]) -> None:
        """Store the last of `messages`, which must not be empty."""
        self.payload = messages[-1].payload
        self.receive_times_ns.extend(message.receive_ns for message in messages)

    @property
    def is_recent(self) -> bool:
        # The wall clock may have been set back.
        return abs(time.time_ns() - self.receive_times_ns[-1]) < MAX_MESSAGE_AGE_NS


class CameraPreview:
    """Converts one camera's messages to JPEG. Still images are decoded on request, video packets as they arrive."""

    def __init__(self, camera: Camera) -> None:
        self._camera, self._image_decoder = camera, ImageDecoder()
        self._video_jpeg: bytes | None = None
        self._monitor = StreamMonitor(FREEZE_TIMEOUT_S)
        # The (receive_ns, fingerprint) of the last image of each recent batch.
        self._records: deque[tuple[int, int]] = deque(maxlen=QUEUE_DEPTH)
        # Why the last message gave no current image.
        self.error: str | None = None

    def on_messages(self, decoder: LiveDecoder, messages: list[ReceivedMessage]) -> None:
        """Update `error`. For a video topic, decode every one of `messages`, since later packets depend on them."""
        if not decoder.is_image:
            self.error = f"{self._camera.topic} is not an image topic. Check the rig."
            return
        try:
            image = decoder.read_image(messages[-1].payload)
            is_video = parse_image_header(image).codec in PACKET_CODECS
        except ClapboardError as error:
            self.error = str(error)
            return
        self._records.append((messages[-1].receive_ns, xxhash.xxh3_64_intdigest(image.data)))
        status = self._monitor.update_status(np.array(self._records, FREEZE_RECORD_DTYPE), messages[-1].receive_ns)
        self.error = f"{self._camera.topic} is frozen: it repeats one image." if status.frozen_since_ns else None
        for message in messages if is_video else ():
            try:
                self._video_jpeg, self.error = self._convert_payload(decoder, message.payload), None
            except ClapboardError as error:
                self.error = str(error)

    def encode_jpeg(self, latest: LatestMessage) -> bytes:
        """Return the newest image, cropped and resized as export would."""
        return self._video_jpeg or self._convert_payload(latest.decoder, latest.payload)

    def _convert_payload(self, decoder: LiveDecoder, payload: bytes) -> bytes:
        return convert_to_jpeg(decoder.read_image(payload), self._camera, self._image_decoder)


class RosLiveFeed:
    """The `LiveFeed` of a ROS node. It subscribes at the first HTTP request, and is idle without any."""

    def __init__(self, node: Node, rig: Rig) -> None:
        self._node, self._rig = node, rig
        self._lock = threading.Lock()
        self._subscriptions: SubscriptionManager | None = None
        # By resolved topic name.
        self._latest_messages: dict[str, LatestMessage] = {}
        # By feature key.
        self._previews: dict[str, CameraPreview] = {}
        self._last_request_s = 0.0
        self._is_closed = False
        # Set by each status without a running recorder.
        self._recorder_end_reported = threading.Event()

    def poll_status(self) -> LiveStatus:
        """Subscribe if necessary, process the messages that have arrived, and return the station's status."""
        with self._lock:
            self._last_request_s = time.monotonic()
            errors = [f"{topic}: {error}" for topic, error in self._process_messages().errors.items()]
            status = LiveStatus(
                cameras=[self._get_camera_status(feature, camera) for feature, camera in self._rig.cameras.items()],
                console=self._read_status(CONSOLE_STATE_TOPIC, parse_state, encode_state, errors),
                recorder=self._read_status(
                    RECORDER_STATUS_TOPIC, parse_recorder_status, encode_recorder_status, errors
                ),
                errors=errors,
            )
            if not (status["recorder"] and status["recorder"]["recording"]):
                self._recorder_end_reported.set()
            return status

    def wait_for_final_poll(self) -> None:
        """If a page is open, wait until it has been told how the recorder ended, for FINAL_POLL_TIMEOUT_S at most."""
        with self._lock:
            if not self._subscriptions:
                return
            self._recorder_end_reported.clear()
        self._recorder_end_reported.wait(FINAL_POLL_TIMEOUT_S)

    def encode_latest_jpeg(self, feature: str) -> bytes:
        """Return a camera's image as of the last `poll_status`. Raises ClapboardError if there is no recent one."""
        with self._lock:
            camera = self._rig.cameras.get(feature)
            if not camera or not (latest := self._find_recent_message(camera.topic)):
                raise ClapboardError(f"{feature} has no recent image.")
            return self._previews[feature].encode_jpeg(latest)

    def close(self) -> None:
        """Unsubscribe, and reject further requests."""
        with self._lock:
            self._is_closed = True
            self._unsubscribe_all()

    def _process_messages(self) -> SubscriptionManager:
        """Update the latest messages and previews, and return the subscriptions, which are created if absent."""
        if self._is_closed:
            raise ClapboardError("The live view has ended.")
        subscriptions = self._subscriptions = self._subscriptions or self._subscribe_all()
        for subscription, messages in subscriptions.take_messages():
            topic = subscription.graph_topic
            if topic not in self._latest_messages:
                self._latest_messages[topic] = LatestMessage(subscription)
            latest = self._latest_messages[topic]
            latest.on_messages(messages)
            for feature, camera in self._rig.cameras.items():
                if subscriptions.resolve_topic(camera.topic) == topic:
                    self._previews[feature].on_messages(latest.decoder, messages)
        return subscriptions

    def _find_recent_message(self, topic: str) -> LatestMessage | None:
        latest = self._find_latest_message(topic)
        return latest if latest and latest.is_recent else None

    def _find_latest_message(self, topic: str) -> LatestMessage | None:
        return self._latest_messages.get(self._subscriptions.resolve_topic(topic)) if self._subscriptions else None

    def _read_status(
        self, topic: str, parse: Callable[[str], Status], encode: Callable[[Status], str], errors: list[str]
    ) -> dict[str, Any] | None:
        """Return the current JSON message on `topic`, or None. If it is invalid, append the reason to `errors`."""
        if not (latest := self._find_latest_message(topic)):
            return None
        try:
            status = parse(getattr(latest.decoder.decode_message(latest.payload), "data", ""))
        except ClapboardError as error:
            if latest.is_recent:
                errors.append(str(error))
            return None
        # Encoding it again fills in the keys that an older node omits.
        document: dict[str, Any] = json.loads(encode(status))
        # The final status of a recorder remains true, however old it is.
        return document if latest.is_recent or document.get("recording") is False else None

    def _get_camera_status(self, feature: str, camera: Camera) -> LiveCameraStatus:
        if not (latest := self._find_recent_message(camera.topic)):
            return LiveCameraStatus(feature=feature, error=f"No messages on {camera.topic}", image_id=None, rate_hz=0)
        return LiveCameraStatus(
            feature=feature,
            error=self._previews[feature].error,
            image_id=str(latest.receive_times_ns[-1]),
            rate_hz=compute_rate_hz(latest.receive_times_ns),
        )

    def _subscribe_all(self) -> SubscriptionManager:
        topics = [*(camera.topic for camera in self._rig.cameras.values()), CONSOLE_STATE_TOPIC, RECORDER_STATUS_TOPIC]
        subscriptions = SubscriptionManager(self._node, topics, depth=QUEUE_DEPTH)
        self._previews = {feature: CameraPreview(camera) for feature, camera in self._rig.cameras.items()}
        threading.Thread(target=self._process_until_idle, daemon=True).start()
        return subscriptions

    def _process_until_idle(self) -> None:
        while True:
            time.sleep(PROCESSING_PERIOD_S)
            with self._lock:
                if self._is_closed or time.monotonic() - self._last_request_s > IDLE_TIMEOUT_S:
                    self._unsubscribe_all()
                    return
                self._process_messages()

    def _unsubscribe_all(self) -> None:
        if self._subscriptions:
            for subscription in list(self._node.subscriptions):
                self._node.destroy_subscription(subscription)
        self._subscriptions, self._latest_messages, self._previews = None, {}, {}
        self._recorder_end_reported.set()


def _build_router(feed: RosLiveFeed, rig_file: RigFile, node: Node) -> APIRouter:
    return build_live_router(feed, rig_file.rig.cameras, get_views_path(rig_file, node.get_namespace()))


@contextmanager
def open_live_router(rig_name: str, namespace: str) -> Iterator[APIRouter]:
    """Create a ROS node in the station's namespace, and yield its live routes. For `clapboard review --live`."""
    rig_file = load_rig(rig_name)
    rig = rig_file.rig
    with (
        open_node("clapboard_review", resolve_station_namespace(rig, namespace)) as node,
        closing(RosLiveFeed(node, rig)) as feed,
    ):
        yield _build_router(feed, rig_file, node)


def serve_live_view(runtime: NodeRuntime) -> None:
    """Serve the live view and open it in a browser, until the node is stopped. For `clapboard record --view`."""
    with (
        closing(RosLiveFeed(runtime.node, runtime.rig_file.rig)) as feed,
        serve_app(build_app(live=_build_router(feed, runtime.rig_file, runtime.node))) as url,
    ):
        runtime.log.info(f"The live view is at {url}")
        open_browser(url)
        runtime.stopping.wait()
        feed.wait_for_final_poll()


def main() -> None:
    run_node("live_view", serve_live_view)


if __name__ == "__main__":
    main()
