"""Keeping the backbone as it was, when training did not beat it on validation."""

import torch

from lookalike.console import note
from lookalike.models.network import Network
from lookalike.storage.cache import Cache
from lookalike.training.config import Config
from lookalike.training.history import Round, best_round
from lookalike.training.inference import outputs
from lookalike.training.inputs import Inputs, plain_views
from lookalike.training.validation import merit, validate
from lookalike.workflows.networks import build_fallback
from lookalike.workflows.preparing import Materials


def better_network(
    trained: Network, history: list[Round], config: Config, materials: Materials, cache: Cache
) -> tuple[Network, dict[str, float]]:
    """Also returns the untrained backbone's figures on validation."""
    examples, rows = materials.examples, materials.examples.val
    unchanged = build_fallback(config, materials.source, materials.classes).to(trained.device)
    inputs = Inputs(materials.images, unchanged.front, materials.runtime, cache)
    inputs.store(plain_views(rows), "Features of the validation images")
    vectors = torch.cat([output.joined() for output in outputs(unchanged.rest, inputs, rows)]).cpu().numpy()
    figures, _ = validate([vectors], examples.labels[rows], examples.groups[rows], [[1.0]])
    after, before = merit(history[best_round(history)].figures), merit(figures)
    merits = f"on validation ({100 * after:.1f} against {100 * before:.1f}, as the mean of R@1, balanced R@1 and NMI)"
    if after > before:
        note(f"Training beat the untrained backbone {merits}.")
        return trained, figures
    materials.dataset.warn(f"Training did not beat the untrained backbone {merits}, so the model is that backbone.")
    return unchanged, figures
