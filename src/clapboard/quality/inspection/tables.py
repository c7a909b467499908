"""Print the results of `clapboard inspect` as tables."""

from collections.abc import Sequence

from clapboard.common.terminal_output import print_result, print_table
from clapboard.quality.inspection.model import (
    CheckpointSummary,
    InspectedTake,
    Inspection,
    InspectionReport,
    TopicSummary,
    YieldSummary,
)

MAX_LISTED_GAPS = 20
DIGEST_PREFIX_LENGTH = 8


def print_report(report: InspectionReport) -> None:
    """Print the tables of each recording, then the yields and the checkpoints of all of them."""
    for inspection in report.recordings:
        print_result(f"{inspection.path}: {inspection.duration_s:.1f} s\n")
        _print_topics(inspection.topics)
        _print_latencies(inspection)
        _print_gaps(inspection)
        _print_takes(inspection)
        _print_warnings(inspection)
    _print_yields(report.yields)
    _print_checkpoints(report.checkpoints)


def _print_topics(topics: list[TopicSummary]) -> None:
    topic_rows, clock_rows = [], []
    for topic in topics:
        losses = f"{topic.lost_count}, {topic.corrupt_count} corrupt" if topic.corrupt_count else topic.lost_count
        dropouts: str | int | None = topic.dropout_count
        if topic.dropout_count:
            dropouts = f"{topic.dropout_count}, up to {topic.max_interval_s:.2f} s"
        short_type_name = topic.type_name.rpartition("/")[2]
        topic_rows.append((topic.name, short_type_name, topic.message_count, topic.rate_hz, losses, dropouts))
        if topic.clock_kind:
            clock_rows.append(
                (topic.name, topic.clock_kind, topic.offset_ms, topic.drift_ms_per_s, topic.step_count, topic.delay_ms)
            )
    _print_nonempty_table("Topics", ("Topic", "Type", "Messages", "Hz", "Lost", "Gaps"), topic_rows)
    _print_nonempty_table("Clocks", ("Topic", "Clock", "Offset ms", "Drift ms/s", "Steps", "Delay ms"), clock_rows)


def _print_latencies(inspection: Inspection) -> None:
    rows = [(key, latency.latency_ms, latency.source, latency.note) for key, latency in inspection.latencies.items()]
    _print_nonempty_table("Latency", ("Camera", "ms", "Source", "Evidence"), rows)
    _print_nonempty_table("Arrival timing", ("Camera", "Image age ms"), list(inspection.image_ages_ms.items()))


def _print_gaps(inspection: Inspection) -> None:
    gap_count = len(inspection.gaps)
    title = (
        f"Gaps: the first {MAX_LISTED_GAPS} of {gap_count}; --json has all" if gap_count > MAX_LISTED_GAPS else "Gaps"
    )
    rows = [(f"{gap.start_s:.2f}", gap.feature, gap.reason) for gap in inspection.gaps[:MAX_LISTED_GAPS]]
    _print_nonempty_table(title, ("Start s", "Feature", "Reason"), rows)


def _print_takes(inspection: Inspection) -> None:
    headings = ["Take", "Start s", "Length s", "Task", "Export"]
    rows = [
        [take.number, f"{take.start_s:.2f}", f"{take.duration_s:.2f}", take.task, take.reason or "kept"]
        for take in inspection.takes
    ]
    if any(take.trial for take in inspection.takes):
        headings.append("Trial")
        for row, take in zip(rows, inspection.takes, strict=True):
            row.append(_format_trial(take))
    _print_nonempty_table("Takes", headings, rows)


def _format_trial(take: InspectedTake) -> str | None:
    """Return the checkpoint digests and the outcome of `take`, or None if no policy had control in it."""
    if take.trial is None:
        return None
    digests = [checkpoint.digest[:DIGEST_PREFIX_LENGTH] for checkpoint in take.trial.checkpoints]
    return ", ".join([*digests, take.outcome, *(["assisted"] if take.trial.is_assisted else [])])


def _print_warnings(inspection: Inspection) -> None:
    errors = [
        f"{topic.name} cannot be read: {topic.decode_error}." for topic in inspection.topics if topic.decode_error
    ]
    if lines := [*inspection.warnings, *errors]:
        print_result("\n".join(lines) + "\n")


def _print_yields(yields: list[YieldSummary]) -> None:
    rows = [
        (
            group.key,
            group.value,
            group.take_count,
            group.accepted_count,
            f"{group.accepted_count / group.take_count:.0%}",
            f"{group.accepted_duration_s:.1f}",
        )
        for group in yields
    ]
    _print_nonempty_table("Yield", ("By", "Value", "Takes", "Kept", "Yield", "Kept s"), rows)


def _print_checkpoints(summaries: list[CheckpointSummary]) -> None:
    rows = [
        (
            summary.path or "not recorded",
            summary.digest and summary.digest[:DIGEST_PREFIX_LENGTH],
            f"{summary.success_count} of {summary.trial_count}",
            None if summary.success_rate is None else f"{summary.success_rate:.0%}",
            summary.confidence_interval and " to ".join(f"{bound:.0%}" for bound in summary.confidence_interval),
            summary.assisted_count,
            summary.uncounted_count,
        )
        for summary in summaries
    ]
    headings = ("Checkpoint", "Digest", "Successes", "Rate", "95% interval", "Assisted", "Not counted")
    _print_nonempty_table("Checkpoints", headings, rows)


def _print_nonempty_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print_table(headings, [["-" if cell is None else cell for cell in row] for row in rows], title)
