"""What follows the last step: the choice between the trained and the untrained network, and the whitening."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lookalike.cache.images import ImageCache, images_of
from lookalike.cache.survey import survey
from lookalike.config.budget import IMAGES_FOR_APPEARANCE
from lookalike.config.rules import appearance_dim
from lookalike.config.settings import Config
from lookalike.console import note
from lookalike.data.dataset import Dataset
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
from lookalike.training.loop import best_round
from lookalike.training.trainer import recorded, score_name, validation_score

# --- Keeping the backbone as it was, when validation shows beyond noise that training made it worse.

# With fewer, resampling them understates the noise.
_FEWEST_GROUPS = 20
_STANDARD_ERRORS = 1.96


def can_fall_back(config: Config) -> bool:
    """Only on published weights that the training starts from."""
    return config.fall_back and config.backbone.pretrained and config.trains and not config.start_from


class Fallback:
    def __init__(self, fitting: Fitting, cache: Cache) -> None:
        """This validates the untrained backbone, which can be done before the training."""
        self._fitting, runtime, like = fitting, fitting.runtime, fitting.plan.network
        self._network = build_fallback(fitting.source, like.backbone, like.views, like.classes).to(runtime.device)
        self._network.description = updated(self._network.description, label_kind=like.label_kind, cases=like.cases)
        if fitting.folds:
            self._summary = fitting.folds.summarise([self._network] * len(fitting.folds))
        else:
            encoder = TorchEncoder(self._network, runtime.precision)
            self._summary = self._summarise(
                encoder.encode_rows(fitting.features.images, fitting.examples.val, cache).vectors
            )
        self._network.cpu()

    @property
    def metrics(self) -> dict[str, float]:
        return recorded(self._summary)

    def better_network(self, trained: Network, history: list[Round]) -> Network:
        fitting, rows = self._fitting, self._fitting.examples.val
        after, before = validation_score(history[best_round(history)].metrics), validation_score(self.metrics)
        if fitting.folds:
            summary = fitting.folds.summarise(fitting.networks_of_folds)
            after = validation_score(recorded(summary))
        else:
            # A refitted network has seen these images, so it gives only the noise, and the history gives the gain.
            encoder = TorchEncoder(trained, fitting.runtime.precision)
            vectors = [own.joined(trained.subspaces.weights) for own in encoder.outputs(fitting.features, rows)]
            summary = self._summarise(torch.cat(vectors).cpu().numpy())
        reach = _noise(summary, self._summary)
        scores = f"({100 * after:.1f} against {100 * before:.1f}, as {score_name(self.metrics)})"
        if after - before > reach:
            note(f"Training beat the untrained backbone on validation {scores}.")
        elif before - after > reach:
            fitting.dataset.warn(
                f"Training did not beat the untrained backbone on validation {scores}, so the model is that backbone."
            )
            return self._network.to(fitting.runtime.device)
        else:
            images, groups = len(summary.groups), len(np.unique(summary.groups))
            cases = f"{images:,} validation images" + f" in {groups:,} groups" * (groups < images)
            fitting.dataset.warn(
                f"Whether training beat the untrained backbone cannot be told from {cases} {scores}. "
                "The trained model is kept."
            )
        return trained

    def _summarise(self, vectors: np.ndarray) -> Summary:
        examples = self._fitting.examples
        return summarise(Embedded.of(vectors, examples.truth[examples.val], examples.groups[examples.val]))


def _noise(first: Summary, second: Summary) -> float:
    """Half the 95% interval of the difference of their scores, from a paired bootstrap over groups."""
    if len(np.unique(first.groups)) < _FEWEST_GROUPS:
        return np.inf
    gaps = [
        validation_score(recorded(first, weights)) - validation_score(recorded(second, weights))
        for weights in first.resampled_weights()
    ]
    return _STANDARD_ERRORS * float(np.std(gaps, ddof=1))


# --- Fitting the parts of a finished network that need no label and no group: the whitening of its subspaces.

# Earlier features know too little, and later ones are tuned too far.
_DEPTH = 0.6
# A covariance of fewer says nothing.
_FEWEST_IMAGES, _FEWEST_PAIRS = 8, 100
# Mean similarities of the untrained backbone: it tells such images apart as it is, or it finds them all alike.
_TOLD_APART, _ALL_ALIKE = 0.1, 0.5
_STRONGEST_ON_CONTENT, _LEAST_OF_THE_SHARE = 0.75, 0.1

Batches = Iterable[tuple[Tensor, Tensor | None]]
"""Frozen features of some images, and perhaps those of an augmented view of each."""


@torch.no_grad()
def fit_whitening(network: Network, config: Config, batches: Batches, runtime: Runtime) -> None:
    """Add the appearance subspace, if the config has one. Without training, the other subspace is whitened too."""
    layers = _tuned_layers(network.eval())

    def content_and_looks(inputs: Tensor) -> list[np.ndarray]:
        with runtime.autocast():
            last, middle = network.features(inputs, layers)
            attention = network.trainable.head(last).attention
        content = last.positions.mean(dim=1) if last.class_token is None else last.class_token
        return [part.float().cpu().numpy() for part in (content, pooled(middle, attention))]

    plain, differences = [], []
    for inputs, view in batches:
        plain.append(own := content_and_looks(inputs))
        if view is not None:
            differences.append(list(map(np.subtract, own, content_and_looks(view))))
    content, looks = map(np.concatenate, zip(*plain, strict=True))
    noises: list[np.ndarray | None] = [None, None]
    if sum(len(part) for part, _ in differences) >= _FEWEST_PAIRS:
        noises = list(map(np.concatenate, zip(*differences, strict=True)))

    share = config.embedding.appearance
    if not config.trains:
        if len(np.unique(content, axis=0)) < _FEWEST_IMAGES:
            project_content(network, torch.eye(content.shape[1]))
            return
        share *= max(_whiten_content(network, content, noises[0]), _LEAST_OF_THE_SHARE)
    if share:
        dim = appearance_dim(config.embedding)
        appearance = Appearance(AppearanceSettings(dim=dim, share=share, channels=looks.shape[1], tuned_layers=layers))
        appearance.fit(looks, noises[1])
        network.add_appearance(appearance)


def _whiten_content(network: Network, content: np.ndarray, noise: np.ndarray | None) -> float:
    """Only as far as the backbone finds these images alike, from 0 to 1, which it returns."""
    mean_similarity = normalize(torch.from_numpy(content)).mean(dim=0).square().sum().item()
    need = float(np.interp(mean_similarity, (_TOLD_APART, _ALL_ALIKE), (0, 1)))
    matrix = torch.from_numpy(whitening_against(content, noise, _STRONGEST_ON_CONTENT * need))
    # The mean is projected out and not subtracted, since an offset would belong to no position.
    mean = normalize(torch.from_numpy(content.mean(axis=0)) @ matrix, dim=0)
    project_content(network, matrix - need * torch.outer(matrix @ mean, mean))
    return need


def _tuned_layers(network: Network) -> int:
    """How many its features pass through."""
    used, frozen = network.description.backbone.stage or 0, network.description.backbone.frozen or 0
    if 2 * frozen >= used or not network.is_divisible:
        return 0
    return 1 + math.ceil(_DEPTH * used) - len(network.frozen.layers)


# --- What follows the last step: the choice of the network, its whitening, and with folds its metrics and predictor.

_PAIRS_OF_VIEWS = 1000


def finish(
    fitting: Fitting, fallback: Fallback | None, trained: Network, history: list[Round], cache: Cache
) -> tuple[Network, Predictor | None, Table | None]:
    """Return the final network. For a run with folds, also return the predictor and the metrics that they give."""
    config, network = fitting.plan.config, trained
    _warn_if_never_split(fitting, history)
    if fallback:
        network = fallback.better_network(trained, history)
    others, their_groups = _unlabelled_images(fitting, cache) or (None, np.empty(0))
    if config.embedding.appearance or not config.trains:
        fit_whitening(network, config, _frozen_features(fitting, network, others, cache), fitting.runtime)
    if not (folds := fitting.folds):
        return network, None, None

    networks = fitting.networks_of_folds if network is trained and config.trains else [network] * len(folds)
    for one in networks if network.appearance else ():
        one.add_appearance(network.appearance)  # type: ignore[arg-type]
    rows = np.arange(len(their_groups))
    ordinary = (TorchEncoder(network).encode_rows(others, rows, cache), their_groups) if others else None
    metrics, predictor = folds.assess(network, networks, fitting.networks.baseline.to(network.device), ordinary)
    return network, predictor, metrics


def _warn_if_never_split(fitting: Fitting, history: list[Round]) -> None:
    if not history or any(past.split for past in history):
        return
    schedule, metrics = fitting.plan.config.schedule, [past.metrics for past in history]
    if why := SCHEDULES[schedule["name"]].reason_for_no_split(SCHEDULES.options(schedule), metrics):
        outcome = "the model is a single learner" if len(history[-1].sizes) == 1 else "no learner was added"
        fitting.dataset.warn(f"The embedding was never split, so {outcome}. {why}")


def _unlabelled_images(fitting: Fitting, cache: Cache) -> tuple[ImageCache, np.ndarray] | None:
    """With their groups. As many as the training images fall short of a good whitening, none of a held-out group."""
    dataset, rng = fitting.dataset, np.random.default_rng(0)
    held_out = {case.group for case in dataset.cases if case.split != "train"} - {""}
    allowed = [one for one in dataset.unlabelled if one.group not in held_out and one.split in ("", "train")]
    wanted = max(0, IMAGES_FOR_APPEARANCE - len(fitting.examples.train))
    chosen = Dataset([allowed[row] for row in np.sort(rng.permutation(len(allowed))[:wanted])])
    if not chosen.cases:
        return None
    views = fitting.features.images.views
    survey(chosen, views.settings.window, cache, views)
    images = images_of(chosen.cases, views, cache)
    images.keep_readable(chosen)
    return (images, chosen.groups()) if chosen.cases else None


def _frozen_features(fitting: Fitting, network: Network, others: ImageCache | None, cache: Cache) -> Batches:
    config, features, rng = fitting.plan.config, fitting.features, np.random.default_rng(0)
    rows, encoder = rng.permutation(fitting.examples.train)[:IMAGES_FOR_APPEARANCE], TorchEncoder(network)
    if not config.trains:
        features = encoder.cached_features(features.images, rows, cache)  # The gallery needs the same.
    elif network.frozen.fingerprint() != features.fingerprint:
        features = FeatureCache(features.images, network.frozen, fitting.runtime, cache)
    sets = [(features, rows)]
    if others:
        more = rng.permutation(len(others.digests))
        sets.append((encoder.cached_features(others, more, cache), more))
    pairs_left = _PAIRS_OF_VIEWS if not config.trains and config.budget.extra_views != 0 else 0
    for features, rows in sets:
        numbers = features.images.sample(rows, IMAGES_FOR_APPEARANCE, rng)
        for start in range(0, len(numbers), features.batch_size):
            batch = numbers[start : start + features.batch_size]
            yield features.plain(batch), features.augmented(batch, rng) if pairs_left > 0 else None
            pairs_left -= len(batch)
