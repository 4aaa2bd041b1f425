"""Deciding whether a saved network runs as a graph or in PyTorch, and importing PyTorch only if it is needed."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from lookalike.console import note
from lookalike.errors import LookalikeError
from lookalike.inference.encoder import Encoder
from lookalike.inference.graph import GraphBackend, SavedNetwork, StoredGraph
from lookalike.io.faults import PassingFault
from lookalike.storage.atomic import atomic_path

if TYPE_CHECKING:
    from lookalike.networks.network import Network


def device_name(device: str | None) -> str:
    """Return `device`, or if that is None the name of the fastest device that is present."""
    if device or not (sys.modules.get("torch") or (_has_a_gpu_driver() and find_spec("torch"))):
        return device or "cpu"
    from lookalike.networks.devices import best_device

    return best_device()


def device_for_a_second_thread(name: str | None) -> str | None:
    """Return the device that a second thread may use while the first thread uses the device `name`.

    Apple's GPU aborts the process when two threads use it at once, so there the second thread gets the CPU.
    """
    return "cpu" if device_name(name).startswith("mps") else name


def graph_in(folder: Path, description_file: str, make: Callable[[SavedNetwork], StoredGraph]) -> StoredGraph | None:
    """Return the graph of the network that is saved in the folder, or None if that network must run in PyTorch.

    If the folder has no graph of its weights, `make` traces one, and the graph is stored. A read-only folder gets none,
    since it would have to be traced again at every use. After a passing fault nothing is stored, so that the next use
    tries again.
    """
    saved = SavedNetwork.read(folder, description_file)
    if (stored := StoredGraph.read(folder, saved)) is None and os.access(folder, os.W_OK):
        try:
            stored = make(saved)
        except PassingFault as fault:
            note(f"{fault} Until then the network runs in PyTorch.")
            return None
        with suppress(LookalikeError):  # A graph that cannot be stored still serves this command.
            stored.write(folder)
    return stored if stored and stored.content else None


def network_of(encoder: Encoder) -> "Network":
    """Return the PyTorch network that computes what the encoder does."""
    from lookalike.networks.encoder import TorchBackend
    from lookalike.networks.saving import load_network

    if isinstance(backend := encoder.backend, TorchBackend):
        return backend.network
    assert isinstance(backend, GraphBackend)
    # The model's own folder may have been replaced or deleted since the encoder was opened.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        backend.stored.network.write(Path(folder))
        return load_network(Path(folder))


def for_own_images(encoder: Encoder, has_cached_features: bool) -> Encoder:
    """Return the quickest encoder that gives `encoder`'s embeddings of the images that its run was trained with.

    PyTorch can start from the features that the training cached, whereas a graph must run the frozen stages again.
    """
    is_exact_graph = isinstance(encoder.backend, GraphBackend) and encoder.backend.precision == "float32"
    if not (is_exact_graph and has_cached_features and find_spec("torch")):
        return encoder
    from lookalike.networks.encoder import TorchEncoder

    return TorchEncoder(network_of(encoder))


def compile_meanwhile(encoder: Encoder) -> None:
    """Start compiling the encoder's graph, if it has one, on another core while the caller opens the gallery."""
    if isinstance(backend := encoder.backend, GraphBackend):
        backend.compile_meanwhile()


def device_of(encoder: Encoder) -> str:
    return "cpu" if isinstance(encoder.backend, GraphBackend) else str(network_of(encoder).device)


def save_model(encoder: Encoder, folder: Path) -> None:
    """Write the encoder's model to a new folder, together with its graph if it has one."""
    if isinstance(backend := encoder.backend, GraphBackend):
        with atomic_path(folder) as temporary:
            backend.stored.network.write(temporary)
            backend.stored.write(temporary)
    else:
        from lookalike.networks.saving import save_network

        save_network(network_of(encoder), folder)


def _has_a_gpu_driver() -> bool:
    if sys.platform == "darwin" or os.access("/dev/kfd", os.R_OK):  # /dev/kfd belongs to the driver of AMD's GPUs.
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
