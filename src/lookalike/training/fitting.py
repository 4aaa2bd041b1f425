"""Running a training to its end, with a checkpoint after each round, and then the refit if one was asked for."""

import signal
import time
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from lookalike.console import note, progress_bar
from lookalike.errors import LookalikeError
from lookalike.models.building import build_network, build_objective
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.network import Network
from lookalike.objectives import Objective
from lookalike.planning.budget import Costs
from lookalike.planning.config import Config
from lookalike.storage.run_folder import RunFolder
from lookalike.training.budget import Deadline
from lookalike.training.checkpoint import write_checkpoint
from lookalike.training.data import TrainingData
from lookalike.training.history import Round, best_round, write_history
from lookalike.training.loop import Trainer
from lookalike.training.stopping import termination_request
from lookalike.training.tensorboard_log import TensorBoardLog

_MOST_SECONDS_BETWEEN_CHECKPOINTS = 600


class Fitting:
    def __init__(
        self, config: Config, run: RunFolder, data: TrainingData, inputs: FeatureCache, started: float
    ) -> None:
        self._config, self._run, self._data, self._inputs, self._started = config, run, data, inputs, started
        self._saved = time.monotonic()

    def fit(
        self, network: Network, objective: Objective, costs: Costs | None, checkpoint: dict[str, Any] | None
    ) -> tuple[Network, list[Round]]:
        """The final network, and the history of the validated training."""
        config, examples = self._config, self._data.examples
        if checkpoint and checkpoint["front"] != self._inputs.fingerprint:
            raise LookalikeError(f"The weights of {config.backbone.name} have changed since {self._run.path} began.")
        if checkpoint and checkpoint["replay"]:
            history = [Round.from_json(past) for past in checkpoint["replay"]]
        else:
            trainer = Trainer(config, network.trainable, objective, self._inputs, examples)
            config.schedule |= trainer.schedule.options.model_dump(mode="json")
            history, checkpoint = self._finish(trainer, "Training", self._deadline(costs, checkpoint), checkpoint), None
            note(f"Keeping round {best_round(history) + 1}, the best on validation of those that may be kept.")
        if config.budget.refit:
            network = build_network(config, self._data.source, self._refit_classes()).to(network.device)
            examples = replace(examples, train=np.union1d(examples.train, examples.val), labels=self._refit_labels())
            trainer = Trainer(
                config, network.trainable, build_objective(config, network), self._inputs, examples, history
            )
            self._finish(trainer, "Training again on train and val", None, checkpoint)
        return network, history

    def _finish(
        self, trainer: Trainer, title: str, deadline: Deadline | None, checkpoint: dict[str, Any] | None
    ) -> list[Round]:
        if checkpoint:
            trainer.load_state_dict(checkpoint["trainer"])
            note(f"Continuing after step {trainer.steps_done:,}, in round {len(trainer.history) + 1}.")
        logs = self._config.tensorboard and trainer.process_group.is_rank_zero and not trainer.replay
        with (
            termination_request() as terminated,
            closing(TensorBoardLog(self._run.tensorboard_log)) if logs else nullcontext() as tensorboard_log,
            progress_bar(title, trainer.last_round, len(trainer.history)) as advance,
        ):

            def should_pause() -> bool:
                return terminated.is_set() or time.monotonic() - self._saved > _MOST_SECONDS_BETWEEN_CHECKPOINTS

            while len(trainer.history) < trainer.last_round:
                result = trainer.train_round(deadline, advance, should_pause)
                if tensorboard_log:
                    tensorboard_log.catch_up(trainer.history)
                self._save(trainer)
                if result and not trainer.replay:
                    note(_describe(result, trainer))
                if trainer.process_group.any_rank(terminated.is_set()):
                    terminated.set()
                    note(f"Terminated, with a checkpoint after step {trainer.steps_done:,}. Go on with --resume.")
                    break
        if terminated.is_set():
            raise SystemExit(128 + signal.SIGTERM)  # The caller's own handler has let the process live.
        trainer.restore_best()
        return trainer.history

    def _save(self, trainer: Trainer) -> None:
        if trainer.process_group.is_rank_zero:
            state = {
                "trainer": trainer.state_dict(),
                "replay": [past.as_json() for past in trainer.replay or []],
                "front": self._inputs.fingerprint,
                "seconds": time.monotonic() - self._started,
            }
            # The history first, so that no checkpoint is ever ahead of it.
            if trainer.history and not trainer.replay:
                write_history(self._run.history, trainer.history)
            write_checkpoint(self._run.checkpoint, state)
        self._saved = time.monotonic()

    def _deadline(self, costs: Costs | None, checkpoint: dict[str, Any] | None) -> Deadline | None:
        if costs is None or self._config.budget.minutes is None:
            return None
        end = self._started + 60 * self._config.budget.minutes - costs.afterwards
        if self._config.budget.refit:
            # The refit also repeats the rounds before the checkpoint.
            spent = sum(past["step_seconds"] for past in checkpoint["trainer"]["history"]) if checkpoint else 0
            end = (time.monotonic() + end - spent) / 2
        return Deadline(end, costs.step, costs.round)

    def _refit_classes(self) -> list[str]:
        return sorted({sample.label for sample in self._data.dataset.samples if sample.split != "test"})

    def _refit_labels(self) -> np.ndarray:
        """Validation may hold classes of its own, which now train too."""
        return np.searchsorted(self._refit_classes(), self._data.dataset.labels())


def _describe(result: Round, trainer: Trainer) -> str:
    percent = {name: f"{100 * value:.1f}" for name, value in result.metrics.items()}
    split = f" Plateau: the subspaces are now {' + '.join(map(str, trainer.trainable.sizes))}." if result.split else ""
    return (
        f"Round {len(trainer.history)}/{trainer.rounds}, {result.steps} steps: loss {result.loss:.3f}; validation R@1 "
        f"{percent['recall_at_1']}, balanced {percent['balanced_recall_at_1']}, NMI {percent['nmi']}.{split}"
    )
