"""The PyTorch implementation of the encoder's backend, and a finished network as a module for other code."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from lookalike.cache.images import ImageCache
from lookalike.data.views import batch_size_for
from lookalike.errors import LookalikeError
from lookalike.inference.backend import ImageOutputs
from lookalike.inference.description import Description, Subspaces
from lookalike.inference.encoder import Encoder
from lookalike.networks.devices import Precision, Runtime, choose_runtime
from lookalike.networks.feature_cache import FeatureCache, plain_views
from lookalike.networks.network import Network
from lookalike.networks.outputs import NetworkOutputs
from lookalike.networks.stages import Output, fingerprint
from lookalike.storage.cache import Cache


class TorchBackend:
    """Runs a network with PyTorch, in evaluation mode."""

    def __init__(self, network: Network, precision: Precision = "float32") -> None:
        self.network, self.precision, self.runtime = network, precision, Runtime(network.device, precision)
        self.batch_size = batch_size_for(network.views, self.runtime.is_cuda)

    @property
    def description(self) -> Description:
        return self.network.description

    @property
    def subspaces(self) -> Subspaces:
        return self.network.subspaces

    @cached_property
    def identity(self) -> str:
        views, subspaces = self.network.views.settings, self.subspaces
        settings = views.image_size, views.evaluation, subspaces.sizes, subspaces.weights, *(views.window or ())
        learners = [learner.weight for learner in self.description.learners]
        return fingerprint(self.network, *settings, *views.of_volumes, *learners)

    def run(self, pixels: np.ndarray, positions: bool = False, as_searched: bool = True) -> ImageOutputs:
        return self._outputs(lambda outputs: outputs(self.runtime.send(pixels), positions))

    @torch.no_grad()
    def frozen_features(self, pixels: np.ndarray) -> Tensor:
        """Run the frozen stages on uint8 pixels (B, H, W, 3), and return (B, C, h, w) or (B, tokens, C)."""
        with self.runtime.autocast():
            return self.network.frozen(self.runtime.send(pixels))

    def run_from_features(
        self, frozen_features: Tensor, pixels: Tensor | None = None, positions: bool = False
    ) -> ImageOutputs:
        """Return the same outputs as `run` from the frozen stages' output. Only added learners need the `pixels`."""
        return self._outputs(lambda outputs: outputs.from_features(frozen_features, pixels, positions))

    @torch.no_grad()
    def _outputs(self, compute: Callable[[NetworkOutputs], tuple[Tensor, ...]]) -> ImageOutputs:
        with self.runtime.autocast():
            tensors = compute(NetworkOutputs(self.network).eval())
        return ImageOutputs(*(tensor.float().cpu().numpy() for tensor in tensors))


class TorchEncoder(Encoder):
    """An encoder for training and evaluation, which can start from the frozen stages' output in the feature cache."""

    backend: TorchBackend

    def __init__(self, network: Network, precision: Precision = "float32") -> None:
        super().__init__(TorchBackend(network, precision))
        self.network, self.runtime = network, self.backend.runtime

    def frozen_features(self, images: Sequence[Image.Image]) -> Tensor:
        """Run the frozen stages on the evaluation views of images that `Views.reduce` has shrunk."""
        return self.backend.frozen_features(np.stack([self.views.evaluation_view(image) for image in images]))

    def cached_features(self, images: ImageCache, rows: np.ndarray, cache: Cache) -> FeatureCache:
        """Return a feature cache that holds the evaluation views of these rows. Missing features are computed first."""
        features = FeatureCache(images, self.network.frozen, self.runtime, cache)
        features.store(plain_views(rows), "Features")
        return features

    @torch.no_grad()
    def output(self, frozen_features: Tensor) -> Output:
        """Run the trainable stages on frozen features, and return their whole output, including the attention."""
        with self.runtime.autocast():
            return self.network.eval().output(frozen_features)

    @torch.no_grad()
    def outputs(self, features: FeatureCache, rows: np.ndarray) -> Iterator[Output]:
        """Yield the outputs of the cases in `rows`, a few at a time.

        A case's images are pooled as in a training step.
        """
        if not features.images.has_cases:
            yield from map(self.output, features.batches(rows))
            return
        for row in rows:
            batches = list(map(self.output, features.image_batches(np.array([row]))))
            raw, feature = torch.cat([batch.raw for batch in batches]), torch.cat([batch.feature for batch in batches])
            log_priors = self.runtime.send(features.images.log_priors(np.array([row]))[None].astype(np.float32))
            yield self.network.trainable.of_cases(Output.of(raw, self.subspaces.sizes, feature, None), log_priors)

    def _row_runner(
        self, images: ImageCache, rows: np.ndarray, cache: Cache
    ) -> Callable[[np.ndarray], Iterator[ImageOutputs]]:
        features = self.cached_features(images, rows, cache)
        inputs = [features.image_batches, *([features.pixel_batches] if self.description.learners else [])]
        return lambda chosen_rows: map(self.backend.run_from_features, *(batches(chosen_rows) for batches in inputs))


def like_training(network: Network, trained_in: Precision | None) -> TorchEncoder:
    """Return an encoder that can reuse the features which a training at the precision `trained_in` has cached.

    A half precision is replaced by that of the network's device, which need not be the device of the training.
    """
    precision = trained_in if trained_in == "float32" else choose_runtime(str(network.device)).precision
    return TorchEncoder(network, precision)


class EmbeddingModule(nn.Module):
    """A finished network as a PyTorch module for use in other programs.

    It maps pixels (B, H, W, 3) with values from 0 to 255 to embeddings (B, D). Images that do not have the size
    `image_size` are resampled.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.image_size = network, (network.views.height, network.views.width)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.ndim != 4 or pixels.shape[3] != 3:
            raise LookalikeError(
                "The module needs pixels of the shape (B, H, W, 3), with values from 0 to 255, "
                f"but it was given the shape {tuple(pixels.shape)}."
            )
        network = self.network
        if pixels.shape[1:3] != self.image_size:
            left, top, right, bottom = map(round, network.views.evaluation_box(pixels.shape[2], pixels.shape[1]))
            shown = pixels[:, top:bottom, left:right].permute(0, 3, 1, 2).float()
            pixels = interpolate(shown, self.image_size, mode="bicubic", antialias=True).clamp(0, 255).movedim(1, 3)
        return network(pixels).joined(network.subspaces.weights)
