"""Renders the report as one HTML file that needs no network, runs no script, and has a bounded size."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from clapboard import __version__
from clapboard.common.files.operations import write_atomically
from clapboard.common.files.output_guard import FileKind, require_outside, validate_output_file
from clapboard.common.process_pool import map_jobs
from clapboard.dataset.lerobot.layout import get_camera_name
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.quality.checks.findings import SEVERITIES, Finding, format_count, format_list, group_by_check
from clapboard.quality.checks.remedies import assign_remedies
from clapboard.quality.checks.runner import CheckResult
from clapboard.quality.checks.sampling import sample_evenly
from clapboard.quality.report.episode import EpisodeSection, EpisodeSectionJob, build_episode_section
from clapboard.quality.report.overview import (
    AlignmentRow,
    PanelGroup,
    build_alignment_rows,
    build_distribution_groups,
    build_lag_groups,
)

# The worst episodes get a section with images and plots. Episodes without findings fill up to the minimum.
MAX_EPISODE_SECTION_COUNT = 12
MIN_EPISODE_SECTION_COUNT = 4
MAX_LISTED_FINDINGS = 50
# The other listed findings of a group are collapsed, so that a large group can start expanded.
MAX_EXPANDED_FINDINGS = 5
MAX_GRID_EPISODE_COUNT = 2500
# For fewer plots, starting worker processes costs more time than it saves.
MAX_SERIAL_PANEL_COUNT = 100
REPORT_FILE = FileKind(rb"Clapboard check</title>", "a report of `clapboard check`")


@dataclass(frozen=True)
class ReportContent:
    """The template's data for a dataset whose metadata is readable. Indices refer to `dataset.entries`."""

    dataset: Dataset
    row_count: int
    task_count: int
    episode_statuses: list[str]
    episode_findings: list[list[Finding]]
    # The episodes that get a square in the summary.
    grid_indices: list[int]
    episode_sections: dict[int, EpisodeSection]
    distribution_groups: list[PanelGroup]
    lag_groups: list[PanelGroup]
    alignment_rows: list[AlignmentRow]

    @property
    def linked_episodes(self) -> set[int]:
        """The `episode_index` of each episode that has a section to link to."""
        return {self.dataset.entries[index].index for index in self.episode_sections}


def validate_report_path(path: Path, dataset_directory: Path) -> None:
    """Raise ClapboardError if writing the report to `path` would overwrite other data or modify the dataset."""
    # A later export would treat the report as an edit of the dataset.
    require_outside(path, [dataset_directory], "dataset")
    validate_output_file(path, REPORT_FILE)


def write_report(result: CheckResult, path: Path, workers: int | None = None) -> None:
    """Write the HTML report of `result` to `path`, rendering plots with up to `workers` processes."""
    # Reports are shared, and an absolute path can name the user.
    base_directory = result.dataset_directory.resolve().parent if result.dataset_directory.is_absolute() else None
    if base_directory and result.dataset is not None:
        result = replace(result, findings=assign_remedies(result.findings, result.dataset, base_directory))
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        format_count=format_count,
        format_list=format_list,
        get_camera_name=get_camera_name,
        max_expanded_findings=MAX_EXPANDED_FINDINGS,
        max_listed_findings=MAX_LISTED_FINDINGS,
    )
    page = environment.get_template("report.html").render(
        result=result,
        dataset_name=result.dataset_directory.resolve().name,
        has_base_directory=base_directory is not None,
        version=__version__,
        finding_groups=group_by_check(result.findings),
        finding_counts=Counter((finding.evidence, finding.severity) for finding in result.findings),
        content=None if result.dataset is None else _build_content(result, result.dataset, workers),
    )
    validate_output_file(path, REPORT_FILE)
    write_atomically(path, page.encode(errors="replace"))


def _build_content(result: CheckResult, dataset: Dataset, workers: int | None) -> ReportContent:
    """Return the template's data, with sections for the worst episodes and, if those are few, for valid ones."""
    episode_findings, statuses = result.group_by_episode(), result.get_episode_statuses()

    def count_by_severity(index: int) -> list[int]:
        return [sum(finding.severity == severity for finding in episode_findings[index]) for severity in SEVERITIES]

    worst_first = sorted(range(len(dataset)), key=count_by_severity, reverse=True)
    flagged_indices = [index for index in worst_first if statuses[index] != "ok"]
    ok_indices = [index for index, status in enumerate(statuses) if status == "ok"]
    section_indices = flagged_indices[:MAX_EPISODE_SECTION_COUNT]
    section_indices += sample_evenly(ok_indices, max(MIN_EPISODE_SECTION_COUNT - len(flagged_indices), 0))

    joint_count = max((len(joints.names) for joints in result.baseline.joints.values()), default=0)
    worker_count = workers if len(section_indices) * joint_count > MAX_SERIAL_PANEL_COUNT else 1
    jobs = [EpisodeSectionJob(dataset, index, episode_findings[index], result.baseline) for index in section_indices]
    return ReportContent(
        dataset=dataset,
        row_count=sum(entry.length for entry in dataset.entries),
        task_count=len({task for entry in dataset.entries for task in entry.tasks}),
        episode_statuses=statuses,
        episode_findings=episode_findings,
        grid_indices=sorted(worst_first[:MAX_GRID_EPISODE_COUNT]),
        episode_sections=dict(zip(section_indices, map_jobs(build_episode_section, jobs, worker_count), strict=True)),
        distribution_groups=build_distribution_groups(result, dataset),
        lag_groups=build_lag_groups(result, dataset),
        alignment_rows=build_alignment_rows(dataset, result.sidecar) if result.sidecar else [],
    )
