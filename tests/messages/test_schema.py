import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.schema import SCALAR_LENGTH, SEQUENCE_LENGTH, format_dependency_section, parse_definition

TOKENS = ["int8", "string", "p/T", "Header", " ", "\n", "[", "]", "<=", "3", "=", "#", "x", "===\nMSG: p/T\n"]
DEFINITION_ERROR_PATTERN = re.compile(
    r"the definition of p/msg/(Root|T) has a line that is not a field: '.+'"
    r"|the bag lacks the definition of \S+\. Pass a directory .* --msg-folder"
    r"|The nesting of p/msg/Root is 33, over .*"
)


def build_nested_definition(depth, fields_template="p/T{0} inner"):
    """Return a definition in which each type T0 ... T(depth - 1) holds `fields_template` of the next type."""
    return fields_template.format(1) + "".join(
        format_dependency_section(f"p/T{level}", fields_template.format(level + 1) if level < depth else "")
        for level in range(1, depth + 1)
    )


def test_parse_definition_reads_lengths_and_skips_constants():
    text = "int8 A = 1 # a constant\nint8 one 5\nstring<=9[] many\nfloat64[3] fixed\nbool[<=2] bounded"
    assert parse_definition("p/msg/T", text).fields == (
        ("one", "b", SCALAR_LENGTH),
        ("many", "string", SEQUENCE_LENGTH),
        ("fixed", "d", 3),
        ("bounded", "?", SEQUENCE_LENGTH),
    )


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS)), st.none())
@example(["int8", " ", "x", "\n", "Header", " ", "x"], 2)
def test_arbitrary_definition_is_parsed_or_rejected_with_cause(tokens, expected_field_count):
    try:
        message_type = LiveDecoder("p/msg/Root", "".join(tokens)).codec.message_type
    except ClapboardError as error:
        assert expected_field_count is None
        assert DEFINITION_ERROR_PATTERN.fullmatch(str(error))
    else:
        assert message_type.name == "p/msg/Root"
        assert expected_field_count in (None, len(message_type.fields))


@pytest.mark.parametrize(
    ("definition", "expected_error"),
    [
        ("p/T0 itself", "nesting"),
        (build_nested_definition(40), "nesting"),
        (build_nested_definition(30, "p/T{0} one\np/T{0} two"), "more fields than"),
        ("p/T1[4000000000] nothing" + format_dependency_section("p/T1", ""), "more fields than"),
        ("#" * 2**21, "length of the definition"),
    ],
    ids=["recursive", "deep", "exponential", "empty elements", "long"],
)
def test_definition_with_unbounded_cost_is_rejected(definition, expected_error):
    with pytest.raises(ClapboardError, match=expected_error):
        LiveDecoder("p/msg/T0", definition).decode_message(b"\0\1\0\0")
