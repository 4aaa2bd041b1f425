"""The work after the last training step: comparing the trained network with the untrained backbone, fitting the
whitening, and scoring the folds of a cross-validation."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lookalike.cache.images import ImageCache, images_of
from lookalike.cache.survey import survey
from lookalike.config.backbone import APPEARANCE_DEPTH
from lookalike.config.budget import IMAGES_FOR_APPEARANCE
from lookalike.config.rules import appearance_dim
from lookalike.config.settings import Config
from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.data.nouns import Nouns
from lookalike.inference.description import AppearanceSettings
from lookalike.inference.whitening import whitening_against
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.metrics.summary import Summary
from lookalike.networks.building import build_fallback, project_content
from lookalike.networks.devices import Runtime
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.feature_cache import FeatureCache
from lookalike.networks.network import Appearance, Network, pooled
from lookalike.prediction.predictor import Predictor
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table, updated
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.training.fitting import Fitting
from lookalike.training.learners import Trained
from lookalike.training.loop import best_round
from lookalike.training.trainer import history_metrics, in_words, score_name, validation_score

# With fewer validation groups than this, a bootstrap over the groups underestimates the noise.
_FEWEST_GROUPS = 20
# A 95% confidence interval reaches this many standard errors to each side.
_STANDARD_ERRORS = 1.96
# A covariance is estimated only from at least this many images, or pairs of views of an image.
_FEWEST_IMAGES, _FEWEST_PAIRS = 8, 100
# Two levels of the mean similarity between images under the untrained backbone. Below the first level the embedding
# needs no whitening, and above the second level it gets the strongest whitening.
_WELL_SEPARATED, _ALL_ALIKE = 0.1, 0.5
# For an untrained model: the strongest whitening of the main embedding, and the smallest factor by which the appearance
# subspace's share is multiplied when little whitening is needed.
_MAX_CONTENT_WHITENING, _MIN_APPEARANCE_FACTOR = 0.75, 0.1
# The number of images that are paired with an augmented view, to estimate the variation that whitening suppresses.
_PAIRS_OF_VIEWS = 1000
_FeatureBatches = Iterable[tuple[Tensor, Iterable[Tensor]]]
"""Batches of the frozen stages' output. Each comes with the output for any number of augmented views of its images."""


def can_fall_back(config: Config) -> bool:
    """Return whether the untrained backbone may replace a trained model that validates worse.

    That is allowed only for a training that starts from published weights.
    """
    return config.fall_back and config.backbone.pretrained and config.trains and not config.start_from


class Fallback:
    """The untrained backbone, which replaces the trained model if validation shows that training clearly did harm."""

    def __init__(self, fitting: Fitting, cache: Cache) -> None:
        """Score the untrained backbone on the validation images. This can be done before the training."""
        self._fitting, runtime, description = fitting, fitting.runtime, fitting.plan.network
        self._network = build_fallback(fitting.source, description.backbone, description.views, description.classes).to(
            runtime.device
        )
        self._network.description = updated(
            self._network.description, label_kind=description.label_kind, cases=description.cases
        )
        if fitting.folds:
            self._summary = fitting.folds.summarise([self._network] * len(fitting.folds))
        else:
            encoder = TorchEncoder(self._network, runtime.precision)
            self._summary = self._summarise(
                encoder.encode_rows(fitting.features.images, fitting.examples.val, cache).vectors
            )
        self._network.cpu()
        note(f"Before training: validation {in_words(self.metrics)}.")

    @property
    def metrics(self) -> dict[str, float]:
        return history_metrics(self._summary)

    def better_network(self, learners: Trained) -> Network:
        """Return the first trained network, unless the untrained backbone validates better by more than the noise.

        For unseen classes, the trained network must be better by more than the noise, since a gain on the classes of
        the validation split need not carry over to others.
        """
        fitting, rows = self._fitting, self._fitting.examples.val
        trained, after = learners.networks[0], validation_score(learners.kept_metrics)
        before = validation_score(self.metrics)
        if fitting.folds:
            summary = fitting.folds.summarise(fitting.networks_of_folds)
            after = validation_score(history_metrics(summary))
        elif learners.vectors is not None:
            summary = self._summarise(learners.vectors)
        else:
            # With --refit the network has trained on the validation images. So these embeddings serve only to estimate
            # the noise, and the score after training comes from the history.
            encoder = TorchEncoder(trained, fitting.runtime.precision)
            vectors = [output.joined(trained.subspaces.weights) for output in encoder.outputs(fitting.features, rows)]
            summary = self._summarise(torch.cat(vectors).cpu().numpy())
        noise = _noise(summary, self._summary)
        scores = f"the search scores {after:.1%} after training and {before:.1%} before ({score_name(self.metrics)})"
        nouns = Nouns.of(fitting.dataset.cases, trained.description.cases.by, fitting.dataset.grouped_by)
        if after - before > noise:
            note(f"Training beat the untrained backbone. On the validation {nouns.cases}, {scores}.")
        elif before - after > noise or (fitting.plan.config.data.unseen_classes and (noise < np.inf or after < before)):
            verdict = "did not clearly beat" if after > before else "did not beat"
            fitting.dataset.warn(
                f"Training {verdict} the untrained backbone. On the validation {nouns.cases}, {scores}. The "
                "untrained backbone is therefore saved as the model."
            )
            return self._network.to(fitting.runtime.device)
        else:
            count, groups = len(summary.groups), len(np.unique(summary.groups))
            cases = nouns.count({"cases": count} | ({"groups": groups} if groups < count else {}), "validation")
            fitting.dataset.warn(
                f"Training may not have helped. On {cases}, {scores}. Any difference could be chance. This check "
                "concerns only the search, and the trained model is kept because it is not clearly worse."
            )
        return trained

    def _summarise(self, vectors: np.ndarray) -> Summary:
        examples = self._fitting.examples
        return summarise(Embedded.of(vectors, examples.truth[examples.val], examples.groups[examples.val]))


