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
from lookalike.models.rest import Output, Rest
from lookalike.objectives import Batch, Objective
from lookalike.training.budget import Deadline, steps_of_next_round
from lookalike.training.config import Config
from lookalike.training.history import Round, best_round
from lookalike.training.inference import outputs
from lookalike.training.inputs import Inputs
from lookalike.training.optimiser import build_optimiser, set_rates
from lookalike.training.randomness import reseed
from lookalike.training.schedules import SCHEDULES, Course, Lesson
from lookalike.training.validation import merit, validate

_STEPS_BETWEEN_CHECKS = 20


@dataclass(frozen=True)
class Examples:
    train: np.ndarray
    val: np.ndarray
    """Rows of the data set."""
    labels: np.ndarray
    groups: np.ndarray
    """Numbers, by row. The training classes come first."""


class Trainer:
    def __init__(
        self,
        config: Config,
        rest: Rest,
        objective: Objective,
        inputs: Inputs,
        examples: Examples,
        replay: list[Round] | None = None,
    ) -> None:
        """With `replay`, nothing is validated: an earlier training's figures decide again, up to its best round."""
        assert config.budget.rounds
        self.config, self.rest, self.objective = config, rest, objective
        self.inputs, self.examples, self.replay = inputs, examples, replay
        self.rounds = config.budget.rounds
        self.last_round = best_round(replay) + 1 if replay else self.rounds
        self.optimiser = build_optimiser(config.optimiser, rest, objective)
        course = Course(
            rest, self.optimiser, examples.train, examples.labels, config.batch, self.rounds, self._features
        )
        self.schedule = SCHEDULES[config.schedule["name"]](SCHEDULES.options(config.schedule), course)
        self.history: list[Round] = []
        self._best: dict[str, Tensor] = {}

    def train_round(self, deadline: Deadline | None, advance: Callable[[float], None]) -> Round:
        index, started = len(self.history), time.monotonic()
        count = (
            self.replay[index].steps if self.replay else steps_of_next_round(self.config.budget, self.history, deadline)
        )
        rng = reseed(self.config.seed, "round start", index)
        self.schedule.start_round(index, rng)
        if index == 0:
            self.objective.start(lambda network: self._embed(network, self.schedule.lesson(0, rng).rows, rng))

        self.rest.train()
        self.objective.train()
        steps_started, first_step = time.monotonic(), sum(past.steps for past in self.history)
        total = torch.zeros((), device=self.inputs.runtime.device)
        for step in range(count):
            set_rates(self.optimiser, self.config.optimiser, (index + (step + 0.5) / count) / self.rounds)
            total += self._step(first_step + step)
            if step % _STEPS_BETWEEN_CHECKS == 0 or step == count - 1:
                self._check_finite(total, "The loss")
            advance(1 / count)
        step_seconds = time.monotonic() - steps_started

        figures, weights = (self.replay[index].figures, self.replay[index].weights) if self.replay else self._validate()
        sizes, phase = list(self.rest.sizes), self.schedule.phase
        weights = weights if len(weights) == len(sizes) else self.rest.weights
        kept = self._keep_if_best(index, figures)
        self.schedule.end_round(index, figures, reseed(self.config.seed, "round end", index))
        split = len(self.rest.sizes) > len(sizes)
        seconds = step_seconds, time.monotonic() - started - step_seconds
        self.history.append(Round(count, total.item() / count, figures, sizes, weights, phase, split, kept, *seconds))
        return self.history[-1]

    def restore_best(self) -> None:
        best = self.history[best_round(self.history)]
        self.rest.load_state_dict(self._best)
        self.rest.set_layout(best.sizes, best.weights)
        self.rest.eval()

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        history = [asdict(past) for past in self.history]
        return parts | {"sizes": self.rest.sizes, "best": self._best, "history": history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rest.set_layout(state["sizes"])
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._best, self.history = state["best"], [Round(**past) for past in state["history"]]

    def _parts(self) -> dict[str, Any]:
        return {"rest": self.rest, "objective": self.objective, "optimiser": self.optimiser, "schedule": self.schedule}

    def _step(self, step: int) -> Tensor:
        rng = reseed(self.config.seed, "step", step)
        lesson = self.schedule.lesson(step, rng)
        with self.inputs.runtime.autocast():
            output = self.rest(self.inputs.training(lesson.rows, rng), drop_patches=True)
        output.raw.retain_grad()
        batch = self._batch(output, lesson, rng)
        loss = self.objective(batch)
        self.optimiser.zero_grad()
        loss.backward()
        self.schedule.after_backward(batch)
        self.optimiser.step()
        self.objective.after_step(self.rest)
        return loss.detach()

    def _batch(self, output: Output, lesson: Lesson, rng: np.random.Generator) -> Batch:
        labels, images = (
            torch.from_numpy(a).to(output.raw.device) for a in (self.examples.labels[lesson.rows], lesson.rows)
        )
        return Batch(
            output, labels, images, lesson.learner, lesson.joined, lambda net: self._embed(net, lesson.rows, rng)
        )

    @torch.no_grad()
    def _embed(self, network: Rest, rows: np.ndarray, rng: np.random.Generator) -> Output:
        with self.inputs.runtime.autocast():
            return network(self.inputs.training(rows, rng), drop_patches=True)

    def _features(self) -> np.ndarray:
        features = torch.cat([normalize(out.feature) for out in outputs(self.rest, self.inputs, self.examples.train)])
        self._check_finite(features, "A feature")
        return features.cpu().numpy()

    def _validate(self) -> tuple[dict[str, float], list[float]]:
        rows = self.examples.val
        vectors = torch.cat([torch.cat(out.subspaces, dim=1) for out in outputs(self.rest, self.inputs, rows)])
        self._check_finite(vectors, "An embedding")
        subspaces = [part.cpu().numpy() for part in vectors.split(self.rest.sizes, dim=1)]
        weightings = self.objective.weightings() or [self.rest.weights]
        return validate(subspaces, self.examples.labels[rows], self.examples.groups[rows], weightings)

    def _keep_if_best(self, index: int, figures: dict[str, float]) -> bool:
        if self.replay:
            kept = self.replay[index].kept
        else:
            eligible = self.schedule.may_be_kept(index) or index == self.rounds - 1
            kept = eligible and all(merit(figures) >= merit(past.figures) for past in self.history if past.kept)
        if kept:
            self._best = {key: tensor.detach().to("cpu", copy=True) for key, tensor in self.rest.state_dict().items()}
        return kept

    def _check_finite(self, values: Tensor, what: str) -> None:
        if not values.isfinite().all():
            raise LookalikeError(
                f"{what} became NaN or infinite in round {len(self.history) + 1}, so training stopped"
                f"{'; the last good checkpoint is kept' if self.history else ''}. Start again with a lower "
                f"--learning-rate than {self.config.optimiser.rate:g}, or another loss."
            )
