"""What follows the last step: the choice of the network, its whitening, and with folds its metrics and predictor."""

import numpy as np

from lookalike.data.cache.images import ImageCache, images_of
from lookalike.data.cache.survey import survey
from lookalike.data.dataset import Dataset
from lookalike.gallery.prediction import Predictor
from lookalike.models.encoder import TorchEncoder
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.network import Network
from lookalike.planning.rules.budget import IMAGES_FOR_APPEARANCE
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.training.fallback import Fallback
from lookalike.training.fitting import Fitting
from lookalike.training.label_free import Batches, fit_whitening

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
