"""Converting a graph, and proving that the file agrees with PyTorch."""

import json
import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from lookalike.errors import LookalikeError
from lookalike.export.graphs import Graph
from lookalike.storage.atomic import write_bytes
from lookalike.storage.versions import FORMAT_VERSIONS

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
