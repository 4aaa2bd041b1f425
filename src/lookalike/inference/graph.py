"""The graph that is stored beside a network's weights, and the backend that runs a model's graph.

`graph.onnx` holds the network's operations, and takes the weights from `weights.safetensors`. `graph.json` holds what
only PyTorch could work out otherwise, and a checksum that ties both files to the weights and the description.
"""

import hashlib
import json
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.data.views import Views, batch_size_for
from lookalike.errors import LookalikeError
from lookalike.inference.backend import ImageOutputs
from lookalike.inference.description import Description, Subspaces
from lookalike.inference.model_folder import WEIGHTS_FILE
from lookalike.inference.runtime import Graph, GraphPrecision, images_at_once, streams
from lookalike.storage.atomic import write_bytes
from lookalike.storage.versions import read_json, write_json

GRAPH_FILE, RECORD_FILE = "graph.onnx", "graph.json"
OUTPUT_NAMES = [field.name for field in fields(ImageOutputs)]
"""The outputs of a model's graph, in their order."""
OUTPUTS_WITHOUT_POSITIONS = OUTPUT_NAMES.index("positions")


@dataclass(frozen=True)
class SavedNetwork:
    """The content of a saved network's files. It stays usable if the folder is replaced or deleted."""

    description_file: str
    description: bytes
    weights: np.ndarray
    """The bytes of the weights file."""
    checksum: str

    @classmethod
    def read(cls, folder: Path, description_file: str) -> "SavedNetwork":
        try:
            description = (folder / description_file).read_bytes()
            with (folder / WEIGHTS_FILE).open("rb") as file:
                checksum = hashlib.file_digest(file, lambda: hashlib.sha256(description)).hexdigest()
                file.seek(0)
                # Windows would refuse to replace a file while it is mapped into memory.
                content = file.read() if os.name == "nt" else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (OSError, ValueError) as error:
            raise LookalikeError(f"Cannot read the weights in {folder} ({error}). Restore them from a copy.") from error
        return cls(description_file, description, np.frombuffer(content, np.uint8), checksum)

    def tensors(self) -> dict[str, np.ndarray]:
        """Return the float32 tensors of the weights file. Unlike safetensors' own reader, this copies nothing."""
        start = 8 + int.from_bytes(self.weights[:8].tobytes(), "little")
        header, data = json.loads(self.weights[8:start].tobytes()), self.weights[start:]
        return {
            name: data[slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
            for name, entry in header.items()
            if entry.get("dtype") == "F32"
        }

    def write(self, folder: Path) -> None:
        write_bytes(folder / self.description_file, self.description)
        write_bytes(folder / WEIGHTS_FILE, self.weights.tobytes())


@dataclass(frozen=True)
class StoredGraph:
    """A saved network with its graph."""

    network: SavedNetwork
    content: bytes
    """The ONNX file. It is empty if the network cannot be traced, which is recorded so that it is tried only once."""
    facts: dict[str, Any]
    """For a model, its `identity`, its `subspaces`, and any result of the trial of `bfloat16`."""

    @classmethod
    def read(cls, folder: Path, network: SavedNetwork) -> "StoredGraph | None":
        """Return the folder's graph, or None if it is missing, is damaged, or was made from other weights."""
        with suppress(LookalikeError, OSError, KeyError):
            record = read_json(folder / RECORD_FILE, "graph")
            stored = cls(network, (folder / GRAPH_FILE).read_bytes(), record["facts"])
            if stored._checksum() == record["checksum"]:
                return stored
        return None

    def write(self, folder: Path) -> None:
        write_bytes(folder / GRAPH_FILE, self.content)
        write_json(folder / RECORD_FILE, "graph", {"checksum": self._checksum(), "facts": self.facts})

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.content, self.network.tensors())

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredGraph, (self.network, self.content, self.facts)  # `graph` would add a copy of the weights.

    def _checksum(self) -> str:
        return hashlib.sha256(self.network.checksum.encode() + self.content).hexdigest()


class GraphBackend:
    """Runs a model's graph on the CPU."""

    def __init__(self, stored: StoredGraph, description: Description, precision: GraphPrecision = "float32") -> None:
        self.stored, self.description, self._precision = stored, description, precision
        self.identity, self.subspaces = stored.facts["identity"], Subspaces(**stored.facts["subspaces"])
        self.batch_size = images_at_once(batch_size_for(Views(description.views)))

    @property
    def precision(self) -> str:
        # In float32 the graph agrees with PyTorch, so the two share cached outputs. In bfloat16 they round differently.
        return "float32" if self._precision == "float32" else f"{self._precision} graph"

    def stop_rounding(self) -> None:
        """Run in float32 from now on."""
        self._precision = "float32"

    def compile_meanwhile(self) -> None:
        """Start compiling the graph in another thread, instead of at its first use."""
        self.stored.graph.compile_meanwhile(OUTPUTS_WITHOUT_POSITIONS, self._precision)

    def run(self, pixels: np.ndarray, positions: bool = False, as_searched: bool = True) -> ImageOutputs:
        graph = self.stored.graph
        if not positions:
            return ImageOutputs(*graph.run(pixels, OUTPUTS_WITHOUT_POSITIONS, self._precision))
        if self._precision == "float32" or not as_searched:
            return ImageOutputs(*graph.run(pixels, len(OUTPUT_NAMES)))
        # An explanation must add up to the similarity that a search shows. The positions are therefore computed in
        # float32, and the rounding error of the search's embedding is shared equally among them.
        with ThreadPoolExecutor(2 if len(pixels) < streams() else 1) as pool:  # An idle core takes the second pass.
            exact, rounded = pool.map(partial(self.run, pixels, as_searched=False), (True, False))
        assert exact.positions is not None
        _, height, width, _ = exact.positions.shape
        share = (rounded.embeddings - exact.embeddings)[:, None, None] / (height * width)
        return replace(rounded, positions=exact.positions + share, unplaced=exact.unplaced)