def _noise(first: Summary, second: Summary) -> float:
    """Return half the width of the 95% confidence interval of the difference between two models' validation scores.

    The interval comes from a paired bootstrap over groups, and is infinite if there are too few groups.
    """
    if len(np.unique(first.groups)) < _FEWEST_GROUPS:
        return np.inf
    gaps = [
        validation_score(history_metrics(first, weights)) - validation_score(history_metrics(second, weights))
        for weights in first.resampled_weights()
    ]
    return _STANDARD_ERRORS * float(np.std(gaps, ddof=1))


def views_for_whitening(config: Config, images: int) -> int:
    """Return how many augmented views of each of these images the whitening needs.

    Few images get several views each. Whitened by their own covariance, they would all be equally unlike each other.
    """
    return 0 if config.trains or config.budget.extra_views == 0 else math.ceil(_FEWEST_PAIRS / max(images, 1))


@torch.no_grad()
def fit_whitening(network: Network, config: Config, batches: _FeatureBatches, runtime: Runtime) -> None:
    """Fit the appearance subspace and add it to the network, if the config asks for one.

    For a model that was not trained, also whiten the main embedding. Neither step uses labels or groups.
    """
    layers = _appearance_layer_count(network.eval())

    def content_and_appearance(inputs: Tensor) -> list[np.ndarray]:
        with runtime.autocast():
            last, middle = network.features(inputs, layers)
            weights = network.trainable.pool(last).position_weights
        content = last.positions.mean(dim=1) if last.class_token is None else last.class_token
        return [part.float().cpu().numpy() for part in (content, pooled(middle, weights))]

    plain, differences = [], []
    for inputs, views in batches:
        plain.append(unaugmented := content_and_appearance(inputs))
        for view in views:
            differences.append(list(map(np.subtract, unaugmented, content_and_appearance(view))))
    content, appearance_features = map(np.concatenate, zip(*plain, strict=True))
    noises: list[np.ndarray | None] = [None, None]
    if sum(len(part) for part, _ in differences) >= _FEWEST_PAIRS:
        noises = list(map(np.concatenate, zip(*differences, strict=True)))

    share = config.embedding.appearance
    if not config.trains:
        if len(np.unique(content, axis=0)) < _FEWEST_IMAGES:
            project_content(network, torch.eye(content.shape[1]))
            return
        share *= max(_whiten_content(network, content, noises[0]), _MIN_APPEARANCE_FACTOR)
    if share:
        dim = appearance_dim(config.embedding)
        appearance = Appearance(
            AppearanceSettings(dim=dim, share=share, channels=appearance_features.shape[1], tuned_layers=layers)
        )
        appearance.fit(appearance_features, noises[1])
        network.add_appearance(appearance)


def _whiten_content(network: Network, content: np.ndarray, noise: np.ndarray | None) -> float:
    """Whiten the main embedding of an untrained network, and return the strength of the whitening, from 0 to 1.

    The more alike the backbone finds these images, the stronger is the whitening.
    """
    mean_similarity = normalize(torch.from_numpy(content)).mean(dim=0).square().sum().item()
    strength = float(np.interp(mean_similarity, (_WELL_SEPARATED, _ALL_ALIKE), (0, 1)))
    matrix = torch.from_numpy(whitening_against(content, noise, _MAX_CONTENT_WHITENING * strength))
    # The mean is projected out instead of subtracted, because an explanation could not attribute a constant offset to
    # any position of the image.
    mean = normalize(torch.from_numpy(content.mean(axis=0)) @ matrix, dim=0)
    project_content(network, matrix - strength * torch.outer(matrix @ mean, mean))
    return strength


def _appearance_layer_count(network: Network) -> int:
    """Return how many trainable layers an image passes through before the appearance subspace reads its features."""
    used, frozen = network.description.backbone.stage or 0, network.description.backbone.frozen or 0
    if 2 * frozen >= used or not network.is_divisible:
        return 0
    return 1 + math.ceil(APPEARANCE_DEPTH * used) - len(network.frozen.layers)


