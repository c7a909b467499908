"""The first good take stores the reference views, and the console and `doctor` compare the cameras with them."""

import json

import pytest

from clapboard.errors import ClapboardError
from clapboard.images.convert import decode_rgb
from clapboard.messages.protocol.recorder_status import RecorderStatus
from clapboard.messages.streams import ImageMessage
from clapboard.rig.loader import load_rig, parse_rig
from clapboard.station.console.controller import ConsoleController
from clapboard.station.console.recording_monitor import RecordingMonitor
from clapboard.station.console.state import ConsoleRequest
from clapboard.station.doctor.views import check_views
from clapboard.station.views.references import (
    ReferenceView,
    get_views_path,
    read_reference_views,
    write_reference_views,
)
from tests.support.bags import RIG_TEXT, BagBuilder, encode_jpeg, make_sample_times, to_timestamp_ns
from tests.support.scenes import build_fixed_view, convert_to_rgb, render_scene
from tests.support.station.graph import build_snapshot
from tests.support.station.live_recording import CAMERA_TOPIC, add_take, build_session, write_incrementally

RIG = parse_rig(RIG_TEXT, "rig")
[CAMERA] = RIG.cameras
TWO_CAMERA_RIG_TEXT = "features: {observation.images.a: {topic: /a}, observation.images.b: {topic: b}}"


def encode_scene(**options):
    return ImageMessage("jpeg", bytes(encode_jpeg(convert_to_rgb(render_scene(**options)))), is_compressed=True)


def write_references(path, *cameras):
    references = [ReferenceView(build_fixed_view(scene), encode_scene(scene=scene)) for scene in range(len(cameras))]
    write_reference_views(path, dict(zip(cameras, references, strict=True)))


def run_console(directory, views_path, duration_s, get_shift_px, take_s=None, reset_s=None):
    """Record a camera that is shifted by `get_shift_px(time_s)`, and return the console's state by time."""

    def render_frame(index):
        return convert_to_rgb(render_scene(shift=(get_shift_px(index / 30), 0), gain=1 - index % 5 / 50))

    bag = build_session(duration_s, dropout_s=(-1, 99))
    bag.add_images(CAMERA_TOPIC, make_sample_times(duration_s, 30), render_frame)
    monitor = RecordingMonitor(directory, RIG, views_path)
    controller = ConsoleController(RIG, lambda _: None, lambda: 0.0, views_path)
    states = {}
    for time_s in write_incrementally(add_take(bag, *take_s) if take_s else bag, directory, flush_period_s=0.5):
        controller.health.on_recorder_status(RecorderStatus(directory="", flushed_ns=to_timestamp_ns(time_s)), 0.0)
        controller.apply_update(monitor.poll_recording(to_timestamp_ns(time_s)))
        if time_s == reset_s:
            controller.handle_request(ConsoleRequest(action="reset_views"), to_timestamp_ns(time_s))
        states[time_s] = controller.update_state()
    return states


@pytest.mark.slow
def test_console_with_moved_camera_alerts_until_it_is_moved_back(tmp_path):
    views_path = tmp_path / "rig.views.json"
    states = run_console(tmp_path / "first", views_path, 4, lambda _: 0, take_s=(0.6, 2.6))
    assert not any(state.alerts or state.warnings for state in states.values())
    assert decode_rgb(read_reference_views(views_path)[CAMERA].image).shape == (120, 160, 3)
    states = run_console(tmp_path / "second", views_path, 5.1, lambda time_s: 8 if time_s < 2.2 else 0)
    assert states[2.0].alerts[0].startswith(f"{CAMERA} has moved by 5% of the image.")
    assert states[2.0].state == "ready"
    assert states[5.0].alerts == []


def test_console_after_reset_stores_next_good_take(tmp_path):
    write_references(views_path := tmp_path / "rig.views.json", CAMERA)
    states = run_console(tmp_path / "recording", views_path, 6.1, lambda _: 8, take_s=(2.1, 4.1), reset_s=2.5)
    assert states[2.0].alerts
    assert not any(state.alerts for time_s, state in states.items() if time_s >= 2.5)
    assert (read_reference_views(views_path)[CAMERA].view.edges * build_fixed_view(shift=(8, 0)).edges).mean() > 0.7


def test_console_with_newer_views_file_warns_and_preserves_it(tmp_path):
    (views_path := tmp_path / "rig.views.json").write_text('{"format_version": 2}')
    states = run_console(tmp_path / "recording", views_path, 3.6, lambda _: 0, take_s=(0.6, 2.6))
    assert "Upgrade Clapboard" in states[3.5].warnings[0]
    assert json.loads(views_path.read_text()) == {"format_version": 2}


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format_version": 1, "cameras": {"a": {"is_fixed": true, "edges": "AA==", "jpeg": ""}}}']
)
def test_read_reference_views_with_invalid_file_raises(tmp_path, text):
    (path := tmp_path / "rig.views.json").write_text(text)
    with pytest.raises(ClapboardError, match=r"rig\.views\.json"):
        read_reference_views(path)


def test_get_views_path_depends_on_namespace_and_is_none_for_simulation(tmp_path):
    (tmp_path / "rig.yaml").write_text(RIG_TEXT)
    assert get_views_path(load_rig(tmp_path / "rig.yaml"), "/left") == tmp_path / "rig.left.views.json"
    assert get_views_path(load_rig("sim"), "/sim") is None


@pytest.mark.parametrize(
    ("published", "captured", "expected_severities"),
    [
        ({"scene": 0}, {"scene": 1}, ["ok", "ok"]),
        ({"scene": 0, "shift": (0, 8)}, {"scene": 1, "gain": 0}, ["warning", "warning"]),
        ({"scene": 1}, {"scene": 0}, ["error", "error"]),
    ],
)
def test_doctor_views_of_topic_and_device_match_severities(tmp_path, published, captured, expected_severities):
    (tmp_path / "rig.yaml").write_text(TWO_CAMERA_RIG_TEXT)
    rig_file = load_rig(tmp_path / "rig.yaml")
    write_references(tmp_path / "rig.views.json", *rig_file.rig.cameras)
    bag = BagBuilder().add_images("/a", [0, 0.1], lambda _: convert_to_rgb(render_scene(**published)))
    findings = check_views(rig_file, build_snapshot(bag), {"b": encode_scene(**captured)})
    assert [finding.severity for finding in findings] == expected_severities
