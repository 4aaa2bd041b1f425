"""The training loop. It serves every method, and never asks which one it runs."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lookalike.errors import LookalikeError
from lookalike.models.encoder import outputs
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.randomness import reseed
from lookalike.models.trainable_stages import Output, TrainableStages
from lookalike.objectives import Objective
from lookalike.planning.config import Config
from lookalike.schedules import SCHEDULES, Course
from lookalike.training.budget import Deadline, steps_of_next_round
from lookalike.training.history import Round, best_round
from lookalike.training.optimiser import build_optimiser, restore_layout, set_rates
from lookalike.training.stepping import Stepper
from lookalike.training.validation import validate, validation_score

_STEPS_BETWEEN_CHECKS = 20
_SECONDS_OF_GRACE = 15


@dataclass(frozen=True)
class Examples:
    train: np.ndarray
    val: np.ndarray
    """Rows of the data set."""
    labels: np.ndarray
    groups: np.ndarray
    """Numbers, by row. The training classes come first."""


@dataclass
class _OpenRound:
    steps: int
    phase: str
    other_seconds: float
    done: int = 0
    total_loss: float = 0
    step_seconds: float = 0


class Trainer:
    def __init__(
        self,
        config: Config,
        trainable: TrainableStages,
        objective: Objective,
        inputs: FeatureCache,
        examples: Examples,
        replay: list[Round] | None = None,
    ) -> None:
        """With `replay`, nothing is validated: an earlier training's metrics decide again, up to its best round."""
        assert config.budget.rounds
        self.config, self.trainable, self.objective = config, trainable, objective
        self.inputs, self.examples, self.replay, self.process_group = inputs, examples, replay, inputs.process_group
        self.rounds = config.budget.rounds
        self.last_round = best_round(replay) + 1 if replay else self.rounds
        self.optimiser = build_optimiser(config.optimiser, trainable, objective)
        course = Course(
            trainable, self.optimiser, examples.train, examples.labels, config.batch, self.rounds, self._features
        )
        self.schedule = SCHEDULES[config.schedule["name"]](SCHEDULES.options(config.schedule), course)
        self.stepper = Stepper(trainable, objective, inputs, examples.labels)
        self.history: list[Round] = []
        self._best: dict[str, Tensor] = {}
        self._open: _OpenRound | None = None

    @property
    def steps_done(self) -> int:
        return sum(past.steps for past in self.history) + (self._open.done if self._open else 0)

    def train_round(
        self, deadline: Deadline | None, advance: Callable[[float], None], should_pause: Callable[[], bool]
    ) -> Round | None:
        """None if it paused after a step. The state is then whole, and another call goes on from there."""
        index = len(self.history)
        current = self._open = self._open or self._start_round(index, deadline)
        self.trainable.train()
        self.objective.train()
        started, first_step, paused = time.monotonic(), self.steps_done - current.done, False
        total = torch.tensor(float(current.total_loss), device=self.inputs.runtime.device)
        while current.done < current.steps and not paused:
            set_rates(
                self.optimiser, self.config.optimiser, (index + (current.done + 0.5) / current.steps) / self.rounds
            )
            total += self._step(first_step + current.done)
            current.done += 1
            if current.done % _STEPS_BETWEEN_CHECKS == 0:
                self._check_finite(total, "The loss")
            advance(1 / current.steps)
            # A job gets only seconds between SIGTERM and SIGKILL, so a slow validation needs a checkpoint before it.
            slow = any(past.other_seconds > _SECONDS_OF_GRACE for past in self.history[-1:])
            paused = self.process_group.any_rank(should_pause() or (slow and current.done == current.steps))
        self._check_finite(total, "The loss")
        current.total_loss = total.item()
        current.step_seconds += time.monotonic() - started
        return None if paused else self._end_round(index, current)

    def restore_best(self) -> None:
        best = self.history[best_round(self.history)]
        self.trainable.load_state_dict(self._best)
        self.trainable.set_layout(best.sizes, best.weights)
        self.trainable.eval()

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        rounds = {"history": [past.as_json() for past in self.history], "open": self._open and asdict(self._open)}
        return parts | rounds | {"sizes": self.trainable.sizes, "best": self._best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainable.set_layout(state["sizes"])
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        restore_layout(self.optimiser)
        self._best, self.history = state["best"], [Round.from_json(past) for past in state["history"]]
        self._open = state["open"] and _OpenRound(**state["open"])
        if self._open:
            self.schedule.phase = self._open.phase

    def _parts(self) -> dict[str, Any]:
        return {
            "rest": self.trainable,
            "objective": self.objective,
            "optimiser": self.optimiser,
            "schedule": self.schedule,
        }

    def _start_round(self, index: int, deadline: Deadline | None) -> _OpenRound:
        started, budget = time.monotonic(), self.config.budget
        steps = self.replay[index].steps if self.replay else steps_of_next_round(budget, self.history, deadline)
        rng = reseed(self.config.seed, "round start", index)
        self.schedule.start_round(index, rng)
        self._agree_on_schedule()
        if index == 0:
            self.objective.start(lambda network: self.stepper.embed(network, self.schedule.lesson(0, rng).rows, rng))
        return _OpenRound(self.process_group.broadcast(steps), self.schedule.phase, time.monotonic() - started)

    def _step(self, step: int) -> Tensor:
        rng = reseed(self.config.seed, "step", step)
        self.optimiser.zero_grad()
        loss, batch = self.stepper.backward(self.schedule.lesson(step, rng), rng)
        self.schedule.after_backward(batch)
        self.optimiser.step()
        self.objective.after_step(self.trainable)
        return loss

    def _end_round(self, index: int, current: _OpenRound) -> Round:
        started = time.monotonic()
        self.process_group.broadcast_tensors(list(self.trainable.buffers()))
        metrics, weights = (self.replay[index].metrics, self.replay[index].weights) if self.replay else self._validate()
        sizes = list(self.trainable.sizes)
        weights = weights if len(weights) == len(sizes) else self.trainable.weights
        kept = self._keep_if_best(index, metrics)
        self._agree_on_schedule()
        self.schedule.end_round(index, metrics, reseed(self.config.seed, "round end", index))
        split, loss = len(self.trainable.sizes) > len(sizes), current.total_loss / current.steps
        seconds = current.step_seconds, current.other_seconds + time.monotonic() - started
        self.history.append(Round(current.steps, loss, metrics, sizes, weights, current.phase, split, kept, *seconds))
        self._open = None
        return self.history[-1]

    def _agree_on_schedule(self) -> None:
        """Rounding can differ between machines, and would then change a cluster or a split."""
        state = self.process_group.broadcast(self.schedule.state_dict()) if self.process_group.connected else None
        if state is not None and not self.process_group.is_rank_zero:
            self.schedule.load_state_dict(state)

    def _gathered(self, rows: np.ndarray, pick: Callable[[Output], Tensor], what: str) -> Tensor:
        self.process_group.check_can_shard(len(rows), "a split")
        own = torch.cat(
            [pick(output) for output in outputs(self.trainable, self.inputs, rows[self.process_group.shard(len(rows))])]
        )
        values = self.process_group.all_gather(own, len(rows))
        self._check_finite(values, what)
        return values.cpu()

    def _features(self) -> np.ndarray:
        return self._gathered(self.examples.train, lambda output: normalize(output.feature), "A feature").numpy()

    def _validate(self) -> tuple[dict[str, float], list[float]]:
        rows, labels, groups = self.examples.val, self.examples.labels, self.examples.groups
        vectors = self._gathered(rows, lambda output: torch.cat(output.subspaces, dim=1), "An embedding")
        subspaces = [part.numpy() for part in vectors.split(self.trainable.sizes, dim=1)]
        weightings = self.objective.weightings() or [self.trainable.weights]
        return self.process_group.broadcast(validate(subspaces, labels[rows], groups[rows], weightings))

    def _keep_if_best(self, index: int, metrics: dict[str, float]) -> bool:
        if self.replay:
            kept = self.replay[index].kept
        else:
            eligible = self.schedule.may_be_kept(index) or index == self.rounds - 1
            kept = eligible and all(
                validation_score(metrics) >= validation_score(past.metrics) for past in self.history if past.kept
            )
        if kept:
            self._best = {
                key: tensor.detach().to("cpu", copy=True) for key, tensor in self.trainable.state_dict().items()
            }
        return kept

    def _check_finite(self, values: Tensor, what: str) -> None:
        if not values.isfinite().all():
            raise LookalikeError(
                f"{what} became NaN or infinite in round {len(self.history) + 1}, so training stopped"
                f"{'; the last good checkpoint is kept' if self.history else ''}. Start again with a lower "
                f"--learning-rate than {self.config.optimiser.rate:g}, or another loss."
            )
