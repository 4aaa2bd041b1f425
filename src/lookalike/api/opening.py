"""Opening a saved model for use: as a graph on a CPU, and otherwise in PyTorch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from lookalike.data.dataset import Case
from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.inference.encoder import Encoder
from lookalike.inference.graph import GraphBackend, SavedNetwork, StoredGraph
from lookalike.inference.model_folder import DESCRIPTION_FILE, model_folder, read_description
from lookalike.inference.runtime import has_bfloat16
from lookalike.networks.opening import device_name, graph_in
from lookalike.storage.run_folder import RunFolder


def open_encoder(path: str | Path, device: str | None) -> Encoder:
    """Return an encoder for the model of a run or a model folder.

    On a CPU that has bfloat16, the graph uses it if the model's trial found no harm.
    """
    folder = model_folder(Path(path))
    description = read_description(folder)[0]
    if device_name(device) == "cpu" and (stored := _graph_of_model(folder)):
        return Encoder(GraphBackend(stored, description, "bfloat16" if _may_round(stored) else "float32"))
    from lookalike.networks import saving

    return saving.open_encoder(folder, device)


def ensure_graph(path: str | Path, cases: Sequence[Case] = ()) -> bool:
    """Store the graph of a run's or a model folder's network if it is missing. Return whether there is a graph now.

    bfloat16 is tried on the `cases`, which by default are those of the run's split.
    """
    return _graph_of_model(model_folder(Path(path)), cases) is not None


@contextmanager
def encoder_of_rank_zero(path: Path, device: str | None) -> Iterator[Encoder | None]:
    """Open a model's encoder. Under `torchrun`, only rank 0 gets it, and the other ranks embed images for rank 0."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield open_encoder(path, device)
        return
    from lookalike.networks.shared_encoder import shared_encoder

    with shared_encoder(path, device) as encoder:
        yield encoder


def _graph_of_model(folder: Path, cases: Sequence[Case] = ()) -> StoredGraph | None:
    return graph_in(folder, DESCRIPTION_FILE, partial(_trace_and_try, folder, cases))


def _trace_and_try(folder: Path, cases: Sequence[Case], saved: SavedNetwork) -> StoredGraph:
    """Trace the model in the folder, and try bfloat16 on the images of the run that holds the folder, if any does."""
    from lookalike.networks.saving import load_network
    from lookalike.networks.tracing import trace_model

    network, run = load_network(folder), RunFolder(folder.absolute().parent)
    stored = trace_model(network, saved)
    is_in_a_run = run.model == folder.absolute() and run.split.exists()
    return _with_trial(stored, network.description, run, cases) if is_in_a_run else stored


def _with_trial(stored: StoredGraph, description: Description, run: RunFolder, cases: Sequence[Case]) -> StoredGraph:
    """Return the graph with the result of a trial of bfloat16 on the `cases`, or on those of the run's split."""
    from lookalike.data.split_file import read_split
    from lookalike.evaluation.precision import try_bfloat16
    from lookalike.prediction.regressor import predictor_class

    try:
        predictor = predictor_class(description.label_kind).read(run.predictor, stored.facts["identity"])
        trial = try_bfloat16(stored, description, cases or read_split(run.split).cases, predictor)
    except LookalikeError:  # A damaged file is reported by the command that needs it.
        return stored
    return replace(stored, facts=stored.facts | {"bfloat16": trial})


def _may_round(stored: StoredGraph) -> bool:
    return bool((stored.facts.get("bfloat16") or {}).get("is_harmless")) and has_bfloat16()
