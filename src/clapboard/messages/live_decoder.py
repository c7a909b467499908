"""Decodes messages in a running node with the code that reads recordings, so that both give the same values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from clapboard.common.arrays import Ints
from clapboard.errors import ClapboardError
from clapboard.messages.codec import CDR, ROS1, Codec
from clapboard.messages.deserializer import Buffer, MalformedMessageError
from clapboard.messages.image_message import extract_image, is_image_type
from clapboard.messages.numeric_reader import NumericSourceReader
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.messages.schema import normalize_type_name
from clapboard.messages.schema_resolver import SchemaResolver
from clapboard.messages.streams import ImageMessage, MessageTimes, NumericData

if TYPE_CHECKING:
    from clapboard.rig.features import Source


class LiveDecoder:
    """Decodes the serialized messages of one topic. `schema_text` may be empty if `type_name` is a standard type."""

    def __init__(self, type_name: str, schema_text: str = "", encoding: str = CDR) -> None:
        type_name = normalize_type_name(type_name)
        if encoding in (CDR, ROS1):
            schema_text = SchemaResolver().resolve_definition(type_name, schema_text, is_ros1=encoding == ROS1)
        self.codec = Codec(type_name, schema_text, encoding)
        self.is_image = is_image_type(self.codec)
        self._readers: dict[Source, NumericSourceReader] = {}

    @staticmethod
    def from_codec(codec: Codec) -> "LiveDecoder":
        """Build a decoder for the type and encoding of `codec`."""
        return LiveDecoder(codec.type_name, codec.definition, codec.encoding)

    def read_stamps_ns(self, payloads: Sequence[Buffer]) -> Ints:
        """Return the `header.stamp` of each of `payloads` in nanoseconds; 0 if the type has no header."""
        return self.codec.read_stamps_ns(PayloadBatch.from_messages(payloads))

    def read_numeric_source(
        self, source: "Source", payloads: Sequence[Buffer], times: MessageTimes, is_complete: bool = False
    ) -> NumericData:
        """Return the samples of `source` in `payloads`, whose times are `times`. Columns keep their order across calls.

        A joint that `payloads` lack may come from another publisher later, so it is an error only if `is_complete`.
        """
        if (reader := self._readers.get(source)) is None:
            reader = self._readers[source] = NumericSourceReader(self.codec, source)
        batch = np.arange(len(payloads)), PayloadBatch.from_messages(payloads)
        return reader.read_batches([batch], times, is_complete)

    def read_image(self, payload: Buffer) -> ImageMessage:
        """Return the image in `payload`. A malformed message gives an image without data."""
        return extract_image(self.codec, payload)

    def decode_message(self, payload: Buffer) -> Any:
        """Return `payload` as an object with its fields as attributes, or raise ClapboardError if it is malformed."""
        try:
            return self.codec.decode_message(payload)
        except MalformedMessageError as error:
            raise ClapboardError(f"A message cannot be read as {self.codec.type_name}: {error}.") from None
