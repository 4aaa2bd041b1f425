"""Interpretable image similarity, medical images first."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lookalike.errors import LookalikeError

if TYPE_CHECKING:
    from lookalike.api.embedder import Embedder
    from lookalike.api.inspection import inspect
    from lookalike.api.model import Model
    from lookalike.api.opening import from_backbone, load
    from lookalike.api.scoring import audit, compare, evaluate, predict
    from lookalike.api.training import run, train
    from lookalike.data.images.reader import read_image
    from lookalike.explain.explanation import Explanation
    from lookalike.gallery.prediction import Answer
    from lookalike.metrics.scoring import score

__all__ = [
    "Answer",
    "Embedder",
    "Explanation",
    "LookalikeError",
    "Model",
    "audit",
    "compare",
    "evaluate",
    "from_backbone",
    "inspect",
    "load",
    "predict",
    "read_image",
    "run",
    "score",
    "train",
]

# Imported on first use: PyTorch takes seconds, and neither `--help` nor `score` needs it.
_HOMES = {
    "Answer": "gallery.prediction",
    "Explanation": "explain.explanation",
    "Model": "api.model",
    "inspect": "api.inspection",
    "Embedder": "api.embedder",
    "load": "api.opening",
    "from_backbone": "api.opening",
    "train": "api.training",
    "run": "api.training",
    "evaluate": "api.scoring",
    "audit": "api.scoring",
    "predict": "api.scoring",
    "compare": "api.scoring",
    "read_image": "data.images.reader",
    "score": "metrics.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lookalike' has no attribute {name!r}")
    return getattr(import_module(f"lookalike.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
