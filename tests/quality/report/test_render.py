"""The HTML report of `clapboard check`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.dataset.sidecar.manifest import find_edits
from clapboard.quality.checks.findings import CHECKS, Finding
from clapboard.quality.checks.runner import CheckResult, check_dataset
from clapboard.quality.report.render import MAX_EXPANDED_FINDINGS, write_report
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize
from tests.support.command import run_clapboard
from tests.support.datasets import DEPTH_SPEC, NUMERIC_SPEC, make_episodes, write_dataset
from tests.support.quality.demonstrations import simulate_demonstrations, write_demonstrations
from tests.support.quality.faults import FAULTS, FaultTarget
from tests.support.web.legibility import assert_legible

# Text that HTML, Matplotlib or Jinja would interpret if it were not escaped.
MARKUP_TASK = '</title><img src=x onerror="document.title=1"> $\\frac$ {{ 7*7 }} 放下'
MARKUP_JOINT_NAME = "<i>$\\x$"
MARKUP_DATASET_NAME = "<b>cubes"


def render_report(result, directory):
    write_report(result, directory / "report.html", workers=1)
    return (directory / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def faulty_dataset(tmp_path_factory):
    """A dataset whose names contain markup, and the index of its episode with a NaN, a frozen and a black camera."""
    demonstrations = [
        replace(clean, task=MARKUP_TASK, joint_names=(MARKUP_JOINT_NAME, *clean.joint_names[1:]))
        for clean in simulate_demonstrations(0, (64, 48), count=3)
    ]
    target = FaultTarget(
        tmp_path_factory.mktemp("markup") / MARKUP_DATASET_NAME, demonstrations, np.random.default_rng(0)
    )
    FAULTS["frozen_camera"].inject(target)
    (other_camera,) = target.episode.frames.keys() - {target.camera}
    target.episode.frames[other_camera][:20] = [np.zeros((48, 64, 3), np.uint8)] * 20
    write_demonstrations(target.directory, target.demonstrations)
    FAULTS["non_finite_value"].inject(target)
    return target.directory, target.episode_index


@pytest.fixture(scope="module")
def markup_report(faulty_dataset):
    """The URI of the report of `faulty_dataset`, and the index of its defective episode."""
    directory, episode_index = faulty_dataset
    render_report(check_dataset(directory, workers=1), directory.parent)
    return (directory.parent / "report.html").as_uri(), episode_index


@pytest.mark.slow
def test_report_of_clapboard_export_shows_alignment(tmp_path):
    dataset_directory, report_path = tmp_path / "dataset", tmp_path / "report.html"
    synthesize(tmp_path / "recording", Scenario(("success",) * 2, size=(160, 120), wrist=Timing(latency_ms=80)))
    run_clapboard("export", tmp_path / "recording", "--out", dataset_directory, "--workers", 1)
    output = run_clapboard("check", dataset_directory, "--html", report_path).stdout
    assert "Checked 2 episodes: 0 errors, 0 warnings." in output
    html = report_path.read_text(encoding="utf-8")
    assert "Applied latency" in html
    assert "measured from the stored video" in html
    assert "After: as exported" in html
    assert str(tmp_path) not in html
    assert not find_edits(dataset_directory)


@pytest.mark.slow
@pytest.mark.parametrize("corrupt_name", [layout.INFO_FILE, layout.TASKS_FILE, "data", "videos"])
def test_report_of_corrupt_dataset_is_rendered(corrupt_name, tmp_path):
    write_dataset(tmp_path / "dataset", make_episodes((12,), DEPTH_SPEC), DEPTH_SPEC)
    path = tmp_path / "dataset" / corrupt_name
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.write_text("{")
    assert "to fix before training" in render_report(check_dataset(tmp_path / "dataset", workers=1), tmp_path)


@pytest.mark.slow
def test_report_of_500_flagged_episodes_is_small_and_separates_units(tmp_path):
    episodes = make_episodes([10] * 500, NUMERIC_SPEC)
    for episode in episodes:
        episode.values[ACTION] = np.degrees(episode.values[STATE])
    write_dataset(tmp_path / "dataset", episodes, NUMERIC_SPEC)
    result = check_dataset(tmp_path / "dataset", workers=2)
    assert "ok" not in result.get_episode_statuses()
    html = render_report(result, tmp_path)
    assert len(html) < 1_000_000
    assert "elbow (state)" in html
    assert "elbow (action)" in html


@pytest.mark.browser
def test_report_in_browser_is_self_contained(markup_report, page):
    (uri, _), requested_urls = markup_report, []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(uri)
    assert [url for url in requested_urls if not url.startswith("data:")] == [uri]
    worst_episode = page.locator("#episodes ~ details").first
    assert worst_episode.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [64] * 8
    assert worst_episode.locator("svg").count() == 3


@pytest.mark.browser
def test_report_in_browser_shows_markup_as_text(markup_report, page):
    uri, episode_index = markup_report
    page.goto(uri)
    assert page.locator("h1").inner_text() == MARKUP_DATASET_NAME
    worst_episode = page.locator("#episodes ~ details").first
    assert f"Episode {episode_index}" in worst_episode.inner_text()
    assert MARKUP_TASK in worst_episode.inner_text()
    assert MARKUP_JOINT_NAME in worst_episode.locator(".panels").inner_text()


@pytest.mark.browser
def test_report_with_missing_tables_checks_video_and_lists_skipped_checks(faulty_dataset, page, tmp_path):
    directory = shutil.copytree(faulty_dataset[0], tmp_path / "dataset", ignore=shutil.ignore_patterns("data"))
    output = run_clapboard("check", directory, "--html", tmp_path / "report.html", "--workers", 1, status=1).stdout
    assert "skipped: frozen, picture_lag, unrelated_pictures (video)" in output
    assert output.endswith("Some checks were skipped.\n")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".tiles .card", has_text="Video").locator(".badge").last.inner_text() == "checks skipped"
    assert "There is no usable observation.state" in page.locator("#skipped + section").inner_text()
    assert "is black" in page.locator("#findings ~ details", has_text="Black").first.inner_text()
    assert_legible(page, "report_skipped")


@pytest.mark.browser
def test_report_of_episode_with_nan_also_shows_frozen_camera_and_advice(faulty_dataset, markup_report, page):
    page.goto(markup_report[0])
    card = page.locator("#episodes ~ details", has_text="is frozen while the arm moves").first.inner_text()
    assert f"Episode {faulty_dataset[1]}" in card
    assert CHECKS["not_finite"].advice in card
    assert CHECKS["frozen"].advice in card
    assert_legible(page, "report")


@pytest.mark.browser
def test_report_with_one_error_in_ten_episodes_expands_its_group(page, tmp_path):
    findings = [Finding("spike", "error", f"Spike {index}.", episode=index) for index in range(10)]
    render_report(CheckResult(tmp_path / "dataset", "sampled", findings), tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".advice").is_visible()
    assert page.locator(".finding:visible").count() == MAX_EXPANDED_FINDINGS
    page.click("summary:text('5 more')")
    assert page.locator(".finding:visible").count() == 10


def test_check_without_decoding_lists_skipped_checks_in_json(faulty_dataset):
    skipped = check_dataset(faulty_dataset[0], "none", workers=1).to_json()["skipped"]
    assert [(entry["evidence"], entry["episodes"]) for entry in skipped] == [("tables", None), ("video", None)]
    assert {"frozen", "black"} < set(skipped[1]["checks"])
