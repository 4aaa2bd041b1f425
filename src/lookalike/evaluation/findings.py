"""All that a report is made from."""

from dataclasses import dataclass

import numpy as np

from lookalike.data.cache.images import ImageCache
from lookalike.data.dataset import Dataset
from lookalike.evaluation.protocols import Paired
from lookalike.metrics.retrieval import Retrieval
from lookalike.metrics.summary import Metrics
from lookalike.models.network import Network
from lookalike.planning.config import Config
from lookalike.training.history import Round


@dataclass(frozen=True)
class Findings:
    metrics: Metrics
    config: Config
    history: list[Round]
    warnings: list[str]
    skipped: dict[str, str]
    dataset: Dataset
    images: ImageCache
    rows: np.ndarray
    """The data set's row of each query."""
    class_names: list[str]
    queries: Paired
    retrieval: Retrieval
    network: Network
