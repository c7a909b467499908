"""Prints the results and the targets, with 95% confidence intervals."""

import numpy as np
from scipy.stats import binomtest

from benchmarks.harness import print_table
from benchmarks.rollout.conditions import (
    CHANGED_LATENCY_MS,
    DEMONSTRATION_LATENCY_MS,
    FAST_INFERENCE_MS,
    RUNTIME_DESCRIPTIONS,
    SLOW_INFERENCE_MS,
    Condition,
)

RESAMPLE_COUNT = 10_000
# The heading and the number format of each field of a Trial that is summarized by its median.
MEASURES = {
    "solve_time_s": ("Time to solve, s", ".2f"),
    "final_error_mm": ("Final error, mm", ".1f"),
    "acceleration_rad_s2": ("Acceleration, rad/s²", ".1f"),
}
MAX_SLOW_INFERENCE_TIME_RATIO = 0.75
MAX_CHANGED_LATENCY_ERROR_RATIO = 0.5


def resample_statistic(trials, field, statistic=np.median):
    """Return `statistic` of `field` over `trials`, followed by its value in each bootstrap sample.

    The samples depend only on the trial count, so that results of two conditions are paired by scene.
    """
    values = np.array([trial[field] for trial in trials], float)
    indices = np.random.default_rng(0).integers(len(values), size=(RESAMPLE_COUNT, len(values)))
    return np.append(statistic(values), statistic(values[indices], axis=1))


def compute_interval(estimates):
    """Return the estimate and its lower and upper bound, from a result of `resample_statistic`."""
    return estimates[0], *np.percentile(estimates[1:], [2.5, 97.5])


def format_interval(interval, number_format):
    return "{} ({} to {})".format(*(format(value, number_format) for value in interval))


def format_successes(trials):
    success_count = sum(trial["success"] for trial in trials)
    low, high = binomtest(success_count, len(trials)).proportion_ci(method="wilson")
    return f"{success_count} of {len(trials)} ({100 * low:.0f} to {high:.0%})"


def print_results(results):
    """Print one table for each inference time. `results` has the result of `run_condition` for each Condition."""
    for inference_ms in sorted({condition.inference_ms for condition in results}):
        selected = {key: result for key, result in results.items() if key.inference_ms == inference_ms}
        durations_ms = np.concatenate([result["inference_ms"] for result in selected.values()])
        median_ms, p99_ms = np.percentile(durations_ms, [50, 99])
        print(f"Inference padded to {inference_ms} ms. Actual median {median_ms:.1f} ms, p99 {p99_ms:.1f} ms.\n")
        rows = [
            [
                f"{condition.latency_ms} ms",
                condition.timing,
                RUNTIME_DESCRIPTIONS[condition.runtime],
                format_successes(result["trials"]),
                *(
                    format_interval(compute_interval(resample_statistic(result["trials"], field)), number_format)
                    for field, (_, number_format) in MEASURES.items()
                ),
            ]
            for condition, result in selected.items()
        ]
        print_table(["Camera", "Dataset", "Runtime", "Success", *(heading for heading, _ in MEASURES.values())], rows)


def iter_target_rows(results, inference_ms):
    """Yield a table row for each target at `inference_ms`. Each compares Clapboard's defaults with no correction."""

    def resample_pair(runtime, latency_ms, field, statistic=np.median):
        return (
            resample_statistic(results[Condition(*pairing, latency_ms, inference_ms)]["trials"], field, statistic)
            for pairing in (("exposure", runtime), ("arrival", "stock"))
        )

    def build_row(target, interval, is_met):
        return [f"{inference_ms} ms", target, format_interval(interval, ".2f"), "Met" if is_met else "Missed"]

    difference = compute_interval(
        np.subtract(*resample_pair("clapboard", DEMONSTRATION_LATENCY_MS, "success", np.mean))
    )
    yield build_row("Difference in success rate: its interval reaches 0", difference, difference[2] >= 0)
    for field, (heading, _) in MEASURES.items():
        ratio = compute_interval(np.divide(*resample_pair("clapboard", DEMONSTRATION_LATENCY_MS, field)))
        measure = heading.partition(",")[0].lower()
        yield build_row(f"Ratio of {measure}: its interval reaches down to 1", ratio, ratio[1] <= 1)
        if (field, inference_ms) == ("solve_time_s", SLOW_INFERENCE_MS):
            limit = MAX_SLOW_INFERENCE_TIME_RATIO
            yield build_row(f"Ratio of {measure}: at most {limit}", ratio, ratio[0] <= limit)
    ratio = compute_interval(np.divide(*resample_pair("recalibrated", CHANGED_LATENCY_MS, "final_error_mm")))
    limit = MAX_CHANGED_LATENCY_ERROR_RATIO
    yield build_row(f"Ratio of final error at {CHANGED_LATENCY_MS} ms: at most {limit}", ratio, ratio[0] <= limit)


def print_targets(results):
    """Print whether each target is met. `results` must have every condition."""
    rows = [row for duration in (FAST_INFERENCE_MS, SLOW_INFERENCE_MS) for row in iter_target_rows(results, duration)]
    print_table(["Inference", "Target", "Measured", "Result"], rows)
