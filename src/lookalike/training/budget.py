"""How long to train. Training is cut into rounds, each ending in a validation and a checkpoint."""

import time
from dataclasses import dataclass

from lookalike.planning.config import BudgetSettings
from lookalike.storage.manifest import Round

_FEWEST_STEPS_IN_A_ROUND = 2


@dataclass(frozen=True)
class Deadline:
    at: float
    """On the clock of `time.monotonic`."""
    step_seconds: float
    round_seconds: float
    """Estimates for the first round: a step, and all that a round does besides its steps."""


def steps_of_next_round(budget: BudgetSettings, done: list[Round], deadline: Deadline | None) -> int:
    index = len(done)
    if budget.round_steps:
        return budget.round_steps[index]
    assert budget.steps and budget.rounds
    most = budget.steps * (index + 1) // budget.rounds - budget.steps * index // budget.rounds
    if deadline is None:
        return most
    step_seconds, round_seconds = deadline.step_seconds, deadline.round_seconds
    if done:
        step_seconds = sum(past.step_seconds for past in done[-3:]) / sum(past.steps for past in done[-3:])
        round_seconds = sum(past.other_seconds for past in done) / index
    seconds = (deadline.at - time.monotonic()) / (budget.rounds - index) - round_seconds
    return min(most, max(_FEWEST_STEPS_IN_A_ROUND, int(seconds / step_seconds)))
