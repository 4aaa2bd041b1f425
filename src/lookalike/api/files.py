"""The commands for files outside a run: ONNX exports, downloaded backbones, and the cache."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lookalike.console import note, warn
from lookalike.errors import LookalikeError, counted
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lookalike.inference.encoder import Encoder
    from lookalike.prediction.predictor import Predictor


def export(run: Path, out: Path, segmenter: bool, overwrite: bool) -> float:
    """Write a run's model, or its segmenter, as an ONNX file. Return the largest difference from PyTorch's output."""
    from lookalike.api.arguments import check_output_file
    from lookalike.evaluation.reliability import useless_model_notes
    from lookalike.export import can_predict, graph_of_network, graph_of_segmenter, write_onnx
    from lookalike.networks.saving import open_encoder
    from lookalike.segment.segmenter import open_segmenter

    check_output_file(out, ".onnx", overwrite)
    if segmenter:
        return write_onnx(graph_of_segmenter(open_segmenter(RunFolder(run), "cpu")), out)
    encoder, folder = open_encoder(run, "cpu"), RunFolder(run)
    predictor = None
    if not can_predict(encoder.description):
        note(
            "This model sees a volume in several planes or sequences, which an ONNX file cannot combine. The file "
            "embeds single images, and gives no predictions."
        )
    else:
        if encoder.description.cases.whole:
            note("This is a model of cases, so the file's outputs that begin with case_ treat a batch as one case.")
        predictor = predictor_to_pass_on(folder, encoder, "The ONNX file will give no predictions.")
    for caution in (cautions := useless_model_notes(folder, predictor) if predictor else []):
        warn(caution)
    return write_onnx(graph_of_network(encoder.network, predictor, cautions), out)


def predictor_to_pass_on(run: RunFolder, encoder: "Encoder", otherwise: str) -> "Predictor | None":
    """Return the run's predictor, and fit it first if necessary, since whoever receives it has no images to do so.

    The result is None for a model without classes, and after the warning `otherwise` if no predictor can be fitted.
    """
    from lookalike.evaluation.run_predictor import RunPredictor

    if not encoder.description.classes:
        return None
    try:
        return RunPredictor(run, encoder).load_or_fit()
    except LookalikeError as error:
        warn(f"{otherwise} {error}")
        return None


def fetch(name: str | None, out: Path | None, overwrite: bool) -> dict[str, str | None]:
    """Download a backbone's weights, and return its `name`, its `licence` and the `path` of the weights.

    With `out`, they are copied to that folder. Otherwise they stay in the download cache, where later commands find
    them. Without `name` and `out`, the backbone of the default method's added learners is downloaded too.
    """
    from lookalike.config.learners import DEFAULT_LEARNER
    from lookalike.networks.backbones.sources import DEFAULT_BACKBONE, DESCRIPTION_FILE, locate, write_backbone

    out = out and out.expanduser()
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        is_backbone_folder = (out / DESCRIPTION_FILE).exists()
        if not is_backbone_folder or any(
            entry.name != DESCRIPTION_FILE and entry.stem != "weights" for entry in out.iterdir()
        ):
            raise LookalikeError(f"{out} already exists and holds more than a fetched backbone. Choose another -o.")
        if not overwrite:
            raise LookalikeError(f"{out} already exists. Choose another -o, or pass --overwrite.")
    source = locate(name or DEFAULT_BACKBONE, pretrained=True)
    if source.weights is None:
        raise LookalikeError(f"{name} is your own module, so there are no weights to download.")
    if not (name or out):
        locate(DEFAULT_LEARNER, pretrained=True)
    if out:
        write_backbone(source, out.resolve())
    architecture = source.architecture
    return {"name": architecture.name, "licence": architecture.licence, "path": str(out or source.weights)}


def describe_cache(cache_dir: Path | None) -> dict[str, Any]:
    """Return the cache's folder and size limit, and how many files and bytes of each kind it holds."""
    cache, sizes = Cache(cache_dir), defaultdict(list)
    for entry in cache.entries():
        sizes[entry.kind].append(entry.size)
    kinds = {kind: {"files": len(sizes[kind]), "bytes": sum(sizes[kind])} for kind in sorted(sizes)}
    return {"folder": str(cache.folder), "limit_bytes": cache.limit, "kinds": kinds}


def clear_cache(cache_dir: Path | None) -> None:
    """Delete the cache's files, except those that hold a user's labels or may be in use, and report what remains."""
    cache = Cache(cache_dir)
    freed, entries = cache.clear(), cache.entries()
    remaining = [entry for entry in entries if not entry.holds_labels]
    for entry in entries:
        if entry.holds_labels:
            warn(
                f"{entry.path} stays, since it holds labels. Move this folder out of the cache, where you can use it "
                "like any other run."
            )
    kept = f" Kept {counted(len(remaining), 'file')} that a running command may be using." if remaining else ""
    note(f"Freed {freed / 1e6:,.0f} MB.{kept}")
