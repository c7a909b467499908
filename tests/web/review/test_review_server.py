"""The responses and the access control of the review server."""

import json
import shutil
import socket
import uuid
from contextlib import contextmanager

import cv2
import httpx
import numpy as np
import pytest

from clapboard.episodes.corrections.store import get_corrections_path
from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
from clapboard.export.pipeline import preview_export
from clapboard.export.settings import ExportSettings
from clapboard.web.access_control import is_loopback
from clapboard.web.review.plot_data import build_plot_series
from tests.support.bags import (
    JOINT_NAMES,
    RIG_TEXT,
    BagBuilder,
    make_numbered_image,
    make_sample_times,
    read_image_number,
    to_timestamp_ns,
)
from tests.support.command import run_clapboard, run_clapboard_process
from tests.support.episodes.takes import build_ten_second_bag, load_timeline
from tests.support.images import encode_video_packets
from tests.support.ros import wait_until
from tests.support.web.review import build_three_take_bag, serve_review

DISCARD_EDIT = {"kind": "label", "takes": [0], "outcome": "discarded"}


@contextmanager
def connect_client(*recordings, **settings):
    with serve_review(*recordings, **settings) as url:
        origin = url.split("/?")[0].rstrip("/")
        with httpx.Client(base_url=origin, headers={"Origin": origin}, trust_env=False, timeout=90) as client:
            client.page_url = url
            yield client


def build_edit_request(revision, edit):
    return {"request_id": uuid.uuid4().hex, "changes": [{"recording": 0, "revision": revision, "edit": edit}]}


def post_edit(client, edit, **options):
    revision = client.get("/api/recordings/0").json()["revision"]
    return client.post("/api/edits", json=build_edit_request(revision, edit), **options)


def wait_for_export(client):
    return wait_until(lambda: (job := client.get("/api/export").json())["phase"] != "running" and job)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return build_three_take_bag().write_recording(tmp_path_factory.mktemp("review") / "monday")


@pytest.fixture(scope="module")
def client(directory):
    """A shared client, for requests that must not create or change any file."""
    with connect_client(directory, output_directory=directory.parent / "exports" / "dataset") as shared_client:
        yield shared_client
    assert [path.name for path in directory.parent.iterdir()] == ["monday"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.invalid"},
        {"Origin": "http://127.0.0.1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.invalid", "Origin": "http://other.invalid"},
        {"Host": "localhost.other.invalid", "Origin": "http://localhost.other.invalid"},
    ],
)
def test_request_from_other_origin_or_host_is_forbidden(client, headers):
    assert client.get("/api/recordings/0/cameras/0/0", headers=headers).status_code == 403
    assert post_edit(client, DISCARD_EDIT, headers=headers).status_code == 403
    assert client.post("/api/export", json={"name": "dataset"}, headers=headers).status_code == 403


def test_post_without_origin_is_forbidden(client):
    request = client.build_request("POST", "/api/export", json={"name": "dataset"})
    del request.headers["Origin"]
    assert client.send(request).status_code == 403


def test_page_policy_forbids_foreign_scripts_and_framing(client):
    policy = client.get("/").headers["Content-Security-Policy"]
    assert "script-src 'self';" in policy
    assert "frame-ancestors 'none'" in policy
    assert client.base_url.host == "127.0.0.1"


def test_is_loopback_accepts_only_loopback_hosts():
    assert all(map(is_loopback, ["localhost", "127.0.0.1", "::1"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "station"]))


def test_token_url_sets_cookie_and_redirects(directory):
    with connect_client(directory, require_token=True) as client:
        assert client.get("/api/recordings").status_code == 403
        assert client.get("/", params={"token": "wröng"}).status_code == 403
        assert client.get(client.page_url).headers["Location"] == "/"
        assert client.get("/api/recordings").json() == ["monday"]


