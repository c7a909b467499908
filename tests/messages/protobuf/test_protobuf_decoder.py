import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from hypothesis import given, settings
from hypothesis import strategies as st

from clapboard.errors import ClapboardError
from clapboard.messages.codec import PROTOBUF, Codec, format_protobuf_definition
from clapboard.messages.field_path import iter_numeric_fields
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.messages.protobuf.decoder import MIN_WIRE_GROUP_SIZE
from clapboard.recording.reader import open_recording
from clapboard.rig.features import Source
from tests.support.bags import to_timestamp_ns
from tests.support.protobuf import define_class, make_timestamp, serialize_descriptors, write_protobuf_mcap

Sample = define_class(
    "acme",
    Motor="float q; sint64 ticks",
    Sample="repeated Motor motors; repeated double gains; bool enabled; uint64 counter; string mode; Motor tool; "
    "map double limits; bytes flags; Sample parent; google.protobuf.Timestamp timestamp",
)
FLOATS = st.sampled_from([0.0, 1.5, -2.25])
MOTORS = st.fixed_dictionaries({"q": FLOATS, "ticks": st.integers(-(2**63), 2**63 - 1)})
SAMPLES = st.fixed_dictionaries(
    {
        "motors": st.lists(MOTORS, max_size=2),
        "gains": st.lists(FLOATS, max_size=2),
        "enabled": st.booleans(),
        "counter": st.integers(0, 2**64 - 1),
        "mode": st.sampled_from(["", "é"]),
        "tool": MOTORS,
        "limits": st.dictionaries(st.sampled_from("ab"), FLOATS),
        "flags": st.binary(max_size=2),
    }
)


def build_codec(descriptor_set, type_name="acme.Sample"):
    return Codec(type_name, format_protobuf_definition(type_name, descriptor_set), PROTOBUF)


def read_source(tmp_path, messages, *fields):
    path = write_protobuf_mcap(tmp_path / "a.mcap", [(index, "/a", message) for index, message in enumerate(messages)])
    return open_recording(path).read_numeric_source(Source(topic="/a", fields=fields))


@settings(max_examples=20)
@given(st.lists(SAMPLES, min_size=1, max_size=4), st.sampled_from([2, MIN_WIRE_GROUP_SIZE]))
def test_group_by_layout_mixed_messages_returns_the_serialized_values(samples, repeat_count):
    codec, samples = build_codec(serialize_descriptors(Sample)), samples * repeat_count
    payloads = PayloadBatch.from_messages([Sample(**sample).SerializeToString() for sample in samples])
    actual = {}
    for group in codec.group_by_layout(payloads, errors={}):
        for row, index in enumerate(group.indexes):
            assert group.tree["mode"] == samples[index]["mode"]
            fields = iter_numeric_fields(group.tree, "")
            actual[index] = {path: group.read_field(field)[row].item() for path, field in fields}
    assert [actual[index] for index in range(len(samples))] == [
        dict(iter_numeric_fields(sample | {"flags": list(sample["flags"])}, "")) for sample in samples
    ]


def test_group_by_layout_with_each_bit_flipped_agrees_with_the_library():
    signed = ["double", "float", "int32", "int64", "sint32", "sint64", "sfixed32", "sfixed64"]
    values = (
        dict.fromkeys(signed, -300) | dict.fromkeys(["uint32", "uint64", "fixed32", "fixed64"], 300) | {"bool": True}
    )
    fields = "; ".join(f"{name} {name}_value" for name in values)
    message_class = define_class("acme", Inner=fields, Sample="repeated Inner items; repeated float array; string text")
    item = {f"{name}_value": value for name, value in values.items()}
    original = message_class(items=[item, {}], array=[3, 5], text="ab").SerializeToString()
    payloads = [bytearray(original) for _ in range(8 * len(original))]
    for index, payload in enumerate(payloads):
        payload[index // 8] ^= 1 << index % 8
    payloads = [original, *map(bytes, payloads)]
    codec, errors = build_codec(serialize_descriptors(message_class)), {}
    groups = list(codec.group_by_layout(PayloadBatch.from_messages(payloads), errors))
    assert len(groups[0].indexes) > len(payloads) / 2
    assert sorted([*errors, *(index for group in groups for index in group.indexes)]) == list(range(len(payloads)))
    for group in groups:
        columns = {path: group.read_field(field).tolist() for path, field in iter_numeric_fields(group.tree, "")}
        for row, index in enumerate(group.indexes):
            tree = codec.read_values(payloads[index])
            expected = dict(iter_numeric_fields(tree | {"array": tree["array"].tolist()}, ""))
            actual = {path: column[row] for path, column in columns.items()}
            assert (actual, group.tree["text"]) == (expected, tree["text"])


def test_read_stamps_timestamp_in_last_field_returns_nanoseconds():
    payloads = [Sample(timestamp=make_timestamp(1.25)), Sample(), Sample(timestamp={"seconds": 2**62})]
    batch = PayloadBatch.from_messages([*(message.SerializeToString() for message in payloads), b"\xff"])
    assert build_codec(serialize_descriptors(Sample)).read_stamps_ns(batch).tolist() == [to_timestamp_ns(1.25), 0, 0, 0]


def test_read_source_unset_message_is_excluded_and_zero_is_retained(tmp_path):
    data = read_source(tmp_path, [Sample(tool={"q": 2}), Sample(), Sample(tool={"q": 0})], "tool.q")
    assert data.streams[0].values.tolist() == [[2], [0]]
    assert "excluded 1 samples" in data.warnings[0]


def test_read_source_malformed_message_is_excluded_with_warning(tmp_path):
    message = Sample(motors=[{"q": 1}, {"q": 2}])
    data = read_source(tmp_path, [message, message.SerializeToString()[:-1], message], "motors[:].q")
    assert data.names == ("motors[0].q", "motors[1].q")
    np.testing.assert_array_equal(data.streams[0].values, [[1, 2], [1, 2]])
    assert "1 malformed" in data.warnings[0]


def test_load_descriptors_without_well_known_import_uses_the_library_copy():
    descriptors = descriptor_pb2.FileDescriptorSet.FromString(serialize_descriptors(Sample))
    del descriptors.file[1:]
    assert build_codec(descriptors.SerializeToString()).read_values(b"\x18\x01")["enabled"] is True


def serialize_files(*files):
    return descriptor_pb2.FileDescriptorSet(file=files).SerializeToString()


@pytest.mark.parametrize(
    ("descriptor_set", "expected"),
    [
        (b"", "has no protobuf descriptors"),
        (b"\xff", "descriptors of acme.Sample are invalid"),
        (serialize_files({"name": "a.proto"}), "do not define 'acme.Sample'"),
        (serialize_files({"name": "a.proto", "dependency": ["b.proto"]}), "lack the imported file b.proto"),
        (serialize_files({"name": "a.proto", "dependency": ["a.proto"]}), "are invalid"),
        (serialize_files({"name": "a.proto", "message_type": [{"name": "A"}, {"name": "A"}]}), "are invalid"),
    ],
)
def test_load_invalid_descriptors_raises_with_cause(descriptor_set, expected):
    with pytest.raises(ClapboardError, match=expected):
        build_codec(descriptor_set).read_values(b"")


def test_load_type_with_exponential_nesting_is_refused():
    levels = {f"T{level}": f"T{level - 1} a; T{level - 1} b" for level in range(1, 30)}
    descriptor_set = serialize_descriptors(define_class("acme", T0="double x", **levels))
    with pytest.raises(ClapboardError, match=r"number of fields in acme\.T29"):
        build_codec(descriptor_set, "acme.T29").read_values(b"")
