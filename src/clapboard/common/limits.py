"""Limits on the size of input. Each is far above real use, and input that exceeds it is refused immediately."""

from clapboard.errors import ClapboardError

MIB = 1 << 20

MAX_MESSAGE_BYTES = 256 * MIB
# One chunk of a bag, stored or decompressed.
MAX_CHUNK_BYTES = 512 * MIB
# A bag that is compressed as one file may decompress to MAX_EXPANSION times its size, plus BASE_EXPANSION_BYTES.
MAX_EXPANSION = 1000
BASE_EXPANSION_BYTES = 256 * MIB
MAX_IMAGE_SIDE = 16_384
# An 8K image fits.
MAX_IMAGE_PIXELS = 2**25
# Messages of one recording: seven hours of two 1 kHz topics.
MAX_MESSAGES = 50_000_000
MAX_TOPICS = 10_000
MAX_DEFINITION_BYTES = MIB
# Depth of message types that contain other types.
MAX_NESTING = 32
# Fields and list items of one message. An array of numbers counts once.
MAX_FIELDS = 1_000_000
# Columns of one source.
MAX_COLUMNS = 4096
# Later float32 timestamps are too coarse for LeRobot to find their video frames.
MAX_EPISODE_DURATION_S = 2048
# The number of rows in a chunk of relative actions. Computing their statistics takes time in proportion to it.
MAX_CHUNK_SIZE = 1000


class LimitError(ClapboardError):
    """The input exceeds a documented limit."""


def require_within_limit(value: int, limit: int, quantity: str) -> None:
    """Raise LimitError if `value` exceeds `limit`. `quantity` names it: "The size in bytes of a chunk of a.mcap"."""
    if value > limit:
        raise LimitError(f"{quantity} is {value:,}, over Clapboard's limit of {limit:,}.")