def finish(
    fitting: Fitting, fallback: Fallback | None, learners: Trained, cache: Cache
) -> tuple[Network, Predictor | None, Table | None]:
    """Choose the final network, fit its whitening and add its learners.

    Return the network, the predictor and the metrics from cross-validation. The last two are None unless the run has
    folds.
    """
    config, trained = fitting.plan.config, learners.networks[0]
    _warn_if_no_split_remains(fitting, learners.histories[0])
    network = fallback.better_network(learners) if fallback else trained
    unlabelled, unlabelled_groups = _unlabelled_images(fitting, cache) or (None, np.empty(0))
    if config.embedding.appearance or not config.trains:
        fit_whitening(network, config, _frozen_features(fitting, network, unlabelled, cache), fitting.runtime)
    if network is trained:
        learners.join(fitting.plan)
    if not (folds := fitting.folds):
        return network, None, None

    networks = fitting.networks_of_folds if network is trained and config.trains else [network] * len(folds)
    for fold_network in networks if network.appearance else ():
        fold_network.add_appearance(network.appearance)  # type: ignore[arg-type]
    rows = np.arange(len(unlabelled_groups))
    encoded_unlabelled = (
        (TorchEncoder(network).encode_rows(unlabelled, rows, cache), unlabelled_groups) if unlabelled else None
    )
    metrics, predictor = folds.assess(
        network, networks, fitting.networks.baseline.to(network.device), encoded_unlabelled
    )
    return network, predictor, metrics


def _warn_if_no_split_remains(fitting: Fitting, history: list[Round]) -> None:
    if not history or sum(past.split for past in history) > sum(past.undone for past in history):
        return
    schedule, metrics = fitting.plan.config.schedule, [past.metrics for past in history]
    is_single = len(history[0].sizes) == 1
    outcome = "the model is a single learner (it has one subspace)" if is_single else "no subspace was added"
    if any(past.undone for past in history):
        # Without a fine-tuning phase, the kept round can lie between the split and its undoing.
        if history[best_round(history)].sizes == history[0].sizes:
            fitting.dataset.warn(
                f"The only split of the embedding was undone, so {outcome}. The validation score did not recover from "
                "that split. To keep every split, pass --set schedule.recovery_rounds=0."
            )
    elif reason := SCHEDULES[schedule["name"]].reason_for_no_split(SCHEDULES.options(schedule), metrics):
        fitting.dataset.warn(f"The embedding was never split, so {outcome}. {reason}")


def _unlabelled_images(fitting: Fitting, cache: Cache) -> tuple[ImageCache, np.ndarray] | None:
    """Choose unlabelled images to fit the whitening on, if the training images alone are too few.

    Return the images and their groups, or None if no image was chosen. Images of a validation or test group are never
    chosen.
    """
    dataset, rng = fitting.dataset, np.random.default_rng(0)
    held_out = {case.group for case in dataset.cases if case.split != "train"} - {""}
    allowed = [case for case in dataset.unlabelled if case.group not in held_out and case.split in ("", "train")]
    wanted = max(0, IMAGES_FOR_APPEARANCE - len(fitting.examples.train))
    chosen = Dataset([allowed[row] for row in np.sort(rng.permutation(len(allowed))[:wanted])])
    if not chosen.cases:
        return None
    views = fitting.features.images.views
    survey(chosen, views.settings.window, cache, views)
    images = images_of(chosen.cases, views, cache)
    images.keep_readable(chosen)
    return (images, chosen.groups()) if chosen.cases else None


def _frozen_features(
    fitting: Fitting, network: Network, unlabelled: ImageCache | None, cache: Cache
) -> _FeatureBatches:
    config, features, rng = fitting.plan.config, fitting.features, np.random.default_rng(0)
    rows = rng.permutation(fitting.examples.train)[:IMAGES_FOR_APPEARANCE]
    encoder = TorchEncoder(network, fitting.runtime.precision)
    if not config.trains:
        # These features are cached, because the untrained baseline and the audit use them too.
        features = encoder.cached_features(features.images, rows, cache)
    elif network.frozen.fingerprint() != features.fingerprint:
        features = FeatureCache(features.images, network.frozen, fitting.runtime, cache)
    sets = [(features, rows)]
    if unlabelled:
        unlabelled_rows = rng.permutation(len(unlabelled.digests))
        sets.append((encoder.cached_features(unlabelled, unlabelled_rows, cache), unlabelled_rows))
    samples = [(features, features.images.sample(rows, IMAGES_FOR_APPEARANCE, rng)) for features, rows in sets]
    views, pairs_left = views_for_whitening(config, sum(len(numbers) for _, numbers in samples)), _PAIRS_OF_VIEWS
    for features, numbers in samples:
        for start in range(0, len(numbers), features.batch_size):
            batch = numbers[start : start + features.batch_size]
            yield features.plain(batch), [features.augmented(batch, rng) for _ in range(views * (pairs_left > 0))]
            pairs_left -= len(batch)
