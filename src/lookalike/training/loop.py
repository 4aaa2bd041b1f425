"""The training loop that all methods share.

A training is divided into rounds of steps, and each round ends with a validation and a checkpoint. Subclasses define
the step and the validation, so the loop knows nothing about any particular method.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lookalike.config.settings import BudgetSettings, OptimiserSettings
from lookalike.console import note, progress_bar
from lookalike.errors import LookalikeError
from lookalike.networks.devices import Runtime, seeded, without_tf32
from lookalike.networks.distributed import ProcessGroup
from lookalike.storage.manifest import Round
from lookalike.storage.spreadsheet import write_csv
from lookalike.training.checkpoint import Checkpoints
from lookalike.training.optimiser import restore_strides, set_learning_rates

_FEWEST_STEPS_IN_A_ROUND = 2
# The loss is checked for NaN only every so many steps, because each check makes the CPU wait for the GPU.
_STEPS_BETWEEN_CHECKS = 20
# If a validation takes longer than this many seconds, a checkpoint is saved before the next validation.
_SECONDS_OF_GRACE = 15


@dataclass(frozen=True)
class Deadline:
    """The time by which a training must end, with estimates of its speed for planning the first round."""

    at: float
    """The time at which the training must end, as a value of `time.monotonic`."""
    step_seconds: float
    """The estimated duration of one step, in seconds."""
    round_seconds: float
    """The estimated time that a round spends outside its steps, mostly on validation, in seconds."""


def steps_of_next_round(budget: BudgetSettings, done: list[Round], deadline: Deadline | None) -> int:
    """Return the number of steps of the next round: an equal share of the budget, or fewer to meet the deadline."""
    index = len(done)
    if budget.round_steps:
        return budget.round_steps[index]
    assert budget.steps and budget.rounds
    planned = budget.steps * (index + 1) // budget.rounds - budget.steps * index // budget.rounds
    if deadline is None:
        return planned
    # A step on smaller images costs less, in proportion to their area.
    areas = [budget.image_scale(number) ** 2 for number in range(budget.rounds)]
    step_seconds, round_seconds = deadline.step_seconds, deadline.round_seconds
    if done:
        full_steps = [past.steps * area for past, area in zip(done, areas, strict=False)]
        step_seconds = sum(past.step_seconds for past in done[-3:]) / sum(full_steps[-3:])
        round_seconds = sum(past.other_seconds for past in done) / index
    seconds = deadline.at - time.monotonic() - (budget.rounds - index) * round_seconds
    return min(planned, max(_FEWEST_STEPS_IN_A_ROUND, int(seconds / (step_seconds * sum(areas[index:])))))


@contextmanager
def termination_request() -> Iterator[threading.Event]:
    """Catch SIGTERM and yield an event that the signal sets, so that a training can stop after its current step.

    A cluster sends SIGTERM to reclaim a machine. If the signal arrived, it is raised again for the previous handler
    when the context ends.
    """
    terminated = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield terminated
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
    if terminated.is_set():
        signal.raise_signal(signal.SIGTERM)


@dataclass
class OpenRound:
    """The progress of the round that is being trained. `done` counts how many of its `steps` are finished."""

    steps: int
    phase: str
    other_seconds: float
    done: int = 0
    total_loss: float = 0
    step_seconds: float = 0


class Loop:
    """The base class of training loops.

    A subclass sets `model`, `optimiser` and `advice`, and implements `_step` and `_end_round`.
    """

    model: nn.Module
    """The module that is trained. The loop keeps a copy of its weights from the best round."""
    optimiser: torch.optim.Optimizer
    advice: str
    """A sentence that tells the user what to do if the loss becomes NaN or infinite."""
    step_purpose = "step"

    def __init__(
        self, budget: BudgetSettings, rates: OptimiserSettings, seed: int, process_group: ProcessGroup, runtime: Runtime
    ) -> None:
        assert budget.rounds
        self.budget, self.rates, self.seed, self.process_group = budget, rates, seed, process_group
        self.rounds = self.last_round = budget.rounds
        self.scaler = runtime.loss_scaler()
        self.history: list[Round] = []
        self._best: dict[str, Tensor] = {}
        self._open: OpenRound | None = None

    @property
    def steps_done(self) -> int:
        return sum(past.steps for past in self.history) + (self._open.done if self._open else 0)

    @without_tf32()
    def run(
        self,
        title: str,
        deadline: Deadline | None,
        checkpoints: Checkpoints | None,
        after_round: Callable[[Round], None] = lambda past: None,
    ) -> None:
        """Train all remaining rounds, and then load the best round's weights into the model.

        On SIGTERM, finish the current step, save a checkpoint and exit.
        """
        with termination_request() as terminated, progress_bar(title, self.last_round, len(self.history)) as advance:

            def should_pause() -> bool:
                return terminated.is_set() or bool(checkpoints and checkpoints.are_due)

            while len(self.history) < self.last_round and not self._has_stalled():
                if ended := self._train_round(deadline, advance, should_pause):
                    after_round(ended)
                if checkpoints:
                    checkpoints.save(self.state_dict())
                if self.process_group.any_rank(terminated.is_set()):
                    terminated.set()
                    if checkpoints:
                        note(
                            f"Terminated, with a checkpoint after step {self.steps_done:,}. To continue, repeat the "
                            "command with --resume."
                        )
                    break
        if terminated.is_set():
            # This is reached only if the caller's SIGTERM handler did not end the process.
            raise SystemExit(128 + signal.SIGTERM)
        self.restore_best()

    def _has_stalled(self) -> bool:
        """Return whether the training should stop early. It never does in its first half, where scores are erratic."""
        patience, history = self.budget.patience, self.history
        if not patience or 2 * len(history) <= self.rounds or not any(past.kept for past in history):
            return False
        return best_round(history) + patience < len(history)

    def restore_best(self) -> None:
        self.model.load_state_dict(self._best)
        self.model.eval()

    def state_dict(self) -> dict[str, Any]:
        rounds = {"history": [asdict(past) for past in self.history], "open": self._open and asdict(self._open)}
        parts = self._parts() | ({"scaler": self.scaler} if self.scaler.is_enabled() else {})
        return {name: part.state_dict() for name, part in parts.items()} | rounds | {"best": self._best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            # A checkpoint from an older release may lack the optimiser's or the sampler's state.
            if state.get(name) is not None:
                part.load_state_dict(state[name])
        restore_strides(self.optimiser)
        if "scaler" in state:
            self.scaler.load_state_dict(state["scaler"])
        self._best, self.history = state["best"], [Round(**past) for past in state["history"]]
        self._open = state["open"] and OpenRound(**state["open"])
        note(f"Continuing after step {self.steps_done:,}, in round {len(self.history) + 1}.")

    def _parts(self) -> dict[str, Any]:
        """Return the objects whose state a checkpoint saves, by their keys in the checkpoint."""
        return {"model": self.model, "optimiser": self.optimiser}

    def _start_round(self, index: int) -> str:
        """Prepare round `index`, and return the name of the training phase that the round belongs to."""
        return "training"

    def _step(self, number: int, rng: np.random.Generator) -> Tensor:
        """Run one training step, which updates the weights, and return its loss."""
        raise NotImplementedError

    def _update_weights(self) -> None:
        """Take an optimiser step with the gradients of a loss that was scaled by `self.scaler`.

        If the gradients overflowed in float16, the scaler skips the step and lowers its scale.
        """
        if most := self.rates.max_gradient_norm:
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_([p for group in self.optimiser.param_groups for p in group["params"]], most)
        self.scaler.step(self.optimiser)
        self.scaler.update()

    def _end_round(self, index: int) -> dict[str, Any]:
        """Validate the model, and return the values for the round's `Round` record, at least `metrics` and `kept`."""
        raise NotImplementedError

    def _progress(self, index: int, current: OpenRound) -> float:
        """Return the fraction of the training that is done, from 0 to 1, which determines the learning rate."""
        return (index + (current.done + 0.5) / current.steps) / self.rounds

    def _keep_weights(self) -> None:
        self._best = {key: tensor.detach().to("cpu", copy=True) for key, tensor in self.model.state_dict().items()}

    def _train_round(
        self, deadline: Deadline | None, advance: Callable[[float], None], should_pause: Callable[[], bool]
    ) -> Round | None:
        """Train one round and return its record, or return None if the round was paused after a step.

        A paused round can be saved in a checkpoint, and the next call continues it.
        """
        index, started = len(self.history), time.monotonic()
        if self._open is None:
            steps, phase = steps_of_next_round(self.budget, self.history, deadline), self._start_round(index)
            self._open = OpenRound(self.process_group.broadcast(steps), phase, time.monotonic() - started)
        for part in self._parts().values():
            if isinstance(part, nn.Module):
                part.train()

        current, started, paused = self._open, time.monotonic(), False
        first_step, device = self.steps_done - current.done, next(self.model.parameters()).device
        total = torch.tensor(float(current.total_loss), device=device)
        while current.done < current.steps and not paused:
            set_learning_rates(self.optimiser, self.rates, self._progress(index, current), first_step + current.done)
            with seeded(self.seed, self.step_purpose, first_step + current.done) as rng:
                self.optimiser.zero_grad()
                total += self._step(first_step + current.done, rng)
            current.done += 1
            if current.done % _STEPS_BETWEEN_CHECKS == 0:
                self._check_finite(total, "The loss")
            advance(1 / current.steps)
            # A cluster job gets only seconds between SIGTERM and SIGKILL, so save a checkpoint before a slow
            # validation.
            slow = any(past.other_seconds > _SECONDS_OF_GRACE for past in self.history[-1:])
            paused = self.process_group.any_rank(should_pause() or (slow and current.done == current.steps))
        self._check_finite(total, "The loss")
        current.total_loss = total.item()
        current.step_seconds += time.monotonic() - started
        if paused:
            return None

        started, outcome = time.monotonic(), self._end_round(index)
        ended = Round(
            steps=current.steps,
            loss=current.total_loss / current.steps,
            phase=current.phase,
            step_seconds=current.step_seconds,
            other_seconds=current.other_seconds + time.monotonic() - started,
            **outcome,
        )
        self.history, self._open = [*self.history, ended], None
        return ended

    def _check_finite(self, values: Tensor, what: str) -> None:
        if not values.isfinite().all():
            raise LookalikeError(
                f"{what} became NaN or infinite in round {len(self.history) + 1}, so training stopped"
                f"{'; the last good checkpoint is kept' if self.history else ''}. {self.advice}"
            )


