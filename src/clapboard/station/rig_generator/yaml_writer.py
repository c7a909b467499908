"""A generated rig, and its formatting as YAML with comments."""

import io
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from clapboard.common.text import format_truncated_list
from clapboard.errors import MAX_LISTED_CHOICES
from clapboard.timeline.clocks.hypotheses import ClockAmbiguity

MAX_LINE_WIDTH = 116
# A list that is longer than this on one line is written with one item per line.
MAX_INLINE_LIST_WIDTH = 100
INDENT_WIDTH = 2
_PLAIN_STRING_PATTERN = re.compile(r"[A-Za-z_/][\w/.-]*", re.ASCII)
# ruamel.yaml leaves these unquoted, but YAML 1.1 parsers read them as booleans.
_YAML_1_1_BOOLEANS = {"yes", "no", "on", "off", "y", "n"}


@dataclass
class RigEntry:
    """A camera, a source or a device: its keys in the rig file, and the comments to write above it."""

    settings: dict[str, Any]
    comments: list[str] = field(default_factory=list)
    # Why it was chosen, as a phrase for the terminal.
    reason: str = ""


@dataclass
class GeneratedRig:
    """The content of a rig file before it is formatted."""

    header_comments: list[str]
    fps: int
    # The sources of each feature. A camera has exactly one entry.
    features: dict[str, list[RigEntry]] = field(default_factory=dict)
    episodes: dict[str, str] = field(default_factory=dict)
    devices: dict[str, RigEntry] = field(default_factory=dict)
    # The reason why each topic is not used, by topic.
    unused_topics: dict[str, str] = field(default_factory=dict)
    robot_type: str | None = None
    # Topics to record in addition to those of the features.
    recorded_topics: list[str] = field(default_factory=list)
    # What the user must resolve before the rig gives a usable dataset.
    warnings: list[str] = field(default_factory=list)
    # The clocks that the timestamps alone do not decide.
    clock_ambiguities: list[ClockAmbiguity] = field(default_factory=list)


def format_rig_yaml(rig: GeneratedRig) -> str:
    """Return the text of the rig file. Names from a bag are quoted or cleaned, so they cannot alter its structure."""
    document = CommentedMap({"robot_type": _convert_value(rig.robot_type)} if rig.robot_type else {})
    document["fps"] = rig.fps
    document["features"] = _build_section(rig.features)
    if rig.recorded_topics:
        document["record"] = _convert_value(rig.recorded_topics)
        _add_comments(document, "record", ["Also recorded, so that a later export can use them."], indent=0)
    if rig.episodes:
        document["episodes"] = _build_mapping(rig.episodes)
    if rig.devices:
        document["devices"] = _build_section({name: [entry] for name, entry in rig.devices.items()})
    _add_comments(document, next(iter(document)), [*rig.header_comments, *rig.warnings], indent=0)

    yaml = YAML(pure=True)
    yaml.indent(mapping=INDENT_WIDTH, sequence=2 * INDENT_WIDTH, offset=INDENT_WIDTH)
    # Never fold a scalar: a topic or a device path must stay on one line to be edited.
    yaml.width = sys.maxsize
    output = io.StringIO()
    yaml.dump(document, output)
    if rig.unused_topics:
        output.write("\n# Topics that are not used:\n")
        for topic, reason in rig.unused_topics.items():
            output.write(f"#   {_replace_control_characters(f'{topic}: {reason}')}\n")
    return output.getvalue()


def format_choices_summary(rig: GeneratedRig) -> str:
    """Return one line per source and device with the reason for its choice, and one per topic that is not used."""
    lines = []
    for name, entries in [*rig.features.items(), *((f"devices.{key}", [entry]) for key, entry in rig.devices.items())]:
        lines.append(name)
        for entry in entries:
            settings = entry.settings
            origin = settings.get("path") or settings.get("port") or settings.get("topic") or "the next state"
            if frames := settings.get("tf"):
                origin = f"{frames['child']} in {frames['parent']}"
            elif "from" in settings and "joints" in settings:
                origin = ", ".join(settings["joints"])
            lines.append(f"  {origin} ({entry.reason})" if entry.reason else f"  {origin}")
    if rig.unused_topics:
        descriptions = [f"{topic} ({reason})" for topic, reason in rig.unused_topics.items()]
        lines += ["not used", "  " + format_truncated_list(descriptions, MAX_LISTED_CHOICES, "\n  ")]
    return "\n".join(lines)


def _build_section(entries_by_name: Mapping[str, list[RigEntry]]) -> CommentedMap:
    """Return a top-level section. A name with one entry gets a mapping, and one with several a list of mappings."""
    section = CommentedMap()
    for name, entries in entries_by_name.items():
        mappings = [_build_mapping(entry.settings) for entry in entries]
        if len(entries) == 1:
            section[name] = mappings[0]
            _add_comments(section, name, entries[0].comments, INDENT_WIDTH)
        else:
            section[name] = CommentedSeq(mappings)
            for index, entry in enumerate(entries):
                _add_comments(section[name], index, entry.comments, 2 * INDENT_WIDTH)
    return section


def _build_mapping(settings: Mapping[str, Any]) -> CommentedMap:
    return CommentedMap({key: _convert_value(value) for key, value in settings.items()})


def _convert_value(value: Any) -> Any:
    """Return `value` as the ruamel.yaml type that gives it the intended quoting or list style."""
    if isinstance(value, dict):
        mapping = CommentedMap({_convert_value(key): _convert_value(item) for key, item in value.items()})
        mapping.fa.set_flow_style()
        return mapping
    if isinstance(value, list | tuple):
        sequence = CommentedSeq(map(_convert_value, value))
        if len(", ".join(map(str, value))) <= MAX_INLINE_LIST_WIDTH:
            sequence.fa.set_flow_style()
        return sequence
    if isinstance(value, str) and (not _PLAIN_STRING_PATTERN.fullmatch(value) or value.lower() in _YAML_1_1_BOOLEANS):
        return DoubleQuotedScalarString(value)
    return value


def _add_comments(container: CommentedMap | CommentedSeq, key: str | int, comments: list[str], indent: int) -> None:
    if text := _wrap_comments(comments, indent):
        container.yaml_set_comment_before_after_key(key, before=text, indent=indent)


def _wrap_comments(comments: Iterable[str], indent: int) -> str:
    """Return `comments` as lines without `#` that fit the line width at `indent`. Each comment starts a new line."""
    wrapper = textwrap.TextWrapper(MAX_LINE_WIDTH - indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(line for comment in comments for line in wrapper.wrap(_replace_control_characters(comment)))


def _replace_control_characters(text: str) -> str:
    """Replace unprintable characters by spaces, so that `text` cannot end a comment."""
    return "".join(char if char.isprintable() else " " for char in text)
