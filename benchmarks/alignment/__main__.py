"""The time between each row's state and its image's exposure, beside nearest-by-stamp and ApproximateTimeSynchronizer.

python -m benchmarks.alignment [--full] [--tuning] [--only TEXT...] [--cost] [--verbose]

Each trial is a 20 s recording with known exposure times, read with default settings. An abstention counts at its full
error. Tune the estimator only with --tuning, which has other seeds and omits the gantry, planar and PushCube worlds.
Renderings are cached in Clapboard's cache directory.
"""

import argparse
from typing import NamedTuple

import numpy as np

from benchmarks import footage
from benchmarks.alignment.cost import print_measurement_cost
from benchmarks.alignment.trials import (
    QUEUE_SIZE,
    SLOP_S,
    TIMESTAMP_CASES,
    WorldJob,
    has_message_filters,
    run_world_trials,
)
from benchmarks.harness import print_table, require_samples
from clapboard.common.process_pool import map_jobs

MOVING_CAMERA_WORLDS = ("wrist", "gantry", "PushCube wrist")
FIXED_CAMERA_WORLDS = ("fixed", "planar", "PushCube world")
MEASURABLE_WORLDS = MOVING_CAMERA_WORLDS + FIXED_CAMERA_WORLDS
HELD_OUT_WORLDS = ("gantry", "planar", "PushCube wrist", "PushCube world")
# World name -> its description and its target in milliseconds. These run with late timestamps only.
DEGRADED_WORLDS = {
    "blurred wrist": ("moving camera, motion blur", 3),
    "rolling wrist": ("moving camera, rolling shutter", 3),
    "plain wrist": ("moving camera, plain table", 3),
    "blurred fixed": ("fixed camera, motion blur", 5),
    "rolling fixed": ("fixed camera, rolling shutter", 5),
    "plain fixed": ("fixed camera, plain table", 5),
    "bare": ("fixed camera, featureless arm", 5),
    "thin": ("fixed camera, thin arm", 5),
    "thin bare": ("thin featureless arm over a photograph", 5),
}
MISLEADING_WORLDS = (
    "Unrelated footage",
    "A still scene",
    "Purely periodic motion",
    "A leader arm in view",
    "Changing exposure",
)
BACKLASH_WORLD = "Backlash of 0.3° to 2°"
# A correction that raises the 99th percentile of the error by more than this counts as harmful.
MAX_ERROR_INCREASE_MS = 5
FIRST_TUNING_SEED = 0
FIRST_EVALUATION_SEED = 1000


class AccuracyCase(NamedTuple):
    """One row of the accuracy table."""

    label: str
    world_names: tuple[str, ...]
    case_name: str
    target_ms: int


ACCURACY_CASES = (
    AccuracyCase("True stamps, delivered up to 200 ms late", MEASURABLE_WORLDS, "true", 1),
    AccuracyCase("Stamps 30 to 150 ms late; moving camera", MOVING_CAMERA_WORLDS, "late", 3),
    AccuracyCase("Stamps up to 1 s early; moving camera", MOVING_CAMERA_WORLDS, "early", 3),
    AccuracyCase("Stamps 30 to 150 ms late; fixed camera", FIXED_CAMERA_WORLDS, "late", 5),
    AccuracyCase("Stamps up to 1 s early; fixed camera", FIXED_CAMERA_WORLDS, "early", 5),
    *(
        AccuracyCase(f"Stamps 30 to 150 ms late; {description}", (name,), "late", target_ms)
        for name, (description, target_ms) in DEGRADED_WORLDS.items()
    ),
    AccuracyCase("Clock seconds off, drifting up to 2 ms per second", MEASURABLE_WORLDS, "drifting", 5),
    AccuracyCase("No stamps, 3 ms of arrival jitter", MEASURABLE_WORLDS, "unstamped", 8),
)


def iter_jobs(first_seed, is_full):
    """Yield the jobs of the full or the default run. message_filters is run on each world's first seed only."""
    for name in MEASURABLE_WORLDS:
        for index in range(6 if is_full else 1):
            yield WorldJob(name, first_seed + index, tuple(TIMESTAMP_CASES), has_message_filters() and index == 0)
    for name in DEGRADED_WORLDS:
        for index in range(6 if is_full else 1):
            yield WorldJob(name, first_seed + index, ("late",), has_message_filters() and index == 0)
    for name in (*MISLEADING_WORLDS, BACKLASH_WORLD):
        for index in range(10 if is_full else 1):
            yield WorldJob(name, first_seed + index, ("true", "late", "early", "drifting"), False)


def compute_p99_ms(*error_arrays_ms):
    """Return the 99th percentile of all values in `error_arrays_ms`."""
    return float(np.percentile(np.concatenate(error_arrays_ms), 99))


def select_trials(trials, world_names, case_names=TIMESTAMP_CASES):
    """Return the trials of those worlds and timestamp cases."""
    return [trial for trial in trials if trial.world_name in world_names and trial.case_name in case_names]


