"""The `export` command."""

from pathlib import Path

from lookalike.console import note
from lookalike.errors import LookalikeError
from lookalike.export.graphs import graph_of_network, graph_of_segmenter
from lookalike.export.onnx_file import write_onnx
from lookalike.models.saving import open_encoder
from lookalike.segment.segmenter import open_segmenter
from lookalike.storage.atomic import refuse_existing
from lookalike.storage.run_folder import RunFolder


def export(run: Path, out: Path, segmenter: bool, overwrite: bool) -> float:
    """Returns the file's largest difference from PyTorch."""
    if out.suffix.lower() != ".onnx":
        raise LookalikeError(f"{out} must end in .onnx.")
    refuse_existing(out, overwrite)
    if segmenter:
        return write_onnx(graph_of_segmenter(open_segmenter(RunFolder(run), "cpu")), out)
    network = open_encoder(run, "cpu").network
    if network.description.cases.whole:
        note("The file embeds single images. The sum over a case's images is not part of it.")
    return write_onnx(graph_of_network(network), out)
