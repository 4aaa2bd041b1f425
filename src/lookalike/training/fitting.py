"""Carrying out a plan on every process: the cached features, the training and any refit."""

import ctypes
import platform
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lookalike.cache.images import ImageCache, images_of
from lookalike.config.budget import MOST_VALIDATED
from lookalike.config.plan import Plan
from lookalike.console import muted, note
from lookalike.data.dataset import Dataset
from lookalike.data.sampling import BalancedSampler, with_classmates
from lookalike.data.splits import deal_folds
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.networks.building import Networks
from lookalike.networks.devices import seeded
from lookalike.networks.distributed import ProcessGroup
from lookalike.networks.feature_cache import FeatureCache, plain_views
from lookalike.networks.network import Network
from lookalike.objectives import OBJECTIVES, Objective, ObjectiveContext
from lookalike.schedules import SCHEDULES
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.storage.run_folder import RunFolder
from lookalike.training.checkpoint import Checkpoints
from lookalike.training.data import Examples
from lookalike.training.folds import Folds, mean_history
from lookalike.training.loop import Deadline, best_round, write_history
from lookalike.training.trainer import TensorBoardLog, Trainer

# --- Which images get the cached augmented views. A larger count only extends the list, and so reuses the cache.


def views_by_class(rows: np.ndarray, labels: np.ndarray, draw_rates: np.ndarray, count: int) -> np.ndarray:
    """(count, 2): a row and a number each. A class gets its share of the draws, and deals it out to its rows in turn.

    `labels` and `draw_rates` are those of `rows`.
    """
    views, turns = [], []
    for label in np.unique(labels):
        members, share = rows[labels == label], draw_rates[labels == label].sum()
        dealt = np.arange(int(share * (count + len(rows))) + 1)
        views.append(np.column_stack([members[dealt % len(members)], 1 + dealt // len(members)]))
        turns.append(dealt / share)
    return np.concatenate(views)[np.argsort(np.concatenate(turns), kind="stable")[:count]]


def equal_chances(rows: np.ndarray, labels: np.ndarray, views: np.ndarray) -> np.ndarray:
    """For each of `rows` the chance that its draw is one of its `views`, such that all classes have the same mean."""
    has_views, classes = np.isin(rows, views[:, 0]), np.unique(labels, return_inverse=True)[1]
    covered = np.bincount(classes, has_views) / np.bincount(classes)
    chance = min(len(views) / (len(views) + len(rows)), covered.min())
    return has_views * chance / covered.clip(1e-12)[classes]


# --- Carrying out a plan: the cached features, the training, and the refit if one was asked for. All ranks do this.


class Fitting:
    def __init__(
        self,
        plan: Plan,
        networks: Networks,
        dataset: Dataset,
        images: ImageCache,
        cache: Cache,
        process_group: ProcessGroup,
    ) -> None:
        """This builds every part, so that a part which cannot work is refused before anything is written."""
        self.plan, self.dataset, self.source, self.runtime = plan, dataset, plan.find_backbone(), plan.runtime()
        self.networks = networks
        self.network, self._objective = self._with_objective(networks.to_train)
        per_case = plan.config.batch.images_per_case or 1
        self.features = FeatureCache(images, self.network.frozen, self.runtime, cache, process_group, per_case)
        examples = Examples.of(dataset, plan.network.classes)
        self.examples = examples = replace(examples, val=with_classmates(MOST_VALIDATED, examples.val, examples.labels))
        self.folds, data = None, plan.config.data
        self.networks_of_folds: list[Network] = []
        if plan.network.classes and not len(examples.val):
            labels, groups = examples.labels[examples.train], examples.groups[examples.train]
            numbers = deal_folds(labels, groups, data.validation_folds, data.split_seed)
            self.folds = Folds(examples, numbers, images, cache, dataset.has_groups)

    def fit(self, run: RunFolder, started: float, checkpoint: dict[str, Any] | None) -> tuple[Network, list[Round]]:
        """The final network, and the history of the validated training. Only rank 0 writes."""
        config, network = self.plan.config, self.network
        if not config.trains:
            return network, []
        if checkpoint and checkpoint["frozen_fingerprint"] != self.features.fingerprint:
            raise LookalikeError(f"The weights of {config.backbone.name} have changed since {run.path} began.")
        self._store_features()
        if self.folds:
            trainer = Trainer(
                config, network, self._objective, self.features, self.examples, self._train_folds(self.folds)
            )
            self._run(trainer, run, started, checkpoint)
            if trainer.process_group.is_rank_zero:
                write_history(run.history, trainer.history)
            return network, trainer.history
        if checkpoint and checkpoint["replay"]:
            history = [Round(**past) for past in checkpoint["replay"]]
        else:
            trainer = Trainer(config, network, self._objective, self.features, self.examples)
            self._run(trainer, run, started, checkpoint)
            history, checkpoint = trainer.history, None
            note(f"Keeping the weights of round {best_round(history) + 1}, which were chosen on the validation split.")
        if config.budget.refit:
            # Validation may hold classes of its own, which now train too.
            classes = self.dataset.kind.classes(one.label for one in self.dataset.cases if one.split != "test")
            examples = Examples.of(self.dataset, classes)
            examples = replace(examples, train=np.union1d(examples.train, examples.val))
            if classes != self.plan.network.classes:
                # The new classes have no cached views.
                self.features.draw_augmented(np.zeros(len(examples.labels)), bool(config.budget.live_views))
            network, objective = self._with_objective(self.plan.build(updated(self.plan.network, classes=classes)))
            self._run(Trainer(config, network, objective, self.features, examples, history), run, started, checkpoint)
        return network, history

    def _train_folds(self, folds: Folds) -> list[Round]:
        """Their mean history. They are short, so an interrupted run repeats them."""
        histories = []
        for fold in range(len(folds)):
            network, objective = self._with_objective(self.plan.build())
            network.frozen = self.network.frozen
            trainer = Trainer(self.plan.config, network, objective, self.features, folds.examples_of(fold))
            trainer.run(f"Fold {fold + 1} of {len(folds)}", None, None)
            histories.append(trainer.history)
            self.networks_of_folds.append(network)
        return mean_history(histories)

    def _with_objective(self, network: Network) -> tuple[Network, Objective]:
        """An untrained network and a new objective for it, both on the device."""
        config, description = self.plan.config, network.description
        network = network.to(self.runtime.device)
        classes, kind = len(description.classes), description.label_kind
        context = ObjectiveContext(network.trainable, classes, config.batch, description.grows, kind, len(self.dataset))
        with seeded(config.seed, "objective"):
            objective = OBJECTIVES[config.objective["name"]](OBJECTIVES.options(config.objective), context)
        if self.plan.config.start_from:
            objective.inherit_weights(self.networks.baseline, description.classes)
        return network, objective.to(self.runtime.device)

    def _store_features(self) -> None:
        config, examples = self.plan.config, self.examples
        # With live views no step reads the plain features, so they are worth storing only if the schedule does.
        if not config.budget.live_views or SCHEDULES[config.schedule["name"]].reads_features:
            self.features.store(plain_views(examples.train), "Features of the training images")
        if len(examples.val):
            self.features.store(plain_views(examples.val), "Features of the validation images")
        rows, rates = BalancedSampler(examples.train, examples.labels, config.batch).draw_rates()
        count = round((config.budget.extra_views or 0) * len(examples.train))
        # Sorted by content, since the order of the files may follow a site or a date.
        order = np.argsort([self.features.images.digests[row] for row in rows], kind="stable")
        rows, labels, chances = rows[order], examples.labels[rows[order]], np.zeros(len(examples.labels))
        views = views_by_class(rows, labels, rates[order], count)
        # Every class is augmented equally often, so that being cropped gives no label away.
        chances[rows] = equal_chances(rows, labels, views)
        self.features.store(views, "Features of augmented views")
        self.features.draw_augmented(chances, bool(config.budget.live_views))

    def _run(self, trainer: Trainer, run: RunFolder, started: float, checkpoint: dict[str, Any] | None) -> None:
        if checkpoint:
            trainer.load_state_dict(checkpoint["trainer"])
        writes = trainer.process_group.is_rank_zero
        facts = {
            "replay": [asdict(past) for past in trainer.replay or []],
            "frozen_fingerprint": self.features.fingerprint,
        }
        checkpoints = Checkpoints(run.checkpoint, started, facts) if writes else None
        if trainer.replay or not writes:
            trainer.run(
                "Training on all labels" if self.folds else "Training again on train and val", None, checkpoints
            )
            return
        with closing(TensorBoardLog(run.tensorboard_log)) if self.plan.config.tensorboard else nullcontext() as log:

            def record(ended: Round) -> None:
                if log:
                    log.catch_up(trainer.history)
                write_history(run.history, trainer.history)
                note(_describe(ended, trainer))

            trainer.run("Training", self._deadline(trainer, started), checkpoints, record)

    def _deadline(self, trainer: Trainer, started: float) -> Deadline | None:
        costs, budget = self.plan.costs, self.plan.config.budget
        if costs is None or budget.minutes is None:
            return None
        end = started + 60 * budget.minutes - costs.afterwards
        if budget.refit:
            # The refit also repeats the rounds before the checkpoint.
            end = (time.monotonic() + end - sum(past.step_seconds for past in trainer.history)) / 2
        return Deadline(end, costs.step, costs.round)


def _describe(result: Round, trainer: Trainer) -> str:
    percent = {name: f"{100 * value:.1f}" for name, value in result.metrics.items()}
    split = f" Plateau: the subspaces are now {' + '.join(map(str, trainer.trainable.sizes))}." if result.split else ""
    graded = f" nDCG@10 {percent['ndcg_at_10']}," if "ndcg_at_10" in percent else ""
    return (
        f"Round {len(trainer.history)}/{trainer.rounds}, {result.steps} steps: loss {result.loss:.3f}; "
        f"validation{graded} R@1 {percent['recall_at_1']}, "
        f"balanced {percent['balanced_recall_at_1']}, NMI {percent['nmi']}.{split}"
    )


# --- Keeping freed memory for the next batch.

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the system, and faulting it in again can take a third of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # These are the limits that glibc reaches by itself in a process that uses large blocks.
        for option, value in ((_MMAP_MAX, 65536), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 64 << 20)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)


# --- What every rank but 0 does under `torchrun`: it follows rank 0's plan, and writes nothing into the run.


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    dataset: Dataset
    checkpoint: dict[str, Any] | None


def work(run: RunFolder, cache: Cache, process_group: ProcessGroup) -> None:
    assignment: Assignment | None = process_group.broadcast(None)
    if assignment is None:
        return
    plan, cases = assignment.plan, assignment.dataset.cases
    with muted(), reusing_memory():
        images = images_of(cases, Views(plan.config.views), cache)
        if images.digests != [case.digest for case in cases]:
            source = plan.config.data.source
            raise LookalikeError(f"Process {process_group.rank} finds other images in {source} than the first one.")
        fitting = Fitting(plan, plan.networks(), assignment.dataset, images, cache, process_group)
        fitting.fit(run, 0, assignment.checkpoint)
