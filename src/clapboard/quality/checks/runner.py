"""Runs every check on a dataset: metadata, tables, video, then provenance."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from clapboard.common.names import STATE
from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset.errors import CorruptDatasetError
from clapboard.dataset.lerobot.reader import Dataset, open_dataset
from clapboard.dataset.statistics import FeatureStats, StatisticsAccumulator
from clapboard.quality.checks.episode import MotionBaseline, has_mixed_units
from clapboard.quality.checks.findings import SEVERITIES, Evidence, Finding, Severity, assign_foreign_advice
from clapboard.quality.checks.metadata import check_metadata
from clapboard.quality.checks.remedies import assign_remedies
from clapboard.quality.checks.skipped import (
    MOTION_CHECKS,
    TRACKING_CHECKS,
    VIDEO_FILE_CHECKS,
    VIDEO_MOTION_CHECKS,
    SkippedChecks,
    iter_skipped,
    list_checks,
)
from clapboard.quality.checks.tables.rows import TableCheckJob, check_episode_tables, estimate_dataset_baseline
from clapboard.quality.checks.tables.similarity import check_similarity
from clapboard.quality.checks.tables.statistics import check_statistics, compute_basic_stats

if TYPE_CHECKING:
    from clapboard.dataset.sidecar.model import Sidecar
    from clapboard.quality.checks.video.cameras import CameraAnalyses, CameraLags

# Which video frames are decoded: the values of `--pictures`.
DecodeMode = Literal["none", "sampled", "all"]
JSON_FORMAT_VERSION = 1
# For smaller datasets, starting worker processes costs more time than it saves.
MAX_SERIAL_EPISODE_COUNT = 400
ROWS_PER_JOB = 60_000


@dataclass
class CheckResult:
    """The findings of a dataset, and the intermediate results that the report plots, by index in `Dataset.entries`."""

    dataset_directory: Path
    decode_mode: DecodeMode
    findings: list[Finding] = field(default_factory=list)
    skipped: list[SkippedChecks] = field(default_factory=list)
    # None if the metadata cannot be read.
    dataset: Dataset | None = None
    baseline: MotionBaseline = field(default_factory=MotionBaseline)
    held_out: frozenset[int] = frozenset()
    # Episodes whose rows are complete and finite.
    valid_episodes: set[int] = field(default_factory=set)
    # By feature key, computed from the rows of the training episodes.
    training_stats: dict[str, FeatureStats] = field(default_factory=dict)
    # By camera key.
    camera_lags: "dict[str, CameraLags]" = field(default_factory=dict)
    sidecar: "Sidecar | None" = None

    def count_findings(self, severity: Severity) -> int:
        """Return the number of findings with `severity`."""
        return sum(finding.severity == severity for finding in self.findings)

    def group_by_episode(self) -> list[list[Finding]]:
        """Return the findings of each episode, most severe first. Findings about the whole dataset are omitted."""
        findings_by_episode = defaultdict(list)
        for finding in self.findings:
            findings_by_episode[finding.episode].append(finding)
        return [findings_by_episode[entry.index] for entry in self.dataset.entries] if self.dataset else []

    def get_episode_statuses(self) -> list[str]:
        """Return "error", "warning" or "ok" for each episode. Findings about the whole dataset do not count."""
        severities = [findings[0].severity if findings else "info" for findings in self.group_by_episode()]
        return ["ok" if severity == "info" else severity for severity in severities]

    def to_json(self) -> dict[str, Any]:
        """Return the output of `clapboard check --json`."""
        return {
            "format_version": JSON_FORMAT_VERSION,
            "dataset": str(self.dataset_directory),
            "pictures": self.decode_mode,
            "counts": {severity: self.count_findings(severity) for severity in SEVERITIES},
            "episodes": self.get_episode_statuses(),
            "findings": [finding.to_json() for finding in self.findings],
            "skipped": [entry.to_json() for entry in self.skipped],
        }


def check_dataset(
    dataset_directory: Path,
    decode_mode: DecodeMode = "sampled",
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> CheckResult:
    """Run every check on a LeRobot dataset with up to `workers` processes. The findings are sorted by severity.

    Corrupt files produce findings. ClapboardError is raised only if `dataset_directory` is not a dataset, or has an
    unknown version.
    """
    result = CheckResult(dataset_directory.expanduser(), decode_mode)
    _run_checks(result, workers, progress)
    if result.sidecar is None:
        result.findings = assign_foreign_advice(result.findings)
    if result.dataset is not None:
        result.findings = assign_remedies(result.findings, result.dataset)
    # Reports are shared, so they name files relative to the dataset.
    prefix = f"{result.dataset_directory}/"
    result.findings = sorted(
        (replace(finding, message=finding.message.removeprefix(prefix)) for finding in result.findings),
        key=lambda finding: (SEVERITIES.index(finding.severity), finding.episode is not None, finding.episode),
    )
    return result


def _run_checks(result: CheckResult, workers: int | None, progress: Progress) -> None:
    """Fill in `result` for its `dataset_directory`."""
    try:
        dataset = open_dataset(result.dataset_directory)
        # Episode entries are read lazily, and every check needs them.
        len(dataset)
    except CorruptDatasetError as error:
        result.findings.append(Finding("unreadable_metadata", "error", error.cause))
        result.skipped += [
            SkippedChecks(list_checks(evidence, ["unreadable_metadata"]), "The metadata cannot be read.")
            for evidence in get_args(Evidence)
        ]
        return
    result.dataset = dataset
    tasks = _run_metadata_checks(result, dataset)
    row_counts = _run_table_checks(result, dataset, tasks, workers, progress)
    if dataset.spec.cameras:
        _run_video_checks(result, dataset, row_counts, workers, progress)
    # Most datasets have no sidecar, and reading one imports pydantic.
    if any(dataset.directory.glob("meta/clapboard*")):
        from clapboard.quality.checks.provenance import check_provenance

        findings, result.sidecar = check_provenance(dataset)
        result.findings += findings
        if result.sidecar is None and findings:
            reason = "The sidecar is unreadable or describes other episodes."
            result.skipped.append(SkippedChecks(list_checks("recording", ["edited"]), reason))


def _run_metadata_checks(result: CheckResult, dataset: Dataset) -> dict[int, str] | None:
    """Add the metadata findings to `result`. Return the tasks by task index, or None if they cannot be read."""
    tasks = None
    try:
        tasks = dataset.tasks
    except CorruptDatasetError as error:
        result.findings.append(Finding("unreadable_metadata", "error", error.cause))
    try:
        result.held_out = dataset.held_out
    except CorruptDatasetError as error:
        result.findings.append(Finding("unreadable_metadata", "error", error.cause))
    result.findings += check_metadata(dataset, tasks)
    return tasks


def _run_table_checks(
    result: CheckResult, dataset: Dataset, tasks: dict[int, str] | None, workers: int | None, progress: Progress
) -> dict[int, int]:
    """Add the table findings to `result`. Return the row count of each readable episode, by episode index."""
    result.baseline = estimate_dataset_baseline(dataset)
    result.findings += result.baseline.findings
    indices, total_row_count = range(len(dataset)), sum(entry.length for entry in dataset.entries)
    batch_size = max(ROWS_PER_JOB * len(dataset) // max(total_row_count, 1), 1)
    jobs = (
        TableCheckJob(dataset, indices[start : start + batch_size], result.baseline, tasks)
        for start in indices[::batch_size]
    )
    batches = map_jobs(check_episode_tables, jobs, workers if len(dataset) > MAX_SERIAL_EPISODE_COUNT else 1)

    row_counts, signatures, episode_stats = {}, {}, {}
    unchecked_indices, mixed_unit_indices = [], []
    with StatisticsAccumulator() as training_rows:
        for index, episode in enumerate(episode for batch in batches for episode in batch):
            progress("Reading tables", index + 1, len(dataset))
            result.findings += episode.findings
            if not episode.row_count:
                continue
            row_counts[index] = episode.row_count
            if not episode.is_motion_checked:
                unchecked_indices.append(index)
            elif has_mixed_units(episode.findings):
                mixed_unit_indices.append(index)
            if episode.signature:
                signatures[index] = episode.signature
            if episode.values is None:
                continue
            episode_stats[index] = {key: compute_basic_stats(values) for key, values in episode.values.items()}
            if index not in result.held_out:
                training_rows.add_rows(episode.values, episode.row_count)
            has_declared_columns = all(finding.check != "columns" for finding in episode.findings)
            if has_declared_columns and episode.row_count == dataset.entries[index].length:
                result.valid_episodes.add(index)
        result.training_stats = training_rows.compute_stats() if training_rows.row_count else {}
    result.findings += check_statistics(dataset, episode_stats, result.training_stats, result.held_out)
    result.findings += check_similarity(dataset, row_counts, signatures, result.held_out)
    unreadable_indices, table_checks = set(indices) - row_counts.keys(), list_checks("tables", ["unreadable_table"])
    result.skipped += [
        *iter_skipped(dataset, unreadable_indices, table_checks, "The table cannot be read."),
        *iter_skipped(dataset, unchecked_indices, MOTION_CHECKS, "The state or the action has too few usable rows."),
        *iter_skipped(dataset, mixed_unit_indices, TRACKING_CHECKS, "The state or the action is in another unit."),
    ]
    if row_counts and len(episode_stats) < len(dataset):
        reason = "The stored values can be compared only if the rows of every episode are readable and finite."
        result.skipped.append(SkippedChecks(("statistics", "episode_statistics", "statistics_leak"), reason))
    return row_counts


def _run_video_checks(
    result: CheckResult, dataset: Dataset, row_counts: dict[int, int], workers: int | None, progress: Progress
) -> None:
    """Add the findings of the video files and, unless `result.decode_mode` is "none", of their frames."""
    from clapboard.quality.checks.video.files import check_video_files

    index_only = result.decode_mode == "none"
    findings, keyframe_rows = check_video_files(dataset, row_counts, workers, progress, index_only=index_only)
    result.findings += findings
    if index_only:
        checks = list_checks("video", VIDEO_FILE_CHECKS)
        result.skipped.append(SkippedChecks(checks, "With --pictures none, no frame is decoded."))
        return
    from clapboard.quality.checks.video.cameras import analyze_cameras, check_cameras, collect_lags

    complete_indices = {index for index, count in row_counts.items() if count == dataset.entries[index].length}
    analyses = analyze_cameras(
        dataset,
        result.baseline,
        complete_indices,
        keyframe_rows,
        workers,
        progress,
        decode_all=result.decode_mode == "all",
    )
    result.camera_lags = {camera: collect_lags(by_episode) for camera, by_episode in analyses.items()}
    result.findings += check_cameras(dataset, analyses, result.camera_lags)
    result.skipped += _iter_skipped_video_checks(dataset, analyses)


def _iter_skipped_video_checks(dataset: Dataset, analyses: "CameraAnalyses") -> Iterator[SkippedChecks]:
    """Yield the checks of decoded frames that `analyses` is insufficient for."""
    frame_checks = list_checks("video", VIDEO_FILE_CHECKS)
    for camera in dataset.spec.cameras:
        if camera not in analyses:
            yield SkippedChecks(frame_checks, f"{camera} is a depth camera, whose frames are not checked.")
            continue
        decoded_indices = {index for index, analysis in analyses[camera].items() if not analysis.failure}
        reason = f"{camera} has an error that prevents decoding all of its frames."
        yield from iter_skipped(dataset, set(range(len(dataset))) - decoded_indices, frame_checks, reason)
    videos = [(index, analysis) for by_index in analyses.values() for index, analysis in by_index.items()]
    indices = {index for index, analysis in videos if not analysis.has_joints}
    yield from iter_skipped(dataset, indices, VIDEO_MOTION_CHECKS, f"There is no usable {STATE} to compare with.")
