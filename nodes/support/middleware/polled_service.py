"""A service that is polled instead of dispatched by the executor, and that can respond later.

It depends on one thing that is not public API: `Service.handle.service_take_request(request_class)` returns
`(request, header)`, where `header` is None if no request is waiting.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rclpy.node import Node
from std_srvs.srv import Trigger

from clapboard.nodes.support.middleware.raw_subscription import NonDispatchingGroup


class TriggerRequest(NamedTuple):
    """A request that waits for its response."""

    # On the client's wall clock. It orders the requests that one client sends to several services.
    send_ns: int
    # Takes `success` and `message`.
    send_response: Callable[[bool, str], None]


class PolledTriggerService:
    """The std_srvs/Trigger service `name` of `node`."""

    def __init__(self, node: Node, name: str) -> None:
        self._node = node
        self._service = node.create_service(Trigger, name, lambda *_: None, callback_group=NonDispatchingGroup())

    def take_requests(self) -> Iterator[TriggerRequest]:
        """Remove and yield each waiting request."""
        while (header := self._service.handle.service_take_request(Trigger.Request)[1]) is not None:
            yield TriggerRequest(header.source_timestamp, partial(self._send_response, header))

    def close(self) -> None:
        """Withdraw the service."""
        self._node.destroy_service(self._service)

    def _send_response(self, header: Any, success: bool, message: str) -> None:
        self._service.send_response(Trigger.Response(success=success, message=message), header)
