"""`clapboard push` against a fake Hub on loopback."""

import getpass
import json
import os
import shutil
import socket

import pytest
from ruamel.yaml import YAML

from clapboard import ClapboardError, open_dataset
from clapboard.dataset.sidecar.model import SIDECAR_FILE, read_sidecar
from clapboard.export.hub.upload import plan_push
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from tests.support.bags import RIG_TEXT, BagBuilder
from tests.support.command import run_clapboard_process
from tests.support.datasets import assert_dataset, make_episodes, write_dataset
from tests.support.hub import FakeHub

REPO_ID = "lab/cubes"
TAG = "v3.0"
PRIVATE_TEXTS = ("zelda", "bench-pc-7", "bench_pc_7", "sore wrist", "home-office")


@pytest.fixture
def hub():
    with FakeHub() as hub:
        yield hub
        hub.shutdown()


@pytest.fixture
def run_push(hub, tmp_path):
    """Run the command against `hub`. It needs a new process, because the Hub client reads its endpoint on import."""

    def run_against_hub(directory, *options, status=0, **environment_overrides):
        environment = os.environ | hub.build_environment(tmp_path / "huggingface") | environment_overrides
        return run_clapboard_process("push", directory, REPO_ID, *options, status=status, env=environment)

    return run_against_hub


@pytest.fixture
def directory(tmp_path):
    write_dataset(tmp_path / "dataset")
    return tmp_path / "dataset"


@pytest.fixture(scope="module")
def private_export(tmp_path_factory):
    """An export with PRIVATE_TEXTS in every field and file that can hold them."""
    parent = tmp_path_factory.mktemp("home-office")
    bag, times_s = BagBuilder(), [step / 100 for step in range(200)]
    bag.add_images("/zelda/cam/compressed", [step / 30 for step in range(60)])
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, times_s, ["a", "b"], [(time_s, -time_s) for time_s in times_s])
    bag.add_mark(0.1, "meta", operator="Zelda", robot_id="bench-pc-7", note=f"sore wrist, see {parent}")
    bag.add_mark(0.2, "start", task="stack")
    bag.add_mark(1.5, "stop", success=True)
    bag.write_recording(parent / "zelda_bench-pc-7", RIG_TEXT.replace("/cam", "/zelda/cam"))
    export_dataset([parent / "zelda_bench-pc-7"], ExportSettings(parent / "data", worker_count=1))
    (parent / "data/notes.txt").write_text("zelda's password")
    return parent / "data"


def download_dataset(hub, directory):
    """Write the tagged commit of `hub` to `directory`, and open it."""
    for name, content in hub.commits[hub.tags[TAG]].items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return open_dataset(directory)


def add_previous_version(hub):
    """Give `hub` a tagged commit that is not its latest. Returns the tags."""
    hub.commits += [dict(hub.commits[0]), dict(hub.commits[0])]
    hub.tags[TAG] = 1
    return dict(hub.tags)


@pytest.mark.slow
def test_first_push_creates_private_tagged_dataset(hub, run_push, directory, tmp_path):
    assert run_push(directory).stdout.strip() == f"{hub.url}/datasets/{REPO_ID}"
    assert hub.is_private
    assert_dataset(download_dataset(hub, tmp_path / "download"), make_episodes())


@pytest.mark.slow
def test_second_push_moves_tag_and_deletes_only_stale_files(hub, run_push, directory, tmp_path):
    run_push(directory)
    hub.commits.append(hub.commits[-1] | {"LICENSE": b"added on the Hub"})
    episodes = make_episodes([5], seed=1)
    write_dataset(tmp_path / "smaller", episodes)
    run_push(tmp_path / "smaller")
    assert_dataset(download_dataset(hub, tmp_path / "download"), episodes)
    assert len(list((tmp_path / "download").rglob("*.mp4"))) == 2
    assert {"LICENSE", ".gitattributes"} <= hub.commits[-1].keys()


@pytest.mark.slow
def test_public_push_with_license_publishes_repository_and_card(hub, run_push, directory):
    hub.is_private = True
    run_push(directory, "--license", "mit", "--public")
    header = YAML().load(hub.commits[-1]["README.md"].decode().split("---\n")[1])
    assert not hub.is_private
    assert header["license"] == "mit"
    assert header["tags"][0] == "LeRobot"
    assert header["task_categories"] == ["robotics"]


@pytest.mark.slow
def test_push_sends_no_path_host_or_user_name(hub, run_push, private_export):
    assert "notes.txt" in run_push(private_export).stderr
    sent_bytes = b"\n".join([*hub.raw_requests, *hub.commits[-1].values()]).lower()
    private_texts = (*PRIVATE_TEXTS, str(private_export.parents[1]).lower())
    assert [text for text in private_texts if text.encode() in sent_bytes] == []


