"""Converting a PyTorch module to an ONNX graph, and checking that a network's graph computes what the network does."""

import io
import logging
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from onnx.numpy_helper import from_array, to_array
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lookalike.console import note
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.inference.graph import OUTPUT_NAMES, OUTPUTS_WITHOUT_POSITIONS, SavedNetwork, StoredGraph
from lookalike.inference.runtime import PIXELS, Graph
from lookalike.io.faults import PassingFault, passing_fault_in
from lookalike.networks.devices import without_tf32
from lookalike.networks.encoder import TorchBackend
from lookalike.networks.network import Network
from lookalike.networks.outputs import NetworkOutputs

_OPSET = 20
_TOLERANCE = 1e-3
"""The largest difference from PyTorch that a graph's output may have, as a share of that output's largest value."""
_FEWEST_VALUES_TO_SHARE = 256
_READING_VALUES = {Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.item, Tensor.tolist, Tensor.numpy}


def to_onnx(module: nn.Module, pixels: Tensor, output_names: Sequence[str], any_batch: bool = True) -> onnx.ModelProto:
    """Convert a module that takes uint8 pixels (B, H, W, 3) to an ONNX model, which names no path of this machine.

    `pixels` is the example that is traced. With `any_batch` the model takes any number of images. Otherwise PyTorch's
    older converter is tried first, which is about ten times as fast but knows fewer operations.
    """
    options: dict[str, Any] = {"input_names": [PIXELS], "output_names": list(output_names), "verbose": False}
    # The converters log warnings about their internals, which a user can do nothing about.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        passing: Exception | None = None
        try:
            if not any_batch:
                return _by_older_converter(module.eval(), pixels, options)
        except Exception as error:
            passing = error if passing_fault_in(error) else None
        try:
            shapes = ({0: "batch"},) if any_batch else None
            program = torch.onnx.export(module.eval(), (pixels,), dynamic_shapes=shapes, dynamo=True, **options)
        except torch.onnx.OnnxExporterError as error:
            if passing:  # The older converter may succeed another time.
                raise passing from passing.__cause__
            cause = _first_line(error.__cause__ or error)
            raise LookalikeError(f"PyTorch cannot convert this model's backbone or head to ONNX: {cause}") from error
    assert program is not None
    # Each node's metadata hold a stack trace, which would reveal paths on this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    return program.model_proto


def trace_model(network: Network, saved: SavedNetwork) -> StoredGraph:
    """Return the graph of a model's network, which must be on the CPU. `saved` holds that network's files."""
    module = Calling(network, lambda pixels: NetworkOutputs(network)(pixels, positions=True))
    facts = {"identity": TorchBackend(network).identity, "subspaces": asdict(network.subspaces)}
    return StoredGraph(saved, trace(module, network.views, OUTPUT_NAMES, saved.tensors()), facts)