@pytest.mark.parametrize(
    "path",
    [
        "/api/recordings/1",
        "/api/recordings/-1",
        "/api/recordings/monday",
        "/api/recordings/0/cameras/1",
        "/api/recordings/0/cameras/0/-1",
        "/api/recordings/0/cameras/0/301",
        "/api/recordings/0/values?time_s=nan",
        "/api/recordings/0/proposals?rest_s=-1",
        "/api/recordings/0/findings?start_s=2&end_s=1",
        "/static/%2e%2e/app.py",
    ],
)
def test_invalid_path_or_query_is_rejected(client, path):
    assert client.get(path).status_code in (400, 404, 422)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"kind": "move", "take": 0, "end_s": 5}, "overlap take 1"),
        ({"kind": "move", "take": 0, "end_s": 0.5}, "end after it starts"),
        ({"kind": "move", "take": 0, "end_s": 1e30}, "end_s"),
        ({"kind": "split", "take": 0, "time_s": 1}, "between its start and its end"),
        ({"kind": "add", "start_s": 20, "end_s": 21}, "within the recording"),
        ({"kind": "label", "takes": [0, 9], "task": "pour"}, "no take 9"),
        ({"kind": "label", "takes": [0], "task": " "}, "task"),
        ({"kind": "checkout", "revision": "unknown"}, "undo"),
    ],
)
def test_invalid_edit_is_rejected_with_cause(client, edit, cause):
    assert cause in post_edit(client, edit).json()["error"]


@pytest.mark.parametrize("name", ["../beside", "a/b", "..", ".hidden", " ", "a\0b"])
def test_export_name_that_is_not_a_directory_name_is_rejected(client, name):
    assert "not a valid directory name" in client.post("/api/export", json={"name": name}).json()["error"]


def test_export_into_nonempty_directory_changes_nothing(directory, tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.txt").write_text("mine")
    with connect_client(directory, output_directory=tmp_path / "dataset") as client:
        assert client.post("/api/export", json={"name": "thesis", "replace": True}).status_code == 422
        client.post("/api/export", json={"name": "thesis"})
        assert "is not empty" in wait_for_export(client)["error"]
    assert [path.name for path in tmp_path.rglob("*")] == ["thesis", "draft.txt"]


@pytest.mark.slow
def test_copies_are_reviewed_once_and_export_lists_the_edit(directory, tmp_path):
    original = shutil.copytree(directory, tmp_path / "bags" / "monday")
    get_corrections_path(original).write_text('{"segment": "marks"}')
    shutil.copytree(original, tmp_path / "bags" / "monday_copy")
    with connect_client(tmp_path / "bags", output_directory=tmp_path / "dataset") as client:
        assert client.get("/api/recordings").json() == ["monday"]
        client.post("/api/export", json={"name": "dataset"})
        assert wait_for_export(client)["episode_count"] == 2
        post_edit(client, DISCARD_EDIT)
        client.post("/api/export", json={"name": "dataset"})
        assert wait_for_export(client)["changes"] == [
            "Takes: 0 added, 0 changed, 1 removed.",
            "monday, take 0, removed: discarded.",
        ]


def test_summary_and_capture_times_match_export(tmp_path):
    bag = BagBuilder().add_images(
        "/cam/compressed", np.r_[make_sample_times(4.5, 30), make_sample_times(10, 30, 5.2)], delay_s=0.12
    )
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(10, 30), JOINT_NAMES, lambda time_s: [time_s, 0], delay_s=0)
    bag.add_mark(1, "start").add_mark(2, "stop").add_mark(3, "start").add_mark(7, "stop").add_mark(8, "start")
    directory = bag.write_recording(
        tmp_path / "monday", RIG_TEXT.replace("compressed}", "compressed, latency_ms: 100}")
    )
    settings = {"segmentation": SegmentationSettings(task="wave"), "acceptance": AcceptanceRules(on_gap="split")}
    with connect_client(directory, **settings) as client:
        (summary,) = post_edit(client, {"kind": "add", "start_s": 2.2, "end_s": 2.8}).json()
        exposures_s = np.frombuffer(client.get("/api/recordings/0/cameras/0").content)
    exported = preview_export([directory], ExportSettings(**settings), None).sidecar
    accepted = [(take["number"], take["task"]) for take in summary["takes"] for _ in range(take["episode_count"])]
    assert accepted == [(episode.take_number, episode.task) for episode in exported.episodes]
    assert len(accepted) == 4
    assert [exclusion["message"] for take in summary["takes"] for exclusion in take["exclusions"]] == [
        entry.reason for entry in exported.excluded_takes
    ]
    assert exposures_s[33] == pytest.approx(1)
    assert [(gap["start_s"], gap["end_s"]) for gap in summary["gaps"]] == [pytest.approx((4.4, 5.1))]


