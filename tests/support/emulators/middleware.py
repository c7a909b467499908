"""Gives real Fast DDS messages the metadata of another middleware or distribution, as their sources define it."""

import time

from clapboard.nodes.support.middleware import capabilities
from clapboard.nodes.support.middleware.capabilities import Middleware

EMULATED_MIDDLEWARES = {
    "cyclone": Middleware("rmw_cyclonedds_cpp", "kilted"),
    "humble_cyclone": Middleware("rmw_cyclonedds_cpp", "humble"),
    "humble": Middleware("rmw_fastrtps_cpp", "humble"),
}


def emulate_middleware(name, set_attribute=setattr, clock_offset_ns=0):
    """Emulate `name`, or the real one if it is `native`. Publishers' clocks are ahead by `clock_offset_ns`."""
    from rclpy.impl.implementation_singleton import rclpy_implementation

    middleware = EMULATED_MIDDLEWARES.get(name) or capabilities.detect_middleware()
    take_real_message = rclpy_implementation.Subscription.take_message

    def take_message(handle, message_class, is_raw):
        if (entry := take_real_message(handle, message_class, is_raw)) is None:
            return None
        payload, info = entry
        info["source_timestamp"] += clock_offset_ns
        if middleware.name == "rmw_cyclonedds_cpp":
            info["received_timestamp"] = 0 if middleware.distribution == "humble" else time.time_ns()
            info["publication_sequence_number"] = None
        if middleware.distribution == "humble":
            info = {key: info[key] for key in ("source_timestamp", "received_timestamp")}
        return payload, info

    set_attribute(rclpy_implementation.Subscription, "take_message", take_message)
    set_attribute(capabilities, "detect_middleware", lambda: middleware)
