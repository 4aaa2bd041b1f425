"""Keeping the backbone as it was, when training did not beat it on validation."""

import torch

from lookalike.console import note
from lookalike.models.building import build_fallback
from lookalike.models.encoder import outputs
from lookalike.models.feature_cache import FeatureCache, plain_views
from lookalike.models.network import Network
from lookalike.planning.config import Config
from lookalike.storage.cache import Cache
from lookalike.training.data import TrainingData
from lookalike.training.history import Round, best_round
from lookalike.training.validation import validate, validation_score


def better_network(
    trained: Network, history: list[Round], config: Config, data: TrainingData, cache: Cache
) -> tuple[Network, dict[str, float]]:
    """Also returns the untrained backbone's metrics on validation."""
    examples, rows = data.examples, data.examples.val
    unchanged = build_fallback(config, data.source, data.classes).to(trained.device)
    inputs = FeatureCache(data.images, unchanged.frozen, data.runtime, cache)
    inputs.store(plain_views(rows), "Features of the validation images")
    vectors = torch.cat([output.joined() for output in outputs(unchanged.trainable, inputs, rows)]).cpu().numpy()
    metrics, _ = validate([vectors], examples.labels[rows], examples.groups[rows], [[1.0]])
    after, before = validation_score(history[best_round(history)].metrics), validation_score(metrics)
    merits = f"on validation ({100 * after:.1f} against {100 * before:.1f}, as the mean of R@1, balanced R@1 and NMI)"
    if after > before:
        note(f"Training beat the untrained backbone {merits}.")
        return trained, metrics
    data.dataset.warn(f"Training did not beat the untrained backbone {merits}, so the model is that backbone.")
    return unchanged, metrics
