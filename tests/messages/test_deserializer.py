"""Compares the definition parser and the deserializer with rosbags, on randomly generated message types."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.streams import MessageTimes
from clapboard.rig.features import Source

NUMBER_STRATEGIES = {
    "bool": st.booleans(),
    **{f"int{bits}": st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": st.floats(allow_nan=False, allow_infinity=False, width=bits) for bits in (32, 64)},
}
# The minimum and maximum length for each array suffix of a .msg field.
ARRAY_LENGTHS = {"": None, "[]": (0, 3), "[2]": (2, 2), "[<=2]": (0, 2)}


@st.composite
def draw_types_and_messages(draw):
    """Return {type name: {field name: (type, array suffix)}} with the root type last, and messages of that type.

    The final field of every type is a number called `last`.
    """
    types, strategies = {}, NUMBER_STRATEGIES | {"string": st.text("aé肩 ", max_size=5)}
    for level in range(draw(st.integers(1, 3))):
        # The second choice makes strings and nested types more frequent.
        field_types = st.sampled_from(list(strategies)) | st.sampled_from(list(strategies)[-3:])
        declarations = draw(st.lists(st.tuples(field_types, st.sampled_from(list(ARRAY_LENGTHS))), max_size=4))
        fields = {f"f{index}": declaration for index, declaration in enumerate(declarations)}
        fields["last"] = (draw(st.sampled_from(list(NUMBER_STRATEGIES))), "")
        types[f"p/msg/T{level}"] = fields
        field_strategies = {}
        for name, (field_type, suffix) in fields.items():
            field_strategies[name] = strategies[field_type]
            if suffix:
                min_size, max_size = ARRAY_LENGTHS[suffix]
                field_strategies[name] = st.lists(strategies[field_type], min_size=min_size, max_size=max_size)
        strategies[f"p/T{level}"] = st.fixed_dictionaries(field_strategies)
    return types, draw(st.lists(list(strategies.values())[-1], min_size=1, max_size=5))


def build_rosbags_message(typestore, types, type_name, values):
    def build_field(field_type, value, suffix):
        if suffix and field_type in NUMBER_STRATEGIES:
            return np.array(value, field_type)
        if suffix:
            return [build_field(field_type, element, "") for element in value]
        if "/" in field_type:
            return build_rosbags_message(typestore, types, field_type.replace("/", "/msg/"), value)
        return value

    return typestore.types[type_name](
        **{
            name: build_field(field_type, values[name], suffix)
            for name, (field_type, suffix) in types[type_name].items()
        }
    )


def convert_to_builtins(value, reference):
    """Convert the decoded `value` to dicts and lists with the structure of `reference`."""
    if isinstance(reference, dict):
        return {name: convert_to_builtins(getattr(value, name), child) for name, child in reference.items()}
    if isinstance(reference, list):
        return [convert_to_builtins(*pair) for pair in zip(value, reference, strict=True)]
    return value


@pytest.mark.slow
@settings(max_examples=100)
@given(draw_types_and_messages(), st.sampled_from(["little-endian", "big-endian", "ros1"]))
def test_decoding_random_type_returns_what_rosbags_encoded(types_and_messages, wire_format):
    types, messages = types_and_messages
    typestore, root_name = get_typestore(Stores.EMPTY), list(types)[-1]
    for type_name, fields in types.items():
        text = "\n".join(f"{field_type}{suffix} {name}" for name, (field_type, suffix) in fields.items())
        typestore.register(get_types_from_msg(text, type_name))
    payloads = []
    for values in messages:
        message = build_rosbags_message(typestore, types, root_name, values)
        if wire_format == "ros1":
            payloads.append(bytes(typestore.serialize_ros1(message, root_name)))
        else:
            is_little_endian = wire_format == "little-endian"
            payloads.append(bytes(typestore.serialize_cdr(message, root_name, little_endian=is_little_endian)))
    definition = typestore.generate_msgdef(root_name, ros_version=2)[0]
    decoder = LiveDecoder(root_name, definition, "ros1" if wire_format == "ros1" else "cdr")

    assert convert_to_builtins(list(map(decoder.decode_message, payloads)), messages) == messages
    times = MessageTimes(*[np.arange(2 * len(payloads))] * 3)
    (stream,) = decoder.read_numeric_source(Source(topic="/x", fields=("last",)), payloads * 2, times).streams
    assert stream.values[:, 0].tolist() == [float(values["last"]) for values in messages * 2]
