"""The success rate of each checkpoint, over the takes of rollouts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from clapboard.episodes.control_history import ControlHistory
from clapboard.episodes.take import Take
from clapboard.quality.inspection.model import CheckpointSummary, InspectedTake, Inspection, Trial
from clapboard.recording.identity import FingerprintIndex, compute_fingerprint
from clapboard.recording.reader import open_recording

CONFIDENCE_LEVEL = 0.95


def find_trial(take: Take, history: ControlHistory) -> Trial | None:
    """Return how a policy took part in `take`, or None if it never had control. Pre-roll and post-roll do not count."""
    start_ns, end_ns = take.core_start_ns or take.start_ns, take.core_end_ns or take.end_ns
    policy_intervals = history.find_intervals("policy", start_ns, end_ns)
    if not policy_intervals or history.is_replay:
        return None
    # An operator who moves the robot to its start pose before the policy begins does not assist it.
    is_assisted = bool(history.find_intervals("operator", policy_intervals[0][0], end_ns))
    return Trial(checkpoints=history.list_checkpoints(start_ns, end_ns), is_assisted=is_assisted)


def summarize_checkpoints(inspections: Sequence[Inspection]) -> list[CheckpointSummary]:
    """Return the success rate of each checkpoint over `inspections`, in which copies of a recording count once.

    The trials that name no checkpoint form one more group.
    """
    takes_by_digest: dict[str | None, list[InspectedTake]] = defaultdict(list)
    paths: dict[str | None, str] = {}
    for inspection in _iter_distinct_rollouts(inspections):
        for take in inspection.takes:
            if take.trial:
                paths |= {checkpoint.digest: checkpoint.path for checkpoint in take.trial.checkpoints}
                take_digests: list[str | None] = [checkpoint.digest for checkpoint in take.trial.checkpoints]
                for digest in take_digests or [None]:
                    takes_by_digest[digest].append(take)
    digests = sorted(takes_by_digest, key=lambda digest: (paths.get(digest, ""), digest or ""))
    return [_summarize_trials(paths.get(digest), digest, takes_by_digest[digest]) for digest in digests]


def _iter_distinct_rollouts(inspections: Sequence[Inspection]) -> Iterator[Inspection]:
    """Yield those of `inspections` that have trials. Of several copies of a recording, yield only the longest."""
    index: FingerprintIndex[Inspection] = FingerprintIndex()
    for inspection in sorted(inspections, key=lambda inspection: -inspection.duration_s):
        if any(take.trial for take in inspection.takes):
            fingerprint = compute_fingerprint(open_recording(Path(inspection.path)))
            if not index.find_matches(fingerprint):
                index.add_fingerprint(fingerprint, inspection)
                yield inspection


def _summarize_trials(path: str | None, digest: str | None, takes: Sequence[InspectedTake]) -> CheckpointSummary:
    # scipy.stats is slow to import, and only rollouts need it.
    from scipy.stats import binomtest

    trials = [
        (take.outcome == "success", take.trial.is_assisted)
        for take in takes
        if take.trial and len(take.trial.checkpoints) <= 1 and take.outcome in ("success", "failed")
    ]
    success_count = sum(is_success and not is_assisted for is_success, is_assisted in trials)
    success_rate = interval = None
    if trials:
        low, high = binomtest(success_count, len(trials)).proportion_ci(CONFIDENCE_LEVEL, method="wilson")
        success_rate, interval = round(success_count / len(trials), 4), (round(float(low), 4), round(float(high), 4))
    return CheckpointSummary(
        path=path,
        digest=digest,
        trial_count=len(trials),
        success_count=success_count,
        assisted_count=sum(is_assisted for _, is_assisted in trials),
        uncounted_count=len(takes) - len(trials),
        success_rate=success_rate,
        confidence_interval=interval,
    )
