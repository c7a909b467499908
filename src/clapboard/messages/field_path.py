"""Paths into a message, such as `pose.position.x`, `data[0:3]`, `motors[2:8].q` or `transforms[tool0].transform`."""

import re
from collections.abc import Iterator
from typing import Any

from clapboard.common.limits import MAX_COLUMNS, MAX_NESTING, require_within_limit
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.deserializer import ArrayOffset, FieldOffset, FieldTree

# The offset of a number in a binary message, or the number itself in a JSON message.
NumericField = FieldOffset | float

# Fields that describe a message and are not signals. They are skipped when a path selects a nested message.
METADATA_FIELD_PATTERN = re.compile(r"header|layout|(time)?stamp|time_from_start|.*covariance")
# One component of a path: either `[subscript]` or `.name`.
_COMPONENT_PATTERN = re.compile(r"\[([^\[\]]+)\]|\.?([^.\[\]]+)")
_INDEX_PATTERN = re.compile(r"-?\d{1,9}", re.ASCII)
_SLICE_PATTERN = re.compile(r"(-?\d{1,9})?:(-?\d{1,9})?(?::(-?[1-9]\d{0,8})?)?", re.ASCII)
# A JSON integer has no size limit. One beyond this magnitude would overflow a float64.
_MAX_JSON_NUMBER = 1e308


class StructSlice(list[Any]):
    """A slice of an array of messages, or one field of each of them. `paths` has the full path of each element."""

    def __init__(self, nodes_by_path: dict[str, Any]) -> None:
        super().__init__(nodes_by_path.values())
        self.paths = list(nodes_by_path)


def is_array(node: Any) -> bool:
    """Return whether `node`, part of a message layout, is a numeric array or a list."""
    return isinstance(node, list | ArrayOffset)


def resolve_field_path(tree: FieldTree, path: str) -> Any:
    """Return the node of `tree` at `path`, or None if a subscript matches no element in this message.

    After a slice of messages, a field name and the rest of `path` apply to each of them, which gives a StructSlice.
    Raises ClapboardError if `path` is invalid for every message of the type.
    """
    if _COMPONENT_PATTERN.sub("", path):
        raise ClapboardError(f"'{path}' is not a field path. Write one like pose.position.x or axes[2].")
    return _resolve_components(tree, "", path)


def iter_numeric_fields(node: Any, path: str, depth: int = 0) -> Iterator[tuple[str, NumericField]]:
    """Yield (path, field) for every number at or below `node`, whose own path is `path`. Metadata is skipped."""
    # Each level of message nesting can add a list level too.
    require_within_limit(depth, 2 * MAX_NESTING, "The nesting of a message")
    if isinstance(node, FieldOffset):
        yield path, node
    elif isinstance(node, int | float):
        yield path, node if abs(node) < _MAX_JSON_NUMBER else float("nan")
    elif node is None:
        yield path, float("nan")  # JSON encoders write NaN as null.
    elif isinstance(node, dict):
        for name, child in node.items():
            if not METADATA_FIELD_PATTERN.fullmatch(name):
                yield from iter_numeric_fields(child, f"{path}.{name}" if path else name, depth + 1)
    elif isinstance(node, StructSlice):
        for element_path, element in zip(node.paths, node, strict=True):
            yield from iter_numeric_fields(element, element_path, depth + 1)
    elif is_array(node):
        require_within_limit(len(node), MAX_COLUMNS, f"The number of values in '{path}'")
        for index in range(len(node)):
            yield from iter_numeric_fields(node[index], f"{path}[{index}]", depth + 1)


def _resolve_components(node: Any, node_path: str, relative_path: str) -> Any:
    """Return the node at `relative_path` below `node`, whose own path is `node_path`. None if it is absent."""
    for match in _COMPONENT_PATTERN.finditer(relative_path):
        component, parent_path = (match[1] or match[2]).strip(), node_path + relative_path[: match.start()]
        if isinstance(node, dict):
            if component not in node:
                location = f" in '{parent_path}'" if parent_path else ""
                raise ClapboardError(
                    f"there is no field '{component}'{location}. {format_choices(component, node, 'fields')}"
                )
            node = node[component]
        elif not is_array(node):
            raise ClapboardError(
                f"'{parent_path}' is a single value, with no '{component}' inside. End the path there."
            )
        elif isinstance(node, StructSlice) and match[2] and not _INDEX_PATTERN.fullmatch(component):
            return _resolve_in_each_element(node, relative_path[match.start() :])
        elif (node := _apply_subscript(node, component, parent_path)) is None:
            return None
    return node


def _resolve_in_each_element(elements: StructSlice, relative_path: str) -> StructSlice | None:
    """Return the node at `relative_path` below each of `elements`, or None if one of them lacks it."""
    nodes_by_path = {}
    for element_path, element in zip(elements.paths, elements, strict=True):
        if (node := _resolve_components(element, element_path, relative_path)) is None:
            return None
        nodes_by_path[element_path + relative_path] = node
    return StructSlice(nodes_by_path)


def _apply_subscript(array: Any, subscript: str, array_path: str) -> Any:
    """Select from `array` by index, by slice, or by an element's `child_frame_id` or `name`. None if absent."""
    if _INDEX_PATTERN.fullmatch(subscript):
        index = int(subscript)
        return array[index] if -len(array) <= index < len(array) else None
    if bounds := _SLICE_PATTERN.fullmatch(subscript):
        indexes = range(len(array))[slice(*(int(bound) if bound else None for bound in bounds.groups()))]
        require_within_limit(len(indexes), MAX_COLUMNS, f"The number of values in '{array_path}'")
        if indexes and isinstance(array[indexes[0]], dict):
            return StructSlice({f"{array_path}[{index}]": array[index] for index in indexes})
        return [array[index] for index in indexes]
    if len(array) and not isinstance(array[0], dict):
        raise ClapboardError(f"'{array_path}' is a list. Select an element, as in {array_path}[0].")
    if len(array) and subscript in array[0]:
        raise ClapboardError(
            f"'{array_path}' is a list. Select an element, as in {array_path}[0].{subscript}, "
            f"or a slice, as in {array_path}[:].{subscript}."
        )
    for element in array:
        if isinstance(element, dict) and subscript in (element.get("child_frame_id"), element.get("name")):
            return element
    return None
