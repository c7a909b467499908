"""The metadata records and topics that identify a Clapboard recording. The writer and the reader share these names."""

RECORDING_FORMAT_VERSION = 1

# The MCAP metadata record that follows the header of every file. An absent rig or calibration is an empty string.
METADATA_NAME = "clapboard"
FORMAT_VERSION_KEY = "format_version"
# The recording directory's original name. It tells a split from another recording after the files are renamed.
RECORDED_AS_KEY = "recorded_as"
RIG_KEY = "rig"
CALIBRATION_KEY = "calibration"

# Metadata records that map each topic to its count of lost messages since the recording began. The last one applies.
LOSSES_NAME = "clapboard_losses"
# Metadata records that map each requested topic whose messages could not all be subscribed to, to the reason.
UNRECORDED_NAME = "clapboard_unrecorded"
# The metadata record that names the recorder's middleware and distribution, and how times and losses were measured.
MIDDLEWARE_NAME = "clapboard_middleware"
# The records that describe the whole session. Each later file of a recording repeats them.
SESSION_RECORD_NAMES = (MIDDLEWARE_NAME, UNRECORDED_NAME)

# The metadata records in which other recorders store a file's task, each with the key of that task.
EXTERNAL_TASK_KEYS = {"trossen_sdk_recording": "task_description"}

# Each message's data is [monotonic_ns, wall_ns], read at one instant on the recorder's computer.
CLOCK_PAIRS_TOPIC = "/clapboard/clock_pairs"
CLOCK_PAIRS_TYPE = "std_msgs/msg/Int64MultiArray"

SIM_CLOCK_TOPIC = "/clock"
MARKS_SUFFIX = "clapboard/marks"

# Messages of these types go into uncompressed chunks, so that an image can be read directly from its file offset.
IMAGE_TYPES = frozenset(
    {
        "sensor_msgs/msg/Image",
        "sensor_msgs/msg/CompressedImage",
        "foxglove_msgs/msg/CompressedImage",
        "foxglove_msgs/msg/CompressedVideo",
        "foxglove_msgs/msg/RawImage",
        "ffmpeg_image_transport_msgs/msg/FFMPEGPacket",
    }
)


def is_marks_topic(topic: str) -> bool:
    """Return whether `topic` is the marks topic of a station in any namespace."""
    return f"/{topic}".endswith(f"/{MARKS_SUFFIX}")
