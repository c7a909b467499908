"""Finds the definition of a message type: in the bag, in the user's .msg files, or among ROS's standard types.

`rosbags` is slow to import, and is imported only when a bag lacks a definition or stores it as IDL.
"""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from clapboard.common.cache.disk_cache import compute_digest
from clapboard.common.limits import MAX_DEFINITION_BYTES, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.schema import (
    SCHEMA_SEPARATOR,
    MissingDefinitionError,
    format_dependency_section,
    normalize_type_name,
    parse_definition,
)

if TYPE_CHECKING:
    from rosbags.typesys import Stores
    from rosbags.typesys.store import Typestore

# The only standard type whose definition is legitimately blank.
EMPTY_TYPE = "std_msgs/msg/Empty"


class SchemaResolver:
    """Completes message definitions. Each of `msg_directories` is a package, its `msg` directory, or a workspace."""

    def __init__(self, msg_directories: Sequence[Path | str] = ()) -> None:
        self._msg_paths: dict[str, Path] = {}
        for directory in map(Path, msg_directories):
            paths = sorted(path for path in directory.resolve().rglob("*.msg") if path.is_file())
            if not paths:
                raise ClapboardError(
                    f"There is no .msg file in {directory}. Pass a directory that contains your message packages."
                )
            for path in paths:
                package_directory = path.parent.parent if path.parent.name == "msg" else path.parent
                self._msg_paths.setdefault(f"{package_directory.name}/msg/{path.stem}", path)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the user's .msg files, for use in cache keys."""
        return compute_digest(*((type_name, _read_msg_file(path)) for type_name, path in self._msg_paths.items()))

    def resolve_definition(
        self, type_name: str, embedded_text: str, is_idl: bool = False, is_ros1: bool = False
    ) -> str:
        """Return the .msg text of `type_name` with every dependency.

        `embedded_text` is the definition that the bag stores, which may be empty or incomplete. It takes precedence
        over the user's files, and those over the standard types. Raises ClapboardError if a type is not found.
        """
        if is_idl and embedded_text:
            embedded_text = _convert_idl_to_msg(type_name, embedded_text)
        try:
            is_embedded = embedded_text.strip() or type_name == EMPTY_TYPE
            text = embedded_text if is_embedded else self._load_msg_text(type_name)
            while (dependency := _find_missing_dependency(type_name, text, is_ros1)) is not None:
                text += format_dependency_section(dependency, self._load_msg_text(dependency))
        except MissingDefinitionError as error:
            raise ClapboardError(
                f"the bag lacks the definition of {error.type_name}. "
                f"Pass a directory that contains {error.type_name}.msg with --msg-folder"
            ) from None
        return text

    def _load_msg_text(self, type_name: str) -> str:
        """Return the .msg text of `type_name` without its dependencies, or raise MissingDefinitionError."""
        if type_name in self._msg_paths:
            return _read_msg_file(self._msg_paths[type_name])
        if (standard_text := _find_standard_definition(type_name)) is not None:
            return standard_text
        # A checkout's directory name often differs from its package name, so accept a unique match by file name.
        candidates = [path for path in self._msg_paths.values() if path.stem == type_name.rpartition("/")[2]]
        if len(candidates) != 1:
            raise MissingDefinitionError(type_name)
        return _read_msg_file(candidates[0])


def _find_missing_dependency(type_name: str, text: str, is_ros1: bool) -> str | None:
    try:
        parse_definition(type_name, text, is_ros1)
    except MissingDefinitionError as error:
        return error.type_name
    return None


def _read_msg_file(path: Path) -> str:
    require_within_limit(path.stat().st_size, MAX_DEFINITION_BYTES, f"The size in bytes of {path}")
    return path.read_text(encoding="utf-8-sig", errors="replace")


@cache
def _find_standard_definition(type_name: str) -> str | None:
    """Return the .msg text of the standard ROS 2 type, without its dependencies, or None if it is not standard."""
    from rosbags.typesys import Stores

    # Bags have embedded their definitions since Iron, so a bag without them most likely comes from Humble.
    for distribution in (Stores.ROS2_HUMBLE, Stores.LATEST):
        typestore = _load_typestore(distribution)
        if type_name in typestore.fielddefs:
            return str(typestore.generate_msgdef(type_name, ros_version=2)[0].partition(SCHEMA_SEPARATOR)[0])
    return None


@cache
def _load_typestore(distribution: "Stores") -> "Typestore":
    from rosbags.typesys import get_typestore

    return get_typestore(distribution)


def _convert_idl_to_msg(type_name: str, idl_text: str) -> str:
    from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_typestore

    require_within_limit(len(idl_text), MAX_DEFINITION_BYTES, f"The length of the definition of {type_name}")
    typestore = get_typestore(Stores.EMPTY)
    try:
        types = {}
        for section in filter(str.strip, re.split(r"^={3,}\nIDL: \S+$", idl_text, flags=re.MULTILINE)):
            types.update(get_types_from_idl(section))
        typestore.register(types)
        return typestore.generate_msgdef(normalize_type_name(type_name), ros_version=2)[0]
    except (TypesysError, KeyError, RecursionError, SyntaxError, AssertionError):
        raise ClapboardError(f"the bag's IDL definition of {type_name} cannot be parsed") from None
