"""Writing a model or a segmenter as an ONNX file, and checking that file against PyTorch."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx.helper import set_model_props
from torch import Tensor, nn

from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.networks.network import Network
from lookalike.networks.outputs import NetworkOutputs
from lookalike.networks.stages import Output
from lookalike.networks.tracing import Calling, to_onnx
from lookalike.prediction.predictor import Predictor
from lookalike.prediction.regressor import Regressor
from lookalike.segment.segmenter import Segmenter
from lookalike.storage.atomic import write_bytes
from lookalike.storage.versions import FORMAT_VERSIONS

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Graph:
    """What an exported file computes, and what its metadata say."""

    module: nn.Module
    """The module to convert. It takes uint8 pixels (B, H, W, 3), and returns one tensor for each name in `outputs`."""
    views: Views
    outputs: list[str]
    metadata: dict[str, Any]


def can_predict(model: Description) -> bool:
    """Return whether a file can give what `predict` does. It cannot cut a volume into planes, or weigh its stacks."""
    return not (model.cases.whole and model.views.of_volumes)


def graph_of_network(network: Network, predictor: Predictor | None, cautions: Sequence[str] = ()) -> Graph:
    """Describe a model's file. With a predictor the file also gives predictions, and carries the `cautions`.

    A model of cases is calibrated on whole cases only, so its file predicts for a batch as one case.
    """
    layout = network.subspaces
    subspaces = {"sizes": layout.sizes, "weights": layout.weights, "names": layout.names}
    metadata: dict[str, Any] = {"subspaces": subspaces, "classes": network.description.classes}
    model = _Model(network, predictor if can_predict(network.description) else None)
    outputs, prefix = ["embedding", "attention"] + ["case_embedding"] * model.joins, "case_" * model.joins
    if model.predictor:
        outputs += [prefix + ("value" if isinstance(predictor, Regressor) else "probabilities"), f"{prefix}unfamiliar"]
        metadata |= {"cautions": list(cautions)}
    return Graph(model, network.views, outputs, metadata)


def graph_of_segmenter(segmenter: Segmenter) -> Graph:
    module = Calling(segmenter.unet, lambda pixels: (segmenter.over_flips(pixels),))
    metadata = {"threshold": segmenter.threshold, "structures": [structure.name for structure in segmenter.structures]}
    return Graph(module, segmenter.views, ["probability"], metadata)


def write_onnx(graph: Graph, target: Path) -> float:
    """Convert the graph, check it against PyTorch, write it to `target`, and return the largest difference found.

    The check uses another batch size than the conversion did, which shows that the file takes any batch size.
    """
    if not find_spec("onnxruntime"):
        raise LookalikeError("Exporting needs ONNX Runtime to check the file. Run: pip install onnxruntime")
    shape = 5, graph.views.height, graph.views.width, 3
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    content = _converted(graph, pixels[:2])
    difference = _largest_difference(graph, content, pixels[2:])
    if not difference <= _TOLERANCE:
        raise LookalikeError(
            f"The ONNX model's output differs from PyTorch's by {difference:.1e}, and at most {_TOLERANCE:.0e} is "
            f"allowed, so {target} was not written."
        )
    write_bytes(target, content)
    return difference


class _Model(nn.Module):
    def __init__(self, network: Network, predictor: Predictor | None) -> None:
        super().__init__()
        self.outputs, self.predictor = NetworkOutputs(network), _Predictor(predictor) if predictor else None
        self.joins = network.description.cases.whole and can_predict(network.description)
        """Whether the images of a batch are joined into one case, and the prediction is for that case."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        network = self.outputs.network
        frozen_features = network.frozen(pixels)
        features, middle = network.features(frozen_features)
        output = network.with_learners(own := network.pool(features, middle), pixels)
        # A head without attention weighs all positions alike.
        attention = torch.ones_like(features.grid[:, :1]) if output.attention is None else output.attention
        embedding = output.joined(network.subspaces.weights)
        appearances = self.outputs.appearances(output, frozen_features)
        results = [embedding, attention]
        if self.joins:
            weights = self.outputs.gate_scores(own).softmax(dim=0)[:, None]
            raw, feature, appearances = (
                (weights * values).sum(dim=0, keepdim=True) for values in (output.raw, own.feature, appearances)
            )
            results.append(
                embedding := Output.of(raw, network.subspaces.sizes, feature, None).joined(network.subspaces.weights)
            )
        return *results, *(self.predictor(embedding, appearances) if self.predictor else ())


class _Predictor(nn.Module):
    """What `Predictor` computes for single embeddings, in operations that ONNX has."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        classes, test = predictor.probe.shape[1], predictor.familiarity
        self._activation: Callable[[Tensor], Tensor]
        if isinstance(predictor, Regressor):
            floor = float(predictor.floor[0])
            self._activation, uninformed = lambda scores: scores.clamp(min=floor), predictor.usual_values[1:2]
        elif predictor.base_rates is not None:
            self._activation, uninformed = torch.sigmoid, predictor.base_rates
        else:
            self._activation, uninformed = lambda scores: scores.softmax(dim=1), np.full(classes, 1 / classes)
        arrays = {"probe": predictor.probe, "uninformed": uninformed}
        if test:  # The limit is the distance of one ordinary image, which rounding must not push beyond it.
            arrays |= {"mean": test.mean, "whitening": test.whitening, "limit": test.limit * (1 + _TOLERANCE)}
        self.arrays = nn.ParameterDict({name: torch.tensor(array).float() for name, array in arrays.items()})

    def forward(self, embedding: Tensor, appearances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities (B, C) or the values (B, 1), and whether each image is unfamiliar (B,)."""
        arrays = self.arrays
        scores = torch.cat([embedding, appearances], dim=1) @ arrays["probe"][:-1] + arrays["probe"][-1]
        if "limit" not in arrays:
            return self._activation(scores), torch.zeros_like(scores[:, 0], dtype=torch.bool)
        unfamiliar = ((appearances - arrays["mean"]) @ arrays["whitening"]).norm(dim=1) > arrays["limit"]
        return torch.where(unfamiliar[:, None], arrays["uninformed"], self._activation(scores)), unfamiliar


def _converted(graph: Graph, pixels: torch.Tensor) -> bytes:
    """Return the content of the ONNX file, with its metadata.

    `pixels` is the example batch that the converter traces.
    """
    model, views = to_onnx(graph.module, pixels, graph.outputs), graph.views
    preprocessing = {
        "height": views.height,
        "width": views.width,
        "reduced_side": views.reduced_side,
        "view": views.settings.evaluation,
        "resampling": "bicubic",
        "window": views.settings.window,
    }
    metadata = {"format_version": FORMAT_VERSIONS["export"], "preprocessing": preprocessing, **graph.metadata}
    set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()


@torch.no_grad()
def _largest_difference(graph: Graph, content: bytes, pixels: torch.Tensor) -> float:
    """Run the ONNX file and the PyTorch module on the pixels, and return the largest difference in any output.

    The difference is relative for an output whose values exceed 1, as a predicted age does.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import InferenceSession

    exported = InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, {"pixels": pixels.numpy()})
    pairs = zip((output.float().numpy() for output in graph.module(pixels)), exported, strict=True)
    return float(np.max([np.abs(ours - theirs).max() / max(1, np.abs(ours).max()) for ours, theirs in pairs]))
