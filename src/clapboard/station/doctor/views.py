"""Compares what each camera sees now with its reference view."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from clapboard.errors import ClapboardError
from clapboard.images.decoding.decoder import ImageDecoder
from clapboard.images.headers import PACKET_CODECS, parse_image_header
from clapboard.images.views.comparison import compare_views, is_robot_mounted
from clapboard.images.views.view import View, build_view
from clapboard.messages.deserializer import MalformedMessageError
from clapboard.messages.streams import ImageMessage
from clapboard.rig.loader import RigFile
from clapboard.station.doctor.findings import Finding
from clapboard.station.graph_snapshot import GraphSnapshot
from clapboard.station.views.references import format_view_changes, get_views_path, read_reference_views


def check_views(
    rig_file: RigFile, snapshot: GraphSnapshot, captured_images: Mapping[str, ImageMessage]
) -> Iterator[Finding]:
    """Yield a finding per camera that has a reference view and an image.

    The image comes from `captured_images`, by the camera's topic, or else from `snapshot`.
    """
    path = get_views_path(rig_file, snapshot.namespace)
    if not path or not rig_file.rig.cameras:
        return
    try:
        references = {camera: reference.view for camera, reference in read_reference_views(path).items()}
    except ClapboardError as error:
        yield Finding("view", "warning", "views", str(error))
        return
    if not references:
        yield Finding("view", "ok", "views", f"The first good take will store each camera's reference view in {path}.")
    images_by_topic = {snapshot.resolve_topic(topic): [image] for topic, image in captured_images.items()}
    views = {}
    for feature, camera in rig_file.rig.cameras.items():
        topic = snapshot.resolve_topic(camera.topic)
        if feature in references and (
            view := _decode_view(images_by_topic.get(topic) or _iter_images(snapshot, topic))
        ):
            views[feature] = view
    changes = compare_views(references, views)
    messages = format_view_changes(changes)
    for feature, view in views.items():
        if feature in messages:
            message = f"{messages[feature]} If the change is intended, delete {path}."
            yield Finding("view", "error" if feature in changes.swapped else "warning", "views", message)
        elif view.is_blank:
            yield Finding("view", "warning", "views", f"{feature} shows nothing. Check its lens cap and the lighting.")
        elif not is_robot_mounted(feature, references[feature]):
            yield Finding("view", "ok", "views", f"{feature} shows no displacement from its reference view.")
        else:
            yield Finding("view", "ok", "views", f"{feature} moves with the robot, so it is only checked for a swap.")


def _iter_images(snapshot: GraphSnapshot, topic: str) -> Iterator[ImageMessage]:
    """Yield the sampled images of `topic`. `check_topics` reports messages that are not images."""
    sample = snapshot.samples.get(topic)
    if sample and sample.decoder and sample.decoder.is_image:
        for payload in sample.payloads:
            with suppress(ClapboardError, MalformedMessageError):
                yield sample.decoder.read_image(payload)


def _decode_view(messages: Iterable[ImageMessage]) -> View | None:
    """Return the view in the last of `messages`, when automatic exposure has had the most time, or None."""
    decoder, image, all_messages = ImageDecoder(), None, list(messages)
    for message in all_messages:
        with suppress(ClapboardError):
            # A video packet depends on the previous ones.
            if message is all_messages[-1] or parse_image_header(message).codec in PACKET_CODECS:
                image = decoder.decode_message(message)
    return build_view([image.to_gray()]) if image else None