def test_video_frames_are_correct_in_any_request_order(tmp_path):
    bag = BagBuilder()
    for frame, packet in enumerate(
        encode_video_packets("h264", [make_numbered_image(frame) for frame in range(120)])[0]
    ):
        fields = {"format": packet.encoding, "data": packet.data}
        bag.add_stamped_message("/cam/compressed", "sensor_msgs/msg/CompressedImage", frame / 30, fields)
    directory = bag.write_recording(
        tmp_path / "monday", "fps: 30\nfeatures: {observation.images.world: {topic: /cam/compressed}}"
    )
    with connect_client(directory) as client:
        for frame in (5, 6, 9, 9, 94, 95, 119, 3):
            jpeg = client.get(f"/api/recordings/0/cameras/0/{frame}").content
            assert read_image_number(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)) == frame
        assert client.get("/api/recordings/0/findings?start_s=0&end_s=2").json()["findings"] == []


def test_downsampled_plot_preserves_spike_and_dropout(tmp_path):
    bag = BagBuilder().add_images("/cam/compressed", [0, 10])
    times_s = np.r_[make_sample_times(4, 100), make_sample_times(10, 100, 6)]
    bag.add_joint_states(
        "/joint_states", times_s, JOINT_NAMES, lambda time_s: [9.0 * (abs(time_s - 2) < 0.001), time_s]
    )
    bag.add_joint_states("/command", [1, 3], JOINT_NAMES, lambda time_s: [time_s, 0])
    rig = RIG_TEXT.replace("/command,", "/command, on_silence: hold, initial: 0,")
    state, action = build_plot_series(
        load_timeline(bag.write_recording(tmp_path / "monday", rig)),
        to_timestamp_ns(0),
        to_timestamp_ns(10),
        20,
        to_timestamp_ns(0),
    )
    assert len(state["times_s"]) <= 44
    assert max(state["values"][0]) == 9
    assert [(state["times_s"][index - 1], state["times_s"][index]) for index in state["break_indexes"]] == [(4, 6)]
    assert not action["break_indexes"]
    assert action["times_s"][-1] == 10
    assert action["values"][0][-1] == 3


def test_edit_with_corrupt_corrections_file_leaves_it_unchanged(tmp_path):
    directory = build_ten_second_bag().write_recording(tmp_path / "monday")
    with connect_client(directory) as client:
        request = build_edit_request(client.get("/api/recordings/0").json()["revision"], DISCARD_EDIT)
        get_corrections_path(directory).write_text("{")
        assert "clapboard.corrections.json" in client.post("/api/edits", json=request).json()["error"]
    assert get_corrections_path(directory).read_text() == "{"


@pytest.mark.slow
def test_review_command_with_invalid_options_names_the_fix(directory):
    assert "Name the recordings" in run_clapboard_process("review", status=2).stderr
    assert "--rig" in run_clapboard_process("review", "--live", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            "--port" in run_clapboard_process("review", directory, "--port", listener.getsockname()[1], status=2).stderr
        )


@pytest.mark.slow
def test_idle_finding_uses_state_as_check_does(tmp_path):
    times_s = make_sample_times(12, 30)
    bag = BagBuilder().add_images("/cam/compressed", times_s).add_mark(0.5, "start", task="wave").add_mark(11.5, "stop")
    # The command oscillates throughout, but the arm starts to move only after eight seconds.
    bag.add_joint_states("/command", times_s, JOINT_NAMES, lambda time_s: [np.sin(2 * time_s), np.cos(2 * time_s)])
    bag.add_joint_states("/joint_states", times_s, JOINT_NAMES, lambda time_s: [np.sin(2 * max(time_s - 8, 0)), 1])
    directory = bag.write_recording(tmp_path / "monday")
    with connect_client(directory) as client:
        (take,) = client.get("/api/recordings/0").json()["takes"]
        interval = {"start_s": take["start_s"], "end_s": take["end_s"]}
        review_findings = client.get("/api/recordings/0/findings", params=interval).json()["findings"]
    run_clapboard("export", directory, "--out", tmp_path / "dataset", "--workers", 1)
    check_findings = json.loads(run_clapboard("check", tmp_path / "dataset", "--json").stdout)["findings"]
    (idle_finding,) = [finding for finding in check_findings if finding["check"].startswith("idle")]
    assert idle_finding["message"] in [finding["message"] for finding in review_findings]
