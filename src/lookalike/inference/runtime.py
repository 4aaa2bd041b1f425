"""Running an ONNX graph on the CPU with OpenVINO.

A graph takes one image. Each core works through images by itself, so no core waits for another inside a layer. That
keeps the speed when other programs are busy, and makes an image's outputs independent of the images beside it.
"""

import math
import os
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import Any, Literal

import numpy as np

GraphPrecision = Literal["float32", "bfloat16"]
PIXELS = "pixels"
"""The name of a graph's input for the image. Its other inputs are weights, named as in the weights file."""

_OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16"}
_CONVERTER = "openvino.tools.ovc"
# Every stream takes time to compile, and beyond this number the images cannot be decoded fast enough.
_MOST_STREAMS = 16
# With fewer images for each stream, too much of a batch's time would go to waiting for its last image.
_IMAGES_FOR_A_STREAM = 4
_IMPORT_LOCK = threading.Lock()


class Graph:
    """An ONNX graph with its weights. It is compiled at its first use, and several threads may run it at once."""

    def __init__(self, content: bytes, weights: Mapping[str, np.ndarray]) -> None:
        self._content, self._weights = content, weights
        self._compiled: dict[tuple[int, GraphPrecision], tuple[int, Any]] = {}
        self._lock = threading.Lock()

    def run(self, pixels: np.ndarray, outputs: int, precision: GraphPrecision = "float32") -> list[np.ndarray]:
        """Run the graph on uint8 pixels (B, H, W, 3), and return its first `outputs` outputs.

        The parts of the graph that only the other outputs need are not run.
        """
        process, compiled = self._compiled_for(outputs, precision)
        requests = [compiled.create_infer_request() for _ in pixels]
        if process == os.getpid():
            for request, image in zip(requests, pixels, strict=True):
                request.start_async(image[None])
            for request in requests:
                request.wait()
        else:  # A forked process has the compiled graph, but not the threads that would run it.
            for request, image in zip(requests, pixels, strict=True):
                request.infer(image[None])
        return [
            np.concatenate([request.get_output_tensor(number).data for request in requests])
            for number in range(outputs)
        ]

    def compile_meanwhile(self, outputs: int, precision: GraphPrecision) -> None:
        """Start compiling in another thread. If that fails, `run` tries again and raises the error."""
        if (outputs, precision) not in self._compiled:
            pool = ThreadPoolExecutor(1)
            pool.submit(self._compiled_for, outputs, precision)
            pool.shutdown(wait=False)

    def _compiled_for(self, outputs: int, precision: GraphPrecision) -> tuple[int, Any]:
        """Compile the graph unless that has been done, and return it after the id of the process that compiled it."""
        with self._lock:
            if (outputs, precision) not in self._compiled:
                self._compiled[outputs, precision] = os.getpid(), self._compile(outputs, precision)
            return self._compiled[outputs, precision]

    def _compile(self, outputs: int, precision: GraphPrecision) -> Any:
        openvino = _openvino()
        whole = _core().read_model(self._content)
        inputs = {parameter.get_friendly_name(): parameter for parameter in whole.get_parameters()}
        pixels = inputs.pop(PIXELS)
        for name, parameter in inputs.items():
            parameter.output(0).replace(openvino.op.Constant(self._weights[name], shared_memory=True).output(0))
        options = {
            "INFERENCE_PRECISION_HINT": _OPENVINO_TYPES[precision],
            "NUM_STREAMS": streams(),
            "INFERENCE_NUM_THREADS": streams(),
            "ENABLE_HYPER_THREADING": True,
            # A pinned thread could not move away from a core that another program keeps busy.
            "ENABLE_CPU_PINNING": False,
        }
        return _core().compile_model(openvino.Model(whole.get_results()[:outputs], [pixels]), "CPU", options)


def streams() -> int:
    """Return how many images are run at the same time: one for each usable core, or at most `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, _MOST_STREAMS, (limit.isdecimal() and int(limit)) or cores)


def images_at_once(usual_batch: int) -> int:
    """Return how many images to give to a graph in one call: the `usual_batch`, raised so that no stream is idle."""
    return streams() * max(_IMAGES_FOR_A_STREAM, math.ceil(usual_batch / streams()))


def has_bfloat16() -> bool:
    """Return whether this CPU has instructions for bfloat16."""
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@cache
def _core() -> Any:
    return _openvino().Core()


def _openvino() -> Any:
    """Import OpenVINO without its model converter, which reports every import to a web analytics service.

    The converter is the only part of OpenVINO that sends anything, and OpenVINO loads without it.
    """
    with _IMPORT_LOCK:
        if "openvino" not in sys.modules:
            sys.modules[_CONVERTER] = None  # type: ignore[assignment]
            try:
                import_module("openvino")
            finally:
                del sys.modules[_CONVERTER]
    return sys.modules["openvino"]
