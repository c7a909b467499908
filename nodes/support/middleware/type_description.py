"""Asks a publisher's node for the definition of its message type. Nodes have offered that service since Iron."""

from typing import Any

from rclpy.node import Node

from clapboard.nodes.support.middleware.raw_subscription import NonDispatchingGroup


class TypeDescriptionRequest:
    """A request to the node of `publisher`, a TopicEndpointInfo that has a type hash. It needs no executor."""

    def __init__(self, node: Node, publisher: Any) -> None:
        # Humble has no such package.
        from type_description_interfaces.srv import GetTypeDescription

        service_name = f"{publisher.node_namespace.rstrip('/')}/{publisher.node_name}/get_type_description"
        self._client = node.create_client(GetTypeDescription, service_name, callback_group=NonDispatchingGroup())
        self._request = GetTypeDescription.Request(
            type_name=publisher.topic_type, type_hash=f"RIHS01_{get_type_hash(publisher).hex()}"
        )

    def poll_description(self) -> Any | None:
        """Return the TypeDescription if it has arrived, and otherwise send the request again and return None."""
        with self._client.handle:
            while (response := self._client.handle.take_response(self._client.srv_type.Response)[1]) is not None:
                if response.successful:
                    return response.type_description
            # A request is lost if the server has not discovered this client yet.
            if self._client.service_is_ready():
                self._client.handle.send_request(self._request)
        return None


def get_type_hash(publisher: Any) -> bytes:
    """Return the RIHS01 hash in the TopicEndpointInfo `publisher`. It is empty if either side runs Humble."""
    type_hash = getattr(publisher, "topic_type_hash", None)
    return bytes(type_hash.value) if type_hash and type_hash.version == 1 else b""
