"""Build recordings with subtasks, and read the subtasks of takes."""

from tests.support.bags import RIG_TEXT, START_NS

STEPS_RIG_TEXT = f"{RIG_TEXT}console:\n  tasks: [{{task: stack, steps: [reach, grasp, place]}}]\n"


def add_stepped_take(bag, start_s, step_times_s, end_s):
    """Add a take of the task in STEPS_RIG_TEXT, with a mark for the next step at each of `step_times_s`."""
    bag.add_mark(start_s, "start", task="stack").add_mark(end_s, "stop")
    for time_s in step_times_s:
        bag.add_mark(time_s, "subtask")
    return bag


def get_subtasks_s(take):
    """Return each subtask of `take` as (start, name), in seconds after START_NS and rounded to 0.01 s."""
    return [(round((start_ns - START_NS) / 1e9, 2), name) for start_ns, name in take.subtasks]
