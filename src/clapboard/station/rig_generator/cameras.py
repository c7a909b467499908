"""Selects the image topics that become a generated rig's cameras, and names them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clapboard.images.headers import ImageHeader, is_depth_camera
from clapboard.rig.naming import is_wrist_camera_name
from clapboard.station.rig_generator.names import split_tokens
from clapboard.station.rig_generator.yaml_writer import RigEntry
from clapboard.station.topic_sample import TopicSample

_TRANSPORT_SUFFIX_PATTERN = re.compile(r"/(compressed|compressedDepth|ffmpeg|foxglove|h264|h265|video)$")
# Words that do not distinguish one camera from another.
_GENERIC_WORD_PATTERN = re.compile(
    r"images?|img|raw|rect|rectified|rgb|colou?r|cam(era)?s?|sensors?|observations?|aligned|registered|to|depth|node|"
    r"driver|wrapper"
)
# The suffixes of one sensor's unprocessed, rectified and gray images, in image_pipeline and in ZED's driver.
_PROCESSING_SUFFIX_PATTERN = re.compile(r"(?<=/image)(_(raw|rect|colou?r|mono|gray))+$|_(raw|gray|raw_gray)(?=/image)")
_VISUALIZATION_PATTERN = re.compile(
    r"debug|annotat|overlay|marker|mask|detection|segmentation|confidence|disparity|preview|/stereo(_raw)?/image_re",
    re.IGNORECASE,
)
# Two topics are compared in at most this many images with equal timestamps.
MAX_COMPARED_IMAGE_COUNT = 8


class ImageTopic(NamedTuple):
    """An image topic, and the header of its first readable image."""

    topic: TopicSample
    header: ImageHeader

    @property
    def is_depth(self) -> bool:
        """Whether export treats the topic as a depth camera."""
        return is_depth_camera(self.topic.name, self.header)


def strip_transport_suffix(topic: str) -> str:
    """Return the base topic, which all image transports of one camera share."""
    return _TRANSPORT_SUFFIX_PATTERN.sub("", topic)


def select_cameras(image_topics: Sequence[ImageTopic], exclusion_reasons: dict[str, str]) -> list[ImageTopic]:
    """Return one topic per camera: fixed cameras, then wrist cameras, then depth. Adds to `exclusion_reasons`.

    Of several topics of one camera, the best is in color, has the highest rate, names its view, and is rectified.
    """
    cameras: list[ImageTopic] = []
    for image in sorted(image_topics, key=_rank_image_topic):
        if original := next((camera for camera in cameras if _is_same_camera(image, camera)), None):
            exclusion_reasons[image.topic.name] = f"the same view as {original.topic.name}"
        else:
            cameras.append(image)
    visualizations = [image for image in cameras if _VISUALIZATION_PATTERN.search(image.topic.name)]
    # Visualizations are used only if there is nothing else.
    if len(visualizations) < len(cameras):
        for image in visualizations:
            exclusion_reasons[image.topic.name] = "its name suggests a visualization, not a camera"
            cameras.remove(image)
    return sorted(cameras, key=lambda image: (image.is_depth, is_wrist_camera_name(image.topic.name), image.topic.name))


def _rank_image_topic(image: ImageTopic) -> tuple[int, ...]:
    """Return a sort key that puts first the preferred topic of a camera: no visualization, color, and fastest."""
    name = image.topic.name
    return (
        bool(_VISUALIZATION_PATTERN.search(name)),
        bool(re.search(r"mono|gray", f"{name} {image.header.encoding}")),
        -round(image.topic.nominal_rate_hz),
        -len(_list_view_words(name)),
        "rect" not in name,
        len(name),
    )


def _is_same_camera(first: ImageTopic, second: ImageTopic) -> bool:
    """Return whether the topics are transports or processing stages of one sensor, or carry identical images.

    Identical images count only if the names agree: a test pattern on `left` and `right` is still two cameras.
    """
    names = [image.topic.name for image in (first, second)]
    if len({_PROCESSING_SUFFIX_PATTERN.sub("", strip_transport_suffix(name)) for name in names}) == 1:
        return first.is_depth == second.is_depth or len(set(map(strip_transport_suffix, names))) == 1
    first_words, second_words = (set(_list_view_words(name)) for name in names)
    return (first_words <= second_words or second_words <= first_words) and _has_identical_images(first, second)


def _has_identical_images(first: ImageTopic, second: ImageTopic) -> bool:
    """Return whether the sampled images with equal timestamps, or else equal indexes, have the same bytes."""
    if not first.topic.decoder or not second.topic.decoder:
        return False
    all_times = [image.topic.payload_times for image in (first, second)]
    has_stamps = all(times.stamp_ns.all() for times in all_times)
    first_keys, second_keys = (times.stamp_ns if has_stamps else times.message_index for times in all_times)
    _, first_indexes, second_indexes = np.intersect1d(first_keys, second_keys, return_indices=True)
    index_pairs = np.stack([first_indexes, second_indexes], axis=1)[-MAX_COMPARED_IMAGE_COUNT:].tolist()
    return bool(index_pairs) and all(
        bytes(first.topic.decoder.read_image(first.topic.payloads[first_index]).data)
        == bytes(second.topic.decoder.read_image(second.topic.payloads[second_index]).data)
        for first_index, second_index in index_pairs
    )


def _list_view_words(topic: str) -> list[str]:
    """Return the distinct words of `topic` that can distinguish its camera from others, in order."""
    words = split_tokens(strip_transport_suffix(topic).lower())
    return list(dict.fromkeys(word for word in words if not _GENERIC_WORD_PATTERN.fullmatch(word)))


def build_camera_features(cameras: Sequence[ImageTopic]) -> dict[str, list[RigEntry]]:
    """Return the rig entry of each of `cameras` by feature key. The first is the lead camera."""
    features: dict[str, list[RigEntry]] = {}
    for name, camera in zip(_generate_camera_names(cameras), cameras, strict=True):
        header = camera.header
        size = f" {header.width}x{header.height}" if header.width else ""
        image_format = header.encoding if header.codec == "raw" else header.codec.replace("mjpeg", "jpeg")
        reason = f"{image_format}{size} at {round(camera.topic.nominal_rate_hz, 1):g} Hz"
        comment = f"{reason}."
        if camera.is_depth:
            comment += " Depth is exported only with --depth."
        elif not features:
            comment += " The first camera is the lead camera: rows are placed at its exposure times."
        features[f"observation.images.{name}"] = [RigEntry({"topic": camera.topic.name}, [comment], reason)]
    return features


def _generate_camera_names(cameras: Sequence[ImageTopic]) -> list[str]:
    """Return a unique name for each of `cameras`, from the words of its topic that distinguish it."""
    topic_words = [split_tokens(strip_transport_suffix(camera.topic.name).lower()) for camera in cameras]
    name_words = [_list_view_words(camera.topic.name) for camera in cameras]
    # Remove a common prefix, such as the robot's namespace, unless only the sides of a stereo camera would remain.
    while len(name_words) > 1 and all(
        words[1:] not in ([], ["left"], ["right"]) and words[0] == name_words[0][0] for words in name_words
    ):
        name_words = [words[1:] for words in name_words]
    names = [
        "_".join([*words, "depth"] if camera.is_depth else words)
        for words, camera in zip(name_words, cameras, strict=True)
    ]
    # An ambiguous name falls back to the whole topic, and as a last resort gets a number.
    names = [
        name if names.count(name) == 1 else "_".join(words) for name, words in zip(names, topic_words, strict=True)
    ]
    names = [f"camera_{name}".rstrip("_") if not name or name[0].isdigit() else name for name in names]
    return [f"{name}_{index + 1}" if name in names[:index] else name for index, name in enumerate(names)]