def best_round(history: list[Round]) -> int:
    """Return the index of the round whose weights become the final model."""
    return max(index for index, past in enumerate(history) if past.kept)


def write_history(path: Path, *histories: list[Round]) -> None:
    """Write the rounds of one learner, or of several. In the second case, a column numbers the learners from 1."""
    rows = []
    for learner, history in enumerate(histories, 1):
        steps = 0
        for number, past in enumerate(history, 1):
            steps += past.steps
            row = {"round": number, "step": steps, "phase": past.phase, "loss": past.loss}
            row |= {f"val_{name}": value for name, value in past.metrics.items()}
            row |= {"subspaces": " ".join(map(str, past.sizes)), "split": past.split}
            row |= {"seconds": round(past.step_seconds + past.other_seconds, 2)}
            rows.append(row | ({"learner": learner} if len(histories) > 1 else {}))
    write_csv(path, rows)


def recorded_steps(history: list[Round], rounds: int) -> list[int]:
    """Return the steps of each of the `rounds` that repeat this training.

    The learning rate depends on the number of rounds, so the rounds after an early stop are listed too.
    """
    return [past.steps for past in history] + [history[-1].steps] * (rounds - len(history))


def steps_of_best(history: list[Round]) -> int:
    """Return the number of steps that had been trained at the end of the best round."""
    return sum(past.steps for past in history[: best_round(history) + 1])
