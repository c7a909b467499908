"""Reading of files that users write, with errors that name the key, the line and the fix."""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from clapboard.errors import ClapboardError

MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 32
# Counted with aliases expanded, which is how a small file becomes a huge value.
MAX_VALUES = 500_000
MAX_LISTED_ERRORS = 5
COLON_PATTERN = re.compile(r"\s*:")

KeyPath = Sequence[str | int]
Model = TypeVar("Model", bound=BaseModel)

ADVICE_BY_ERROR_TYPE = {
    "tuple_type": "Write a list, such as [a, b]",
    "list_type": "Write a list, such as [a, b]",
    "dict_type": "Write keys with values, such as {key: value}",
    "model_type": "Write keys with values, such as {key: value}",
    "model_attributes_type": "Write keys with values, such as {key: value}",
    "float_parsing": "Write a plain number with a decimal point and no unit, such as 12.5",
    "int_parsing": "Write an integer with no unit",
    "string_type": "Write text, in quotes if need be",
}


def read_text(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file of at most `limit_bytes`, with line endings converted to newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise ClapboardError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit_bytes:
        raise ClapboardError(f"{path} is over the limit of {limit_bytes >> 20} MiB. Check that it is the right file.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ClapboardError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


@dataclass(frozen=True)
class Document:
    """Parsed YAML: the plain `data`, and the `root` of the node tree, which has the line numbers."""

    data: Any
    root: Node | None

    def locate(self, path: KeyPath) -> tuple[int, list[str | int]]:
        """Return the 1-based line number of the key `path`, and the parts of `path` that exist in the file."""
        node, existing_parts = self.root, []
        line = node.start_mark.line if node else 0
        for part in path:
            if isinstance(node, MappingNode):
                entry = next((entry for entry in node.value if entry[0].value == str(part)), None)
                if entry:
                    line, node = entry[0].start_mark.line, entry[1]
                    existing_parts.append(part)
            elif isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
                existing_parts.append(part)
        return line + 1, existing_parts


def parse_json(text: str) -> Any:
    """Parse `text` as JSON. Raises ValueError if it is invalid, is nested too deeply, or repeats a key."""

    def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            raise ValueError("a key is given twice")
        return mapping

    try:
        return json.loads(text, object_pairs_hook=build_unique_dict)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_yaml(text: str, origin: str) -> Document:
    """Parse `text` as YAML 1.2 or JSON, within MAX_NESTING and MAX_VALUES. `origin` names the file in errors."""
    if match := re.search(r"^ *([\t\u00a0])\s*[\w-]", text, re.MULTILINE):
        line = text.count("\n", 0, match.start()) + 1
        character_name = "a tab" if match.group(1) == "\t" else "a no-break space"
        raise ClapboardError(f"{origin}, line {line}: indented with {character_name}. YAML takes plain spaces only.")
    if match := re.search(r"^[ -]*[\w.]+:\u00a0", text, re.MULTILINE):
        line = text.count("\n", 0, match.start()) + 1
        raise ClapboardError(f"{origin}, line {line}: a no-break space follows the colon. Type a plain space there.")
    yaml = YAML(typ="safe", pure=True)
    nesting_error = ClapboardError(
        f"{origin} is nested over {MAX_NESTING} levels deep. Check that it is the right file."
    )
    try:
        root = yaml.compose(text)
        if root is None:
            return Document(None, None)
        level, count = [root], 0
        for _ in range(MAX_NESTING):
            count += sum(len(node.value) for node in level if isinstance(node, MappingNode | SequenceNode))
            if count > MAX_VALUES:
                raise ClapboardError(f"{origin} expands to over {MAX_VALUES:,} values. Use fewer aliases.")
            for node in level:
                _require_uncut_values(node, text, origin)
            level = [child for node in level for child in _get_children(node)]
        if level:
            raise nesting_error
        return Document(yaml.constructor.construct_document(root), root)
    except RecursionError:
        raise nesting_error from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = re.sub(r" with value .*", "", str(error.problem), flags=re.DOTALL)
        is_duplicate = isinstance(error, DuplicateKeyError)
        advice = "Keep only one of its values." if is_duplicate else "Check the indentation, brackets and quotes there."
        raise ClapboardError(f"{origin}, line {mark.line + 1}: {problem}.", advice) from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise ClapboardError(f"{origin} is not YAML: {str(error).splitlines()[0]}") from None


def _require_uncut_values(node: Node, text: str, origin: str) -> None:
    """Reject `{task: pick it, then place it}`, in which YAML reads the text after the comma as a key with no value."""
    if not isinstance(node, MappingNode) or not node.flow_style:
        return
    for (previous_key, previous_value), (key, _) in pairwise(node.value):
        if isinstance(previous_value, ScalarNode) and not COLON_PATTERN.match(text, key.end_mark.index):
            full_value = text[previous_value.start_mark.index : key.end_mark.index]
            raise ClapboardError(
                f"{origin}, line {key.start_mark.line + 1}: inside {{ }}, the comma in {full_value!r:.80} ends the "
                f"value of {previous_key.value!r:.60}.",
                "Put quotes around a text that contains a comma, brackets around a list, and a point in a decimal.",
            )


def _get_children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for entry in node.value for child in entry]
    return list(node.value) if isinstance(node, SequenceNode) else []


def dump_yaml(data: Any) -> str:
    """Return `data` as block-style YAML, with keys in insertion order and each list of scalars on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 120
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()


def build_validation_error(advice: str, *key_path: str | int) -> PydanticCustomError:
    """Build an error for a pydantic validator to raise. `key_path` locates it below the value being validated."""
    return PydanticCustomError("value_error", "{advice}", {"key_path": key_path, "advice": advice})


def get_error_key_path(detail: ErrorDetails) -> KeyPath:
    """Return the full path of the key that the validation error `detail` is about."""
    return [*detail["loc"], *detail.get("ctx", {}).get("key_path", ())]


def validate_document(model: type[Model], document: Document, origin: str) -> Model:
    """Return `document` as a `model`, or raise ClapboardError with the first few errors. `origin` names the file."""
    if document.data is None:
        raise ClapboardError(f"{origin} is empty. Its keys are: {', '.join(model.model_fields)}.")
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        # Each branch of a union reports the same key, and the first report is enough.
        errors_by_key: dict[tuple[Any, ...], tuple[int, str]] = {}
        for detail in error.errors():
            # A list whose entries all failed is reported as too short too.
            if detail["type"] == "too_short" and detail["input"]:
                continue
            line, keys = document.locate(get_error_key_path(detail))
            name = "".join(f"[{key}]" if isinstance(key, int) else f" > {key}" for key in keys).removeprefix(" > ")
            error_key = (*keys, detail["loc"][-1]) if detail["type"] == "missing" else tuple(keys)
            errors_by_key.setdefault(
                error_key, (line, f"{origin}, line {line}: {name + ': ' if name else ''}{_format_error(detail)}")
            )
        messages = [message for _, message in sorted(errors_by_key.values())]
        raise ClapboardError("\n".join(messages[:MAX_LISTED_ERRORS])) from None


def _format_error(detail: ErrorDetails) -> str:
    """Return the cause of the validation error `detail` and its fix, as sentences."""
    if detail["type"] == "missing":
        return f"'{detail['loc'][-1]}' is missing. Add it."
    if detail["type"] == "value_error":
        return detail["msg"].removeprefix("Value error, ").rstrip(".") + "."
    value_text = "an empty value" if detail["input"] is None else f"{detail['input']!r:.60}"
    advice = ADVICE_BY_ERROR_TYPE.get(detail["type"], detail["msg"].replace("Input should", "It should"))
    return f"{value_text} does not fit. {advice}."
