"""The commands for files outside a run: ONNX exports, downloaded backbones, and the cache."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.storage.atomic import refuse_existing
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


def export(run: Path, out: Path, segmenter: bool, overwrite: bool) -> float:
    """Returns the file's largest difference from PyTorch."""
    from lookalike.export import graph_of_network, graph_of_segmenter, write_onnx
    from lookalike.networks.saving import open_encoder
    from lookalike.segment.segmenter import open_segmenter

    if out.suffix.lower() != ".onnx":
        raise LookalikeError(f"{out} must end in .onnx.")
    refuse_existing(out, overwrite)
    if segmenter:
        return write_onnx(graph_of_segmenter(open_segmenter(RunFolder(run), "cpu")), out)
    network = open_encoder(run, "cpu").network
    if network.description.cases.whole:
        note("The file embeds single images. The sum over a case's images is not part of it.")
    return write_onnx(graph_of_network(network), out)


def fetch(name: str | None, out: Path | None, overwrite: bool) -> dict[str, str | None]:
    """Without `out`, the weights stay in the download cache, where any later command finds them."""
    from lookalike.networks.backbones.sources import DEFAULT_BACKBONE, DESCRIPTION_FILE, locate, write_backbone

    out = out and out.expanduser()
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        ours = (out / DESCRIPTION_FILE).exists()
        if not ours or any(entry.name != DESCRIPTION_FILE and entry.stem != "weights" for entry in out.iterdir()):
            raise LookalikeError(f"{out} already exists and holds more than a fetched backbone. Choose another -o.")
        if not overwrite:
            raise LookalikeError(f"{out} already exists. Choose another -o, or pass --overwrite.")
    source = locate(name or DEFAULT_BACKBONE, pretrained=True)
    if source.weights is None:
        raise LookalikeError(f"{name} is your own module, and has nothing to fetch.")
    if out:
        write_backbone(source, out.resolve())
    architecture = source.architecture
    return {"name": architecture.name, "licence": architecture.licence, "path": str(out or source.weights)}


def describe_cache(cache_dir: Path | None) -> dict[str, Any]:
    """The cache's folder and size limit, and how many files and bytes of each kind it holds."""
    cache, sizes = Cache(cache_dir), defaultdict(list)
    for entry in cache.entries():
        sizes[entry.kind].append(entry.size)
    kinds = {kind: {"files": len(sizes[kind]), "bytes": sum(sizes[kind])} for kind in sorted(sizes)}
    return {"folder": str(cache.folder), "limit_bytes": cache.limit, "kinds": kinds}


def clear_cache(cache_dir: Path | None) -> None:
    cache = Cache(cache_dir)
    freed, entries = cache.clear(), cache.entries()
    left = [entry for entry in entries if not entry.holds_labels]
    for entry in entries:
        if entry.holds_labels:
            warn(f"{entry.path} stays, since it holds labels. Move it out of the cache, and use it as any other run.")
    note(
        f"Freed {freed / 1e6:,.0f} MB.{f' A running command may be using the other {len(left)} files.' if left else ''}"
    )
