"""Writing a model or a segmenter as an ONNX file, and checking that file against PyTorch."""

import json
import logging
import os
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.networks.network import Network
from lookalike.segment.segmenter import Segmenter
from lookalike.storage.atomic import write_bytes
from lookalike.storage.versions import FORMAT_VERSIONS

# --- What an exported file computes, and what its metadata say.


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    """From uint8 (B, H, W, 3) to a tuple of `outputs`."""
    views: Views
    outputs: list[str]
    facts: dict[str, Any]


def graph_of_network(network: Network) -> Graph:
    own = network.subspaces
    subspaces = {"sizes": own.sizes, "weights": own.weights, "names": own.names}
    facts = {"subspaces": subspaces, "classes": network.description.classes}
    return Graph(_Embedding(network), network.views, ["embedding", "attention"], facts)


def graph_of_segmenter(segmenter: Segmenter) -> Graph:
    return Graph(_Probability(segmenter), segmenter.views, ["probability"], {"threshold": segmenter.threshold})


class _Embedding(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features, middle = self.network.features(self.network.frozen(pixels))
        output = self.network.pool(features, middle)
        # A head without attention weighs all positions alike.
        attention = torch.ones_like(features.grid[:, :1]) if output.attention is None else output.attention
        return output.joined(self.network.subspaces.weights), attention


class _Probability(nn.Module):
    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.unet, self._segmenter = segmenter.unet, segmenter

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self._segmenter.over_flips(pixels),)


# --- Converting a graph, and proving that the file agrees with PyTorch.

_TOLERANCE = 1e-4


def write_onnx(graph: Graph, target: Path) -> float:
    """Returns the largest difference from PyTorch, on a batch of another size than the conversion saw."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise LookalikeError("Exporting needs three more packages: pip install onnx onnxruntime onnxscript")
    shape = 5, graph.views.height, graph.views.width, 3
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    content = _converted(graph, pixels[:2])
    difference = _largest_difference(graph, content, pixels[2:])
    if not difference <= _TOLERANCE:
        raise LookalikeError(f"The ONNX form differs from PyTorch's by {difference:.1e}, so {target} is not written.")
    write_bytes(target, content)
    return difference


def _converted(graph: Graph, pixels: torch.Tensor) -> bytes:
    from onnx.helper import set_model_props

    # The converter reports on its own internals, of which a user can change none.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph.module.eval(),
                (pixels,),
                input_names=["pixels"],
                output_names=graph.outputs,
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise LookalikeError(f"This backbone or head has no ONNX form: {cause}") from error
    assert program is not None
    # Each node would carry a stack trace, with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    model, views = program.model_proto, graph.views
    preprocessing = {
        "height": views.height,
        "width": views.width,
        "reduced_side": views.reduced_side,
        "view": views.settings.evaluation,
        "resampling": "bicubic",
        "window": views.settings.window,
    }
    facts = {"format_version": FORMAT_VERSIONS["export"], "preprocessing": preprocessing, **graph.facts}
    set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    return model.SerializeToString()


@torch.no_grad()
def _largest_difference(graph: Graph, content: bytes, pixels: torch.Tensor) -> float:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import InferenceSession

    theirs = InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, {"pixels": pixels.numpy()})
    return float(np.max([np.abs(a.numpy() - b).max() for a, b in zip(graph.module(pixels), theirs, strict=True)]))
