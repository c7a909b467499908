"""Builds protobuf MCAP files with the official library, from Foxglove's own schemas or from custom types."""

from importlib import import_module

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from mcap.writer import Writer

from tests.support.bags import to_timestamp_ns


def load_foxglove_class(name):
    """Return the message class of the schema `foxglove.<name>`."""
    return getattr(import_module(f"foxglove_schemas_protobuf.{name}_pb2"), name)


def define_class(package, **declarations_by_type):
    """Return the class of the last of the proto3 types, each given as fields like "repeated double q; string name"."""
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax="proto3", dependency=[timestamp_pb2.DESCRIPTOR.name]
    )
    for type_name, declarations in declarations_by_type.items():
        message = file.message_type.add(name=type_name)
        for number, declaration in enumerate(declarations.split(";"), 1):
            *labels, field_type, name = declaration.split()
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if {"repeated", "map"} & set(labels) else field.LABEL_OPTIONAL
            if "map" in labels:
                entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
                entry.field.add(name="key", number=1, type="TYPE_STRING")
                entry.field.add(name="value", number=2, type=f"TYPE_{field_type.upper()}")
                field.type_name = entry.name
            elif field_type.islower():
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{field_type.upper()}")
            else:
                field.type_name = field_type
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{file.message_type[-1].name}"))


def make_timestamp(time_s):
    """Return the fields of a google.protobuf.Timestamp at `time_s` after START_NS."""
    return dict(zip(("seconds", "nanos"), divmod(to_timestamp_ns(time_s), 10**9), strict=True))


def serialize_descriptors(message_class):
    """Return the FileDescriptorSet of `message_class`. Each file precedes its imports, which is the harder order."""
    files = [message_class.DESCRIPTOR.file]
    for file in files:
        files += [dependency for dependency in file.dependencies if dependency not in files]
    protos = [descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb) for file in files]
    return descriptor_pb2.FileDescriptorSet(file=protos).SerializeToString()


def write_protobuf_mcap(path, messages, metadata=None):
    """Write `messages`, each (receive time in seconds, topic, message or bytes), in time order. Returns `path`.

    A topic's first message gives its type. `metadata` maps the names of metadata records to their entries.
    """
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start()
        for name, entries in (metadata or {}).items():
            writer.add_metadata(name, entries)
        channel_ids = {}
        for time_s, topic, message in sorted(messages, key=lambda entry: entry[0]):
            if topic not in channel_ids:
                schema = message.DESCRIPTOR.full_name, "protobuf", serialize_descriptors(type(message))
                channel_ids[topic] = writer.register_channel(topic, "protobuf", writer.register_schema(*schema))
            payload = message if isinstance(message, bytes) else message.SerializeToString()
            writer.add_message(channel_ids[topic], to_timestamp_ns(time_s), payload, to_timestamp_ns(time_s))
        writer.finish()
    return path