def count_abstentions(trials):
    """Return the number of trials in which no latency was measured."""
    return sum(trial.latency.source == "none" for trial in trials)


def format_message_filters_result(trials):
    """Return the error and the matched fraction of ApproximateTimeSynchronizer, over the trials that ran it."""
    trials = [trial for trial in trials if trial.message_filters_errors_ms is not None]
    if not trials:
        return "not installed"
    errors_ms = np.concatenate([trial.message_filters_errors_ms for trial in trials])
    if not len(errors_ms):
        return "no sets"
    frame_count = sum(len(trial.nearest_stamp_errors_ms) for trial in trials)
    return f"{compute_p99_ms(errors_ms):.0f} ms, {len(errors_ms) / frame_count:.0%} matched"


def print_accuracy_table(all_trials):
    """Print the alignment error for each of ACCURACY_CASES."""
    rows = []
    for case in ACCURACY_CASES:
        trials = select_trials(all_trials, case.world_names, [case.case_name])
        if not trials:
            continue
        passed_count = sum(compute_p99_ms(trial.clapboard_errors_ms) <= case.target_ms for trial in trials)
        rows.append(
            (
                case.label,
                f"{case.target_ms} ms",
                f"{compute_p99_ms(*(trial.clapboard_errors_ms for trial in trials)):.1f} ms",
                f"{passed_count} of {len(trials)}",
                count_abstentions(trials),
                f"{compute_p99_ms(*(trial.nearest_stamp_errors_ms for trial in trials)):.0f} ms",
                format_message_filters_result(trials),
            )
        )
    baselines = ("Nearest by stamp", f"ApproximateTimeSynchronizer (slop {SLOP_S} s, queue {QUEUE_SIZE})")
    print_table(("Case", "Target", "Clapboard, p99", "Trials within target", "Abstained", *baselines), rows)


def print_misleading_table(all_trials):
    """Print how often, and by how much, applying the measured latency increases the error in misleading worlds."""
    groups = {name: (name,) for name in MISLEADING_WORLDS}
    groups |= {"All of those": MISLEADING_WORLDS, BACKLASH_WORLD: (BACKLASH_WORLD,)}
    rows = []
    for label, world_names in groups.items():
        trials = select_trials(all_trials, world_names)
        if not trials:
            continue
        increases_ms = [
            compute_p99_ms(trial.clapboard_errors_ms) - compute_p99_ms(trial.uncorrected_errors_ms) for trial in trials
        ]
        harmful_count = sum(increase_ms > MAX_ERROR_INCREASE_MS for increase_ms in increases_ms)
        rows.append((label, len(trials), count_abstentions(trials), harmful_count, f"{max(0, *increases_ms):.1f} ms"))
    harmful_heading = f"Made worse by over {MAX_ERROR_INCREASE_MS} ms"
    print_table(("Misleading case", "Trials", "Abstained", harmful_heading, "Largest increase"), rows)


def print_standard_error_calibration(all_trials):
    """Print the lags' errors in units of their standard errors, for the cases whose true lag needs no clock fit."""
    z_scores = np.array(
        [
            (trial.estimate.lag_ms - 1000 * trial.timestamps.latency_s) / trial.estimate.standard_error_ms
            for trial in select_trials(all_trials, (*MEASURABLE_WORLDS, *DEGRADED_WORLDS), ("true", "late"))
            if trial.estimate.is_poolable
        ]
    )
    if not len(z_scores):
        return
    print(
        f"Errors of {len(z_scores)} lags in units of their standard error: root mean square "
        f"{np.sqrt(np.mean(z_scores**2)):.2f}, largest {np.abs(z_scores).max():.1f}.\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true", help="200 misleading trials, and six seeds of each other world")
    parser.add_argument("--cost", action="store_true", help="only time what measuring adds to the export benchmark")
    parser.add_argument("--verbose", action="store_true", help="also print every trial")
    parser.add_argument("--tuning", action="store_true", help="use the seeds and worlds that are meant for tuning")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run worlds whose name contains a TEXT")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    require_samples()
    if options.cost:
        print_measurement_cost(footage.ensure_recordings(4, 20))
        return

    jobs = [
        job
        for job in iter_jobs(FIRST_TUNING_SEED if options.tuning else FIRST_EVALUATION_SEED, options.full)
        if any(text in job.world_name for text in options.only)
        and not (options.tuning and job.world_name in HELD_OUT_WORLDS)
    ]
    trials = []
    for world_trials in map_jobs(run_world_trials, jobs, options.workers):
        trials += world_trials
        if options.verbose:
            for trial in world_trials:
                before_ms, after_ms = map(compute_p99_ms, (trial.uncorrected_errors_ms, trial.clapboard_errors_ms))
                name = f"{trial.world_name} {trial.seed} {trial.case_name}"
                print(f"{name}: {before_ms:.1f} -> {after_ms:.1f} ms; {trial.latency.note}", flush=True)
    print_accuracy_table(trials)
    print_misleading_table(trials)
    print_standard_error_calibration(trials)


if __name__ == "__main__":
    main()
