"""Keeping the backbone as it was, when training did not beat it on validation."""

import numpy as np

from lookalike.console import note
from lookalike.models.building import build_fallback
from lookalike.models.encoder import Encoder
from lookalike.models.feature_cache import FeatureCache, plain_views
from lookalike.models.network import Network
from lookalike.storage.cache import Cache
from lookalike.training.fitting import Fitting
from lookalike.training.history import Round, best_round
from lookalike.training.validation import validate, validation_score


def better_network(
    trained: Network, history: list[Round], fitting: Fitting, cache: Cache
) -> tuple[Network, dict[str, float]]:
    """Also returns the untrained backbone's metrics on validation."""
    examples, rows, runtime = fitting.examples, fitting.examples.val, fitting.runtime
    unchanged = build_fallback(fitting.source, fitting.plan.network).to(runtime.device)
    features = FeatureCache(fitting.features.images, unchanged.frozen, runtime, cache)
    features.store(plain_views(rows), "Features of the validation images")
    encoder = Encoder(unchanged, runtime.precision)
    vectors = np.concatenate([encoder.encode(batch).vectors for batch in features.batches(rows)])
    metrics, _ = validate([vectors], examples.labels[rows], examples.groups[rows], [[1.0]])
    after, before = validation_score(history[best_round(history)].metrics), validation_score(metrics)
    scores = f"on validation ({100 * after:.1f} against {100 * before:.1f}, as the mean of R@1, balanced R@1 and NMI)"
    if after > before:
        note(f"Training beat the untrained backbone {scores}.")
        return trained, metrics
    fitting.dataset.warn(f"Training did not beat the untrained backbone {scores}, so the model is that backbone.")
    return unchanged, metrics
