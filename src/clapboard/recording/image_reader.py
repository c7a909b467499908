"""Reads image messages by their location on disk. It needs no index, so worker processes can call it."""

from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, repeat
from operator import itemgetter

import numpy as np

from clapboard.messages.codec import CDR
from clapboard.messages.image_message import UNREADABLE_IMAGE, extract_image
from clapboard.messages.streams import ImageMessage, ImageRefs
from clapboard.recording.storage.blocks import BLOCK_DTYPE, Block, BlockReader

# The records of `ImageRefs.locations`. `file` indexes `ImageRefs.files`.
LOCATION_DTYPE = np.dtype([("file", "<u4"), ("block", BLOCK_DTYPE), ("offset", "<u4"), ("size", "<u4")])


def read_images(refs: ImageRefs) -> Iterator[ImageMessage]:
    """Yield the images of `refs` in order. One that is unreadable or fails a CRC yields an image without data."""
    is_cdr = refs.codec.encoding == CDR
    for file_index, locations in groupby((location.item() for location in refs.locations), key=itemgetter(0)):
        with closing(BlockReader(refs.files[file_index])) as reader:
            for block_fields, block_locations in groupby(locations, key=itemgetter(1)):
                ranges = [(offset, size_bytes) for _, _, offset, size_bytes in block_locations]
                payloads = reader.read_verified_messages(Block._make(block_fields), ranges, is_cdr)
                if payloads is None:
                    yield from repeat(UNREADABLE_IMAGE, len(ranges))
                else:
                    yield from (extract_image(refs.codec, bytes(payload)) for payload in payloads)
