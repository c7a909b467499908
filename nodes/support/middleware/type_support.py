"""Lets rclpy subscribe to a message type whose package is not installed.

A subscription to serialized messages uses only the name and the hash of its type. So this module copies the C type
support of std_msgs/String, whose size is unbounded, and replaces those two. It relies on the layout of
`rosidl_message_type_support_t`, and on each middleware's type data starting with the namespace and the name.
"""

import ctypes
from functools import cache
from typing import Any

from rclpy.type_support import check_for_type_support
from std_msgs.msg import String

from clapboard.nodes.support.middleware import capabilities

# The indexes of the pointers in `rosidl_message_type_support_t`. Humble's ends before the hash function.
DATA_INDEX, LOOKUP_FUNCTION_INDEX, HASH_FUNCTION_INDEX = 1, 2, 3
HANDLE_POINTER_COUNT = 6
# An upper bound on the size of a middleware's type data in pointers. It has 7 or 8 on Kilted.
DATA_POINTER_COUNT = 16
RIHS01_VERSION, RIHS01_SIZE_BYTES = 1, 32

_LookupFunction = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_HashFunction = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_create_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _RenamedTypeSupport:
    """The C structures of one type. The middleware keeps pointers to them, so they must never be freed."""

    def __init__(self, type_name: str, type_hash: bytes) -> None:
        self._namespace, _, self._name = type_name.encode().rpartition(b"/")
        self._hash = ctypes.create_string_buffer(bytes([RIHS01_VERSION]) + type_hash)
        self._hash_function = _HashFunction(lambda _: ctypes.addressof(self._hash))
        self._lookup_function = _LookupFunction(self._find_middleware_handle)
        self._structures: list[Any] = []
        self._handles_by_identifier: dict[bytes, int] = {}
        check_for_type_support(String)
        self._original_address = _get_capsule_pointer(String._TYPE_SUPPORT, None)
        handle = self._copy_handle(self._original_address)
        self._original_lookup = _LookupFunction(handle[LOOKUP_FUNCTION_INDEX])
        handle[LOOKUP_FUNCTION_INDEX] = ctypes.cast(self._lookup_function, ctypes.c_void_p)
        self.capsule = _create_capsule(ctypes.addressof(handle), None, None)

    def _copy_pointers(self, address: int, pointer_count: int) -> Any:
        pointers = (ctypes.c_void_p * pointer_count)()
        ctypes.memmove(pointers, address, ctypes.sizeof(pointers))
        self._structures.append(pointers)
        return pointers

    def _copy_handle(self, address: int) -> Any:
        handle = self._copy_pointers(address, HANDLE_POINTER_COUNT)
        handle[HASH_FUNCTION_INDEX] = ctypes.cast(self._hash_function, ctypes.c_void_p)
        return handle

    def _find_middleware_handle(self, _: int, identifier_address: int) -> int | None:
        """Return the address of the renamed type support that the C string at `identifier_address` names, if any."""
        identifier = ctypes.string_at(identifier_address)
        # String's fields would contradict the publisher's. Without introspection, none are declared.
        if b"introspection" in identifier and capabilities.detect_middleware().compares_type_structure:
            return None
        if identifier not in self._handles_by_identifier:
            if not (address := self._original_lookup(self._original_address, identifier_address)):
                return None
            handle = self._copy_handle(address)
            data = self._copy_pointers(handle[DATA_INDEX], DATA_POINTER_COUNT)
            # Each kind of type support has its own separator.
            separator = b"::" if b"::" in ctypes.string_at(data[0]) else b"__"
            names = [
                ctypes.create_string_buffer(text) for text in (self._namespace.replace(b"/", separator), self._name)
            ]
            self._structures += names
            data[0], data[1] = map(ctypes.addressof, names)
            handle[DATA_INDEX] = ctypes.addressof(data)
            self._handles_by_identifier[identifier] = ctypes.addressof(handle)
        return self._handles_by_identifier[identifier]


def read_type_hash(message_class: Any) -> bytes:
    """Return the 32-byte RIHS01 hash of the installed `message_class`. Do not call it on Humble, which has none."""
    check_for_type_support(message_class)
    address = _get_capsule_pointer(type(message_class)._TYPE_SUPPORT, None)
    handle = (ctypes.c_size_t * HANDLE_POINTER_COUNT).from_address(address)
    hash_function = _HashFunction(handle[HASH_FUNCTION_INDEX])
    # The first byte is the version.
    return ctypes.string_at(hash_function(address) + 1, RIHS01_SIZE_BYTES)


@cache
def build_opaque_message_class(type_name: str, type_hash: bytes) -> Any:
    """Return a class that stands for `type_name`, with the 32-byte RIHS01 `type_hash`, in raw subscriptions only."""
    type_support = _RenamedTypeSupport(type_name, type_hash)
    # rclpy reads the type support from the metaclass. The cache keeps `owner` alive.
    attributes = {"_TYPE_SUPPORT": type_support.capsule, "owner": type_support}
    metaclass = type("OpaqueMetaclass", (type(String),), attributes)
    return metaclass(type_name.rpartition("/")[2], (), {})
