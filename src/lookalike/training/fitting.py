"""Training one network, as every process does: caching the features, training, and refitting if asked."""

import ctypes
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lookalike.cache.images import ImageCache
from lookalike.config.budget import MOST_VALIDATED
from lookalike.config.plan import Plan
from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.data.sampling import BalancedSampler, with_classmates
from lookalike.data.splits import deal_folds
from lookalike.errors import LookalikeError, counted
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
from lookalike.training.trainer import TensorBoardLog, Trainer, in_words

# The numbers of glibc's `mallopt` parameters M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def views_by_class(rows: np.ndarray, labels: np.ndarray, draw_rates: np.ndarray, count: int) -> np.ndarray:
    """Choose `count` augmented views to cache, and return the row and the view number of each, with shape (count, 2).

    Each class gets views in proportion to how often it is sampled, and its images take turns. `labels` and `draw_rates`
    have one entry for each of `rows`. A larger count only extends the list, so views that are already cached are
    reused.
    """
    views, turns = [], []
    for label in np.unique(labels):
        members, share = rows[labels == label], draw_rates[labels == label].sum()
        dealt = np.arange(int(share * (count + len(rows))) + 1)
        views.append(np.column_stack([members[dealt % len(members)], 1 + dealt // len(members)]))
        turns.append(dealt / share)
    return np.concatenate(views)[np.argsort(np.concatenate(turns), kind="stable")[:count]]


def equal_chances(rows: np.ndarray, labels: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, the probability that a training step uses one of the image's cached augmented views.

    The mean probability is the same for all classes, so that being augmented reveals nothing about an image's class.
    """
    has_views, classes = np.isin(rows, views[:, 0]), np.unique(labels, return_inverse=True)[1]
    covered = np.bincount(classes, has_views) / np.bincount(classes)
    chance = min(len(views) / (len(views) + len(rows)), covered.min())
    return has_views * chance / covered.clip(1e-12)[classes]


class Fitting:
    """Carries out a plan: it caches the frozen stages' features and trains the network. Every process runs it."""

    def __init__(
        self,
        plan: Plan,
        networks: Networks,
        dataset: Dataset,
        images: ImageCache,
        cache: Cache,
        process_group: ProcessGroup,
    ) -> None:
        """Build the network and the objective now, so that invalid settings are refused before anything is written."""
        self.plan, self.dataset, self.source, self.runtime = plan, dataset, plan.find_backbone(), plan.runtime()
        self.networks, self.cache = networks, cache
        self.network, self._objective = self._with_objective(networks.to_train)
        self.features = FeatureCache(images, self.network.frozen, self.runtime, cache, process_group)
        examples = Examples.of(dataset, plan.network.classes)
        self.examples = examples = replace(examples, val=with_classmates(MOST_VALIDATED, examples.val, examples.labels))
        self.validated = np.empty((0, 0), np.float32)
        """For one of several learners, the validation images' embeddings after the training and before a refit."""
        self.folds, data = None, plan.config.data
        self.networks_of_folds: list[Network] = []
        if plan.network.classes and not len(examples.val):
            labels, groups = examples.labels[examples.train], examples.groups[examples.train]
            numbers = deal_folds(labels, groups, data.validation_folds, data.split_seed)
            self.folds = Folds(examples, numbers, images, cache, dataset.has_groups)

    def fit(
        self, run: RunFolder, started: float, checkpoint: dict[str, Any] | None, earlier: Sequence[list[Round]] = ()
    ) -> tuple[Network, list[Round]]:
        """Train the network, and return it with the history of its rounds.

        After a refit, the history is still that of the first training, which was validated. Only rank 0 writes into the
        run folder. `earlier` holds the histories of the learners that were trained before this one.
        """
        config, network = self.plan.config, self.network
        if not config.trains:
            return network, []
        if checkpoint and checkpoint["frozen_fingerprint"] != self.features.fingerprint:
            raise LookalikeError(
                f"The pretrained weights of {config.backbone.name} have changed since the training in {run.path} "
                "began, so it cannot be resumed. Restore the weights, or start again with --overwrite."
            )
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
            self.validated = checkpoint.get("validated", self.validated)
        else:
            trainer = Trainer(config, network, self._objective, self.features, self.examples)
            self._run(trainer, run, started, checkpoint, earlier)
            history, checkpoint = trainer.history, None
            if self.plan.learners or self.plan.number:
                self.validated = trainer.validation_vectors()
            if len(history) < trainer.rounds:
                note("The training stops early, because the validation score has fallen.")
            note(f"Keeping the weights of round {best_round(history) + 1}, which were chosen on the validation split.")
        if config.budget.refit:
            # The validation split may hold classes that the training split lacks, and the refit trains on them too.
            classes = self.dataset.kind.classes(case.label for case in self.dataset.cases if case.split != "test")
            examples = Examples.of(self.dataset, classes)
            examples = replace(examples, train=np.union1d(examples.train, examples.val))
            if classes != self.plan.network.classes:
                # The added classes have no cached augmented views, so no class uses cached views in the refit.
                self.features.draw_augmented(np.zeros(len(examples.labels)), bool(config.budget.live_views))
            network, objective = self._with_objective(self.plan.build(updated(self.plan.network, classes=classes)))
            self._run(Trainer(config, network, objective, self.features, examples, history), run, started, checkpoint)
        return network, history

    def _train_folds(self, folds: Folds) -> list[Round]:
        """Train one network for each fold, and return the mean of their histories.

        These trainings are short, so they save no checkpoints, and a resumed run repeats them.
        """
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
        """Build a new objective for an untrained network, and return both after moving them to the device."""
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
        # With live augmentation no step reads the features of unaugmented images, so they are cached only for a
        # schedule that reads them.
        if not config.budget.live_views or SCHEDULES[config.schedule["name"]].reads_features:
            self.features.store(plain_views(examples.train), "Features of the training images")
        # An added learner freezes only its first layers, whose output is larger than it is costly to compute.
        if len(examples.val) and not self.plan.number:
            self.features.store(plain_views(examples.val), "Features of the validation images")
        rows, rates = BalancedSampler(examples.train, examples.labels, config.batch).draw_rates()
        count = round((config.budget.extra_views or 0) * len(examples.train))
        # The images are sorted by digest, because the order of the files may follow the site or the date.
        order = np.argsort([self.features.images.digests[row] for row in rows], kind="stable")
        rows, labels, chances = rows[order], examples.labels[rows[order]], np.zeros(len(examples.labels))
        views = views_by_class(rows, labels, rates[order], count)
        chances[rows] = equal_chances(rows, labels, views)
        self.features.store(views, "Features of augmented views")
        self.features.draw_augmented(chances, bool(config.budget.live_views))

    def _run(
        self,
        trainer: Trainer,
        run: RunFolder,
        started: float,
        checkpoint: dict[str, Any] | None,
        earlier: Sequence[list[Round]] = (),
    ) -> None:
        if checkpoint:
            trainer.load_state_dict(checkpoint["trainer"])
        writes = trainer.process_group.is_rank_zero
        extra_state = {
            "replay": [asdict(past) for past in trainer.replay or []],
            "frozen_fingerprint": self.features.fingerprint,
        } | ({"validated": self.validated} if self.validated.size else {})
        checkpoints = Checkpoints(run.checkpoint_of(self.plan.number), started, extra_state) if writes else None
        if trainer.replay or not writes:
            trainer.run(
                "Training on all labels" if self.folds else "Refitting on the training and validation images",
                None,
                checkpoints,
            )
            return
        log_folder = run.tensorboard_log / (f"learner-{self.plan.number + 1}" if self.plan.number else "")
        with closing(TensorBoardLog(log_folder)) if self.plan.config.tensorboard else nullcontext() as log:

            def record(ended: Round) -> None:
                if log:
                    log.catch_up(trainer.history)
                write_history(run.history, *earlier, trainer.history)
                note(_describe_round(ended, trainer))

            title = f"Training learner {self.plan.number + 1}" if self.plan.number else "Training"
            trainer.run(title, self._deadline(trainer, started), checkpoints, record)

    def _deadline(self, trainer: Trainer, started: float) -> Deadline | None:
        costs, budget = self.plan.costs, self.plan.config.budget
        if costs is None or budget.minutes is None:
            return None
        now, spent = time.monotonic(), sum(past.step_seconds + past.other_seconds for past in trainer.history)
        # A resumed training has already spent a part of its share.
        end = now - spent + costs.share * (started + 60 * budget.minutes - costs.afterwards - now + spent)
        if budget.refit:
            # The refit needs half of the time. It also repeats the rounds that were trained before the checkpoint.
            end = (now + end - sum(past.step_seconds for past in trainer.history)) / 2
        return Deadline(end, costs.step, costs.round)


def _describe_round(result: Round, trainer: Trainer) -> str:
    sizes = " + ".join(map(str, trainer.trainable.sizes))
    split = ""
    if result.split:
        split = (
            " The validation score stopped improving, so a subspace was split. The subspaces now have "
            f"{sizes} dimensions."
        )
    elif result.undone:
        split = " The validation score did not recover from the last split, so that split was undone."
    return (
        f"Round {len(trainer.history)}/{trainer.rounds}, {counted(result.steps, 'step')}: loss {result.loss:.3f}; "
        f"validation {in_words(result.metrics)}.{split}"
    )


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Make glibc keep freed memory for reuse while the context is open.

    By default glibc returns each large tensor's memory to the system, and the page faults from allocating it again can
    take a third of a training step.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # Restore the values that glibc would reach by itself in a process that allocates large blocks.
        for option, value in ((_MMAP_MAX, 65536), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 64 << 20)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
