"""Interpretable image similarity, medical images first."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lookalike.errors import LookalikeError

if TYPE_CHECKING:
    from lookalike.api.cases import read_case
    from lookalike.api.embedder import Embedder
    from lookalike.api.evaluation import audit, evaluate
    from lookalike.api.inspection import inspect
    from lookalike.api.model import Model, from_backbone, load
    from lookalike.api.prediction import predict
    from lookalike.api.recalibration import recalibrate
    from lookalike.api.training import compare, run, train
    from lookalike.explain import Explanation
    from lookalike.io.frames import read_image
    from lookalike.metrics.scoring import score
    from lookalike.prediction.answer import Answer
    from lookalike.prediction.evidence import Evidence

# A waiting thread of OpenMP or OpenBLAS normally spins for milliseconds. If another program is busy, it takes the core
# from the very thread that it waits for. These settings end the spinning sooner, if the libraries are not yet loaded.
if "OMP_WAIT_POLICY" not in os.environ:
    for _name, _value in {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1", "OPENBLAS_THREAD_TIMEOUT": "18"}.items():
        os.environ.setdefault(_name, _value)

__all__ = [
    "Answer",
    "Embedder",
    "Evidence",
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
    "read_case",
    "read_image",
    "recalibrate",
    "run",
    "score",
    "train",
]

# Each public name is imported on first use, so that `--help` and `score` do not wait seconds for PyTorch.
_MODULE_OF = {
    "Answer": "prediction.answer",
    "Evidence": "prediction.evidence",
    "Explanation": "explain",
    "Model": "api.model",
    "inspect": "api.inspection",
    "Embedder": "api.embedder",
    "load": "api.model",
    "from_backbone": "api.model",
    "train": "api.training",
    "run": "api.training",
    "evaluate": "api.evaluation",
    "audit": "api.evaluation",
    "predict": "api.prediction",
    "recalibrate": "api.recalibration",
    "compare": "api.training",
    "read_case": "api.cases",
    "read_image": "io.frames",
    "score": "metrics.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'lookalike' has no attribute {name!r}")
    return getattr(import_module(f"lookalike.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
