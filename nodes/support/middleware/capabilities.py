"""What the running distribution and middleware report about a message, and what replaces the rest."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Literal

import rclpy
import rclpy.subscription
from rclpy.node import Node

# In release order. Each name stands for that distribution's rclpy API.
Distribution = Literal["humble", "jazzy", "kilted", "lyrical"]
# `middleware`: the time that it reports. `arrival`: measured by a thread that waits for each message.
ReceiveTimeMethod = Literal["middleware", "arrival"]
# `lost_event` is the middleware's own total. `publish_times` infers losses from the gaps in a periodic stream.
LossMethod = Literal["sequence_numbers", "lost_event", "publish_times"]

# These have Fast DDS 2.
BEFORE_KILTED = ("humble", "jazzy")
FAST_DDS_NAMES = ("rmw_fastrtps_cpp", "rmw_fastrtps_dynamic_cpp")
# These store each message's receive time and sequence number. Cyclone DDS reports the time of the take (0 on Humble)
# and no number, and its `message_lost` event does not count what the network loses.
FULL_METADATA_NAMES = (*FAST_DDS_NAMES, "rmw_zenoh_cpp")


@dataclass(frozen=True)
class Middleware:
    """The middleware `name`, such as `rmw_cyclonedds_cpp`, as the rclpy of `distribution` exposes it."""

    name: str
    distribution: Distribution

    @property
    def receive_time_method(self) -> ReceiveTimeMethod:
        """Where receive times come from."""
        return "middleware" if self.name in FULL_METADATA_NAMES else "arrival"

    @property
    def loss_method(self) -> LossMethod:
        """How lost messages are counted. Humble's rclpy omits sequence numbers."""
        if self.name not in FULL_METADATA_NAMES:
            return "publish_times"
        return "lost_event" if self.distribution == "humble" else "sequence_numbers"

    @property
    def has_two_sequence_counters(self) -> bool:
        """Whether a publisher can switch between two DDS writers, which number their messages separately."""
        return self.name in FAST_DDS_NAMES and self.distribution == "lyrical"

    @property
    def compares_type_structure(self) -> bool:
        """Whether endpoints that both declare their type's fields match only if those agree."""
        return self.name in FAST_DDS_NAMES and self.distribution not in BEFORE_KILTED

    def build_record(self) -> dict[str, str]:
        """Return the description that a recording stores."""
        return {
            "name": self.name,
            "distribution": self.distribution,
            "receive_times": self.receive_time_method,
            "loss_counts": self.loss_method,
        }


def detect_distribution() -> Distribution:
    """Return the distribution by its API, because the ROS wheels do not set ROS_DISTRO."""
    if not hasattr(rclpy.subscription.Subscription, "CallbackType"):
        return "humble"
    if not hasattr(rclpy, "InitContextManager"):
        return "jazzy"
    has_buffers = "acceptable_buffer_backends" in inspect.signature(Node.create_subscription).parameters
    return "lyrical" if has_buffers else "kilted"


@cache
def detect_middleware() -> Middleware:
    """Return the middleware of this process. Call it after `rclpy.init`, which reports one that cannot be loaded."""
    return Middleware(rclpy.get_rmw_implementation_identifier(), detect_distribution())
