"""Run the simulation one tick at a time, under the scripted operator or external commands. No clock is read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Literal, NamedTuple

import numpy as np

from clapboard.messages.protocol.marks import Mark
from clapboard.sim.arm import HOME_JOINTS, Joints
from clapboard.sim.operator import generate_demonstration
from clapboard.sim.world import CONTROL_HZ, State, sample_scene, step_world

Outcome = Literal["success", "failed", "discarded", "unfinished"]

# A run with a fixed take count repeats this sequence, so that even a short run has each outcome.
OUTCOME_CYCLE: tuple[Outcome, ...] = ("success", "discarded", "success", "failed", "success", "success", "success")
OUTCOME_PROBABILITIES: dict[Outcome, float] = {"success": 0.85, "failed": 0.1, "discarded": 0.05}
# The time between a mark and the start or end of the motion.
REACTION_TICK_COUNT = 3


@dataclass(frozen=True)
class PlannedTake:
    """What the scripted operator does in one take."""

    outcome: Outcome = "success"
    # The default instruction names the cube's color.
    task: str | None = None
    # The default is about four seconds.
    duration_s: float | None = None


class Tick(NamedTuple):
    """The state and the events of one control period."""

    state: State
    # The scripted operator's command, which determines the next tick's state.
    command: Joints | None = None
    # Its stamp is not set.
    mark: Mark | None = None
    # Whether the cube is on the target. It is set only on the last tick of an attempt.
    is_solved: bool | None = None


def plan_takes(take_count: int | None, seed: int) -> Iterator[PlannedTake]:
    """Return `take_count` takes from OUTCOME_CYCLE, or if it is None, unlimited takes with random outcomes."""
    if take_count is not None:
        return (PlannedTake(outcome) for outcome in islice(cycle(OUTCOME_CYCLE), take_count))
    rng = np.random.default_rng(seed)
    outcomes, probabilities = list(OUTCOME_PROBABILITIES), list(OUTCOME_PROBABILITIES.values())
    return (PlannedTake(outcomes[rng.choice(len(outcomes), p=probabilities)]) for _ in count())


def run_scripted_takes(
    takes: Iterable[PlannedTake], seed: int, rest_s: float, is_ready: Callable[[], bool] = lambda: True
) -> Iterator[Tick]:
    """Yield the ticks of the scripted operator performing `takes`, with a rest of `rest_s` before and after each.

    The arm stays at home until `is_ready()` is true. A new scene appears halfway through the rest between two takes.
    """
    rng = np.random.default_rng(seed)
    state = State(HOME_JOINTS, sample_scene(rng))
    half_rest = [HOME_JOINTS] * max(2, round(rest_s * CONTROL_HZ / 2))
    reaction = [HOME_JOINTS] * REACTION_TICK_COUNT

    def run_commands(commands: list[Joints], mark: Mark | None = None, is_solved: bool | None = None) -> Iterator[Tick]:
        """Yield one tick per command. Only the first has `mark` and `is_solved`."""
        nonlocal state
        for command in commands:
            yield Tick(state, command, mark, is_solved)
            state, mark, is_solved = step_world(state, command), None, None

    while not is_ready():
        yield from run_commands(reaction)
    yield from run_commands(half_rest)
    for take_index, take in enumerate(takes):
        if take_index:
            state = state._replace(scene=sample_scene(rng))
        yield from run_commands(half_rest)
        motion = generate_demonstration(state.scene, take.outcome == "success", rng, take.duration_s)
        start_mark = Mark("start", task=take.task or state.scene.task)
        yield from run_commands([*reaction, *map(tuple, motion.tolist()), *reaction], start_mark)
        is_solved = state.scene.is_solved
        stop_mark = None if take.outcome == "unfinished" else Mark("stop", success=is_solved)
        yield from run_commands(half_rest[1:], stop_mark, is_solved)
        yield from run_commands(half_rest[:1], Mark("discard") if take.outcome == "discarded" else None)
    yield from run_commands(half_rest)


def run_commanded_trials(
    poll_command: Callable[[], Joints | None], trial_count: int | None, seed: int, trial_s: float, rest_s: float
) -> Iterator[Tick]:
    """Yield the ticks of `trial_count` trials (None for no limit) in which the arm follows `poll_command()`.

    `poll_command` returns None if no command has arrived since its last call. Each trial starts at a command and lasts
    `trial_s`, and then the arm returns home for `rest_s`. The next scene appears only after the rest, so that a policy
    cannot begin its motion early.
    """
    rng = np.random.default_rng(seed)
    state = State(HOME_JOINTS, sample_scene(rng))
    for trial_index in count() if trial_count is None else range(trial_count):
        if trial_index:
            state = state._replace(scene=sample_scene(rng))
        while (command := poll_command()) is None:
            yield Tick(state)
        yield Tick(state)
        for tick_index in range(round(trial_s * CONTROL_HZ)):
            yield Tick(state, mark=None if tick_index else Mark("start", task=state.scene.task))
            command = poll_command() or command
            state = step_world(state, command)
        yield Tick(state, mark=Mark("stop", success=state.scene.is_solved), is_solved=state.scene.is_solved)
        for _ in range(round(rest_s * CONTROL_HZ)):
            # During the rest, commands are consumed but ignored, and the arm does not collide with the cube.
            poll_command()
            state = State(step_world(state, HOME_JOINTS).joints, state.scene)
            yield Tick(state)
