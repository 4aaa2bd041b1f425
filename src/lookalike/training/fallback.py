"""Keeping the backbone as it was, when validation shows beyond noise that training made it worse."""

import numpy as np
import torch

from lookalike.console import note
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.metrics.summary import Summary
from lookalike.models.building import build_fallback
from lookalike.models.encoder import TorchEncoder
from lookalike.models.network import Network
from lookalike.planning.config import Config
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.training.fitting import Fitting
from lookalike.training.history import best_round
from lookalike.training.validation import recorded, score_name, validation_score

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
