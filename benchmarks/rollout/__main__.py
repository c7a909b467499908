"""Trains a policy on pixels for each dataset timing, and runs it in the simulator over DDS with each runtime.

python -m benchmarks.rollout [--trials N] [--parallel N] [--out DIRECTORY] [CONDITION...]

It uses a GPU if there is one. On two cores, the first run trains for about 20 minutes, and the policies are cached.
Trials run in real time, about 7 s each, and each parallel condition needs about half of an otherwise idle core.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import prepare_workload, skip_benchmark
from benchmarks.rollout.conditions import CONDITIONS
from benchmarks.rollout.preparation import prepare_policies
from benchmarks.rollout.report import print_results, print_targets
from benchmarks.rollout.trials import run_condition

RESULT_FILE = "result.json"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [condition.name for condition in CONDITIONS]
    parser.add_argument("names", nargs="*", metavar="CONDITION", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--demonstrations", type=int, default=200, help="number of demonstrations")
    parser.add_argument("--steps", type=int, default=8000, help="training steps")
    parser.add_argument("--trials", type=int, default=30, help="number of trials for each condition")
    parser.add_argument("--seed", type=int, default=1, help="selects the trials' scenes; below 1000 they are unseen")
    parser.add_argument("--parallel", type=int, default=1, help="number of conditions that run at the same time")
    parser.add_argument("--out", type=Path, help="keeps recordings and results; finished conditions are not repeated")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(names):
        parser.error(f"there is no condition {', '.join(sorted(unknown_names))}")
    return arguments


def load_or_run_condition(condition, workload_directory, output_directory, trial_count, seed):
    """Return the result of `condition` that is saved below `output_directory`, after running it if there is none."""
    directory = output_directory / f"{workload_directory.name}-{trial_count}-{seed}" / condition.name
    result_path = directory / RESULT_FILE
    if not result_path.exists():
        result = run_condition(condition, workload_directory, directory, trial_count, seed)
        result_path.write_text(json.dumps(result))
    return json.loads(result_path.read_text())


def main():
    arguments = parse_arguments()
    if not (find_spec("lerobot") and find_spec("rclpy")):
        skip_benchmark("it needs LeRobot and ROS 2: run it with .venv-lerobot/bin/python.")
    workload_directory = prepare_workload(
        f"pushcube-pixels-{arguments.demonstrations}-{arguments.steps}",
        lambda directory: prepare_policies(directory, arguments.demonstrations, arguments.steps),
    )
    conditions_by_name = {condition.name: condition for condition in CONDITIONS}
    conditions = [conditions_by_name[name] for name in dict.fromkeys(arguments.names)] or CONDITIONS
    with tempfile.TemporaryDirectory() as temporary_directory, ProcessPoolExecutor(arguments.parallel) as executor:
        output_directory = Path(arguments.out or temporary_directory).absolute()
        options = (workload_directory, output_directory, arguments.trials, arguments.seed)
        futures = {condition: executor.submit(load_or_run_condition, condition, *options) for condition in conditions}
        results = {condition: future.result() for condition, future in futures.items()}
    print_results(results)
    if conditions == CONDITIONS:
        print_targets(results)


if __name__ == "__main__":
    main()