def trace(module: nn.Module, views: Views, output_names: Sequence[str], weights: Mapping[str, np.ndarray]) -> bytes:
    """Return the content of an ONNX graph that computes the module's outputs for one image, given the `weights`.

    If the module cannot be converted, or the graph's outputs are not the module's, say so and return no bytes.
    A problem of the machine, such as a lack of memory, says nothing about the module and raises `PassingFault`.
    """
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(2, views.height, views.width, 3), dtype=np.uint8)
    # The check's images differ from the example, and from each other in their contrast.
    example, others = noise[:1], np.stack([noise[1], np.sort(noise[1], axis=0) // 2])
    try:
        with torch.no_grad(), without_tf32(), _RefusingToReadValues():
            expected = module.eval()(torch.from_numpy(others))
        model = to_onnx(module, torch.from_numpy(example), output_names, any_batch=False)
        _store_transposes_separately(model.graph)
        content = _with_weights_as_inputs(model, weights).SerializeToString()
        # The runtime fuses operations differently when it leaves out the positions, so both forms are checked.
        for count in {len(output_names), min(len(output_names), OUTPUTS_WITHOUT_POSITIONS)}:
            outputs = Graph(content, weights).run(others, count)
            for name, output, reference in zip(output_names, outputs, map(Tensor.numpy, expected), strict=False):
                limit = _TOLERANCE * max(float(np.abs(reference).max()), 0.01)
                if output.shape != reference.shape or not np.abs(output - reference).max() <= limit:
                    raise LookalikeError(f"The graph's output {name!r} differs from PyTorch's.")
    except Exception as error:  # A user's own network can fail in any way, and so can the converter and the runtime.
        if fault := passing_fault_in(error):
            raise PassingFault(f"The network's graph could not be made: {fault[0]}. {fault[1]}.") from error
        note(f"This network will run in PyTorch, since it cannot be stored as a graph. {_first_line(error)}")
        return b""
    return content


class Calling(nn.Module):
    """A module that calls a function of the pixels. `owner` holds the weights that the function uses."""

    def __init__(self, owner: nn.Module, function: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.owner, self._function = owner, function

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self._function(pixels)


class _RefusingToReadValues(TorchFunctionMode):
    """A context in which Python may not read a tensor's values. A trace would keep the example's values for ever."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READING_VALUES:
            raise LookalikeError("Its Python code depends on the values in a tensor.")
        return func(*args, **(kwargs or {}))


def _by_older_converter(module: nn.Module, pixels: Tensor, options: dict[str, Any]) -> onnx.ModelProto:
    torch.onnx.register_custom_op_symbolic("aten::_upsample_nearest_exact2d", _nearest_exact, _OPSET)
    torch.onnx.register_custom_op_symbolic("aten::mT", _last_axes_swapped, _OPSET)
    file: Any = io.BytesIO()
    # When this converter fails, it would print the whole trace to stdout, where a command's result goes.
    with patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True):
        # Without folding, each weight stays as it is in the weights file.
        torch.onnx.export(
            module, (pixels,), file, dynamo=False, opset_version=_OPSET, do_constant_folding=False, **options
        )
    return onnx.load_from_string(file.getvalue())


def _last_axes_swapped(graph: Any, values: Any) -> Any:
    *others, rows, columns = range(values.type().dim())
    return graph.op("Transpose", values, perm_i=[*others, columns, rows])


def _nearest_exact(graph: Any, values: Any, size: Any, *_: Any) -> Any:
    """Convert `interpolate(values, size, mode="nearest-exact")` for the older converter."""
    no_input = graph.op("prim::Constant")
    no_input.setType(torch._C.OptionalType.ofTensor())
    shape = graph.op("Concat", graph.op("Shape", values, end_i=2), size, axis_i=0)
    return graph.op("Resize", values, no_input, no_input, shape, mode_s="nearest", nearest_mode_s="round_prefer_ceil")


def _store_transposes_separately(graph: onnx.GraphProto) -> None:
    """Give a square matrix a transposed copy if the graph multiplies by both the matrix and its transpose.

    OpenVINO 2026.5 would otherwise use the same one of the two in both products.
    """
    factors = {name for node in graph.node if node.op_type in ("MatMul", "Gemm") for name in node.input}
    square = {
        constant.name: constant
        for constant in graph.initializer
        if constant.name in factors and len(constant.dims) == 2 and constant.dims[0] == constant.dims[1]
    }
    for node in list(graph.node):
        if node.op_type == "Transpose" and node.input[0] in square:
            graph.initializer.append(from_array(to_array(square[node.input[0]]).T, node.output[0]))
            graph.node.remove(node)


def _with_weights_as_inputs(model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Replace each large constant that equals one of the `weights` by an input with that weight's name."""
    graph, renamed = model.graph, {}
    names = {zlib.crc32(values.tobytes()): name for name, values in weights.items()}
    for constant in list(graph.initializer):
        values = to_array(constant)
        name = names.get(zlib.crc32(values.tobytes())) if values.size >= _FEWEST_VALUES_TO_SHARE else None
        if name and values.dtype == np.float32 and np.array_equal(values, weights[name]):
            renamed[constant.name] = name
    kept = [constant for constant in graph.initializer if constant.name not in renamed]
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, weights[name].shape)
        for name in dict.fromkeys(renamed.values())
    ]
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    smaller = onnx.helper.make_graph(graph.node, graph.name, [*graph.input, *inputs], graph.output, kept)
    return onnx.helper.make_model(smaller, opset_imports=model.opset_import, ir_version=model.ir_version)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