@pytest.mark.slow
def test_pushed_sidecar_keeps_version_times_and_latencies(hub, run_push, private_export, tmp_path):
    run_push(private_export)
    download_dataset(hub, tmp_path / "download")
    original, redacted = read_sidecar(private_export), read_sidecar(tmp_path / "download")
    assert redacted.content_version == original.content_version
    assert original.content_version in (tmp_path / "download/README.md").read_text()
    assert redacted.episodes[0].start_ns == original.episodes[0].start_ns
    assert redacted.recordings[0].latency.keys() == original.recordings[0].latency.keys()


def test_redacted_sidecar_has_stored_keys_without_free_text(private_export):
    (recording,) = json.loads(plan_push(open_dataset(private_export), REPO_ID).files[SIDECAR_FILE])["recordings"]
    (latency,) = recording["latency"].values()
    expected_keys = {"name", "content_id", "start_ns", "is_ours", "rig", "true_stamps", "latency"}
    assert recording.keys() == {*expected_keys, "rotation_references", "image_age_ms"}
    assert "note" not in latency


@pytest.mark.parametrize(("module", "function_name"), [(socket, "gethostname"), (getpass, "getuser")])
def test_redacted_sidecar_omits_host_and_user_name_from_topics(private_export, module, function_name, monkeypatch):
    monkeypatch.setattr(module, function_name, lambda: "joint-states")
    sidecar_text = plan_push(open_dataset(private_export), REPO_ID).files[SIDECAR_FILE].decode()
    assert "joint_states" not in sidecar_text
    assert "/command" in sidecar_text


@pytest.mark.slow
def test_push_to_public_repository_without_flag_sends_nothing(hub, run_push, directory):
    hub.is_private = False
    assert "Add --public" in run_push(directory, status=2).stderr
    assert not hub.blobs
    assert len(hub.commits) == 1


@pytest.mark.slow
def test_push_with_invalid_token_advises_login(run_push, directory):
    assert "token that may write to lab/cubes" in run_push(directory, status=2, HF_TOKEN="hf_wrong").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "value"),
    [("rejects_commits", True), ("rejects_tag_deletion", True), ("rejected_tag_creation_count", 1)],
)
def test_failed_push_leaves_tag_on_previous_commit(hub, run_push, directory, failure, value):
    previous_tags = add_previous_version(hub)
    setattr(hub, failure, value)
    assert "Push again to resume" in run_push(directory, status=2).stderr
    assert hub.tags == previous_tags


@pytest.mark.slow
def test_push_that_cannot_restore_tag_reports_it_and_can_be_retried(hub, run_push, directory):
    add_previous_version(hub)
    hub.rejected_tag_creation_count = 2
    assert f"the tag {TAG} of {REPO_ID} could be neither moved nor restored" in run_push(directory, status=2).stderr
    run_push(directory)
    assert hub.tags == {TAG: len(hub.commits) - 1}


@pytest.mark.slow
def test_dry_run_lists_files_without_any_request(hub, run_push, directory):
    assert "meta/info.json" in run_push(directory, "--dry-run").stdout.splitlines()
    assert hub.raw_requests == []


@pytest.mark.slow
def test_push_without_token_fails_before_any_request(hub, run_push, directory):
    assert "hf auth login" in run_push(directory, status=2, HF_TOKEN="").stderr
    assert hub.raw_requests == []


def test_plan_push_without_owner_raises(directory):
    with pytest.raises(ClapboardError, match="Give OWNER/NAME"):
        plan_push(open_dataset(directory), "cubes")


def test_plan_push_with_local_path_in_readme_raises(directory):
    (directory / "README.md").write_text("Recorded into /home/zelda/bags")
    with pytest.raises(ClapboardError, match=r"README\.md holds a local path"):
        plan_push(open_dataset(directory), REPO_ID)


def test_plan_push_with_missing_video_raises(directory):
    next(directory.rglob("*.mp4")).unlink()
    with pytest.raises(ClapboardError, match="is missing"):
        plan_push(open_dataset(directory), REPO_ID)


def test_plan_push_with_link_to_outside_file_raises(directory, tmp_path):
    video_path = next(directory.rglob("*.mp4"))
    video_path.symlink_to(shutil.move(video_path, tmp_path / "outside.mp4"))
    with pytest.raises(ClapboardError, match="link to a file outside the dataset"):
        plan_push(open_dataset(directory), REPO_ID)
