"""The cells of a comparison. A cell is one variant, trained with one seed on one split or fold."""

import hashlib
import inspect
import json
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from lookalike.cache.images import decode_dataset
from lookalike.config.options import DEFAULT_LEVEL, Split
from lookalike.config.request import make_request
from lookalike.config.settings import Config
from lookalike.data.dataset import Dataset
from lookalike.errors import LookalikeError, Message, message_of
from lookalike.evaluation.run_predictor import fit_predictor, paired_with_truth
from lookalike.evaluation.seen_cases import check_split_is_unseen
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT
from lookalike.inference.encoder import Encoder
from lookalike.io.tables import Held, held_tables, holding
from lookalike.metrics.predictions import Answers
from lookalike.metrics.retrieval import Embedded
from lookalike.networks.heads import HEADS
from lookalike.networks.saving import load_network, open_encoder
from lookalike.objectives import OBJECTIVES
from lookalike.registry import import_plugin
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table
from lookalike.storage.atomic import atomic_path, remove
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

_LIBRARIES = ("torch", "timm", "pytorch-metric-learning")

Train = Callable[[RunFolder, Table, Cache], None]
COSTS = "costs.json"
"""The name of the file that records a cell's training time and memory. A cell is trained if it has this file."""
# macOS counts a process's peak memory in bytes, and Linux in kilobytes.
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024


@cache
def code_digest() -> bytes:
    """Return a hash of lookalike's source and of the versions of the training libraries.

    Cells that were made by different code must not share a table. The source is hashed because lookalike's version
    number stays the same across many changes.
    """
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(repr([*map(version, _LIBRARIES), *map(Path.read_bytes, files)]).encode()).digest()


@dataclass(frozen=True)
class Outcome:
    """One model's embeddings and predictions for the queries of one split, with its seed and its training costs."""

    embedded: Embedded
    answers: Answers | None
    seed: int | None = None
    costs: dict[str, float] = field(default_factory=dict)

    def among(self, rows: np.ndarray) -> "Outcome":
        """Return the outcome for these queries only."""
        return replace(self, embedded=self.embedded[rows], answers=self.answers and self.answers[rows])


def outcome_of(encoder: Encoder, config: Config, dataset: Dataset, on: Split, cache: Cache) -> Outcome:
    """Embed the split `on` with the encoder, and predict its labels unless the model cannot know those classes."""
    images, rows, classes = decode_dataset(dataset, encoder.views, cache), dataset.rows(on), dataset.classes("train")
    encoded, labels = encoder.encode_rows(images, rows, cache), dataset.numbered()
    embedded = Embedded.of(encoded.vectors, labels[rows], dataset.groups()[rows], dataset.has_groups)
    if config.data.unseen_classes or len(dataset.classes()) > MOST_CLASSES_TO_PREDICT:
        return Outcome(embedded, None)
    predictor = fit_predictor(encoder, classes, dataset, images, config.budget.refit, cache)
    answers = paired_with_truth(predictor.answer(encoded, classes, DEFAULT_LEVEL, dataset.kind), dataset, rows)
    return Outcome(embedded, replace(answers, differential=None))


@dataclass(frozen=True)
class Cell:
    """One variant trained with one seed.

    Each cell trains in a separate process, so that its peak memory can be measured and a crash stops no other cell.
    """

    run: RunFolder
    overrides: Table
    on: Split

    @classmethod
    def under(cls, folder: Path, name: str, overrides: Table, on: Split, backbone: str) -> "Cell":
        """Return the cell for these settings, in a subfolder of `folder` that is named after a hash of them.

        The hash leaves out the device. It includes the code, and `backbone`, which identifies the starting weights.
        """
        hardware = {key: value for key, value in overrides.get("hardware", {}).items() if key != "device"}
        inputs = json.dumps([overrides | {"hardware": hardware}, backbone], sort_keys=True).encode()
        key = hashlib.sha256(inputs + code_digest() + _plugin_source(overrides)).hexdigest()[:8]
        fold = "".join(f"-fold{number}" for number in overrides["data"].get("test_fold", ())[:1])
        title = f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:60]}-seed{overrides['seed']}{fold}-{key}"
        return cls(RunFolder(folder / title), overrides, on)

    @property
    def vectors_file(self) -> Path:
        return self.run.path / f"{self.on}-embeddings.npy"

    @property
    def _answers_file(self) -> Path:
        return self.run.path / f"{self.on}-answers.npz"

    @property
    def _costs_file(self) -> Path:
        return self.run.path / COSTS

    def outcome(self, like: Outcome) -> Outcome:
        """Read this cell's stored results.

        The labels and groups come from `like`, which is another model's outcome on the same queries.
        """
        costs, answers = read_json(self._costs_file, "comparison"), like.answers
        costs.pop("warnings")
        if answers:
            with np.load(self._answers_file) as stored:
                answers = replace(answers, **stored)
        return Outcome(
            replace(like.embedded, vectors=np.load(self.vectors_file)), answers, self.overrides["seed"], costs
        )

    def warnings(self) -> list[str]:
        """Return the warnings from this cell's training, without file names or ids."""
        return read_json(self._costs_file, "comparison")["warnings"]

    def complete(self, train: Train, dataset: Dataset, cache: Cache, plugins: list[str]) -> None:
        """Train the model if it is not trained yet, and then embed the queries, both in a separate process."""
        forks = "forkserver" in multiprocessing.get_all_start_methods()
        context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            # Without preloading, each cell would spend a second or two importing scikit-learn. The module of `train`
            # is not preloaded, because it imports LanceDB, which warns in every process that is forked afterwards.
            context.set_forkserver_preload([__name__, "lookalike.training.job", "sklearn.cluster"])
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(
            target=self._in_own_process, args=(train, dataset, cache, plugins, held_tables(), sender)
        )
        with _without_main_module():
            process.start()
        sender.close()
        try:
            failure = receiver.recv()
        except EOFError:
            process.join()
            failure = Message(f"The training process ended with code {process.exitcode}, perhaps for lack of memory.")
        finally:
            process.terminate()
            process.join()
        if failure is not None:
            raise LookalikeError(failure)

    def _in_own_process(
        self, train: Train, dataset: Dataset, cache: Cache, plugins: list[str], tables: Held, sender: Connection
    ) -> None:
        try:
            for plugin in plugins:
                import_plugin(plugin)
            if not self._costs_file.exists():
                with holding(tables):
                    train(self.run, self.overrides, cache)
                self._record_costs()
            remove(self.run.checkpoint)
            self._embed(dataset, cache)
            sender.send(None)
        except KeyboardInterrupt:
            pass
        except Exception as error:
            sender.send(message_of(error) if isinstance(error, LookalikeError) else repr(error))

    def _record_costs(self) -> None:
        histories = self.run.read_manifest().histories
        seconds = sum(past.step_seconds + past.other_seconds for history in histories for past in history)
        subspaces = len(load_network(self.run.model).trainable.sizes)
        costs = {"seconds": seconds, **_peak_memory(), "subspaces": subspaces}
        write_json(self._costs_file, "comparison", costs | {"warnings": self.run.warnings_for_results()})

    def _embed(self, dataset: Dataset, cache: Cache) -> None:
        """Store the queries' embeddings and predictions.

        Only the cell's `model/` folder is read, because a finished cell's other records are deleted to hide names.
        """
        config = make_request(self.overrides)
        check_split_is_unseen(config, self.on)
        encoder = open_encoder(self.run.model, config.hardware.device)
        outcome = outcome_of(encoder, config, dataset, self.on, cache)
        if answers := outcome.answers:
            with atomic_path(self._answers_file) as temporary:
                arrays = {field.name: getattr(answers, field.name) for field in fields(answers)}
                np.savez(temporary, **{name: array for name, array in arrays.items() if _is_output(name, array)})
        with atomic_path(self.vectors_file) as temporary:
            np.save(temporary, outcome.embedded.vectors)


def _is_output(name: str, value: object) -> bool:
    """Return whether a field of `Answers` is an array that the model made. The truths are the same for all cells."""
    return isinstance(value, np.ndarray) and name not in ("labels", "groups", "indicators", "truths")


@contextmanager
def _without_main_module() -> Iterator[None]:
    """Hide the caller's script from a new process while that process starts.

    The process would otherwise import the script, and a script without a `__main__` guard would start the comparison
    again.
    """
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _peak_memory() -> dict[str, float]:
    """Return this process's peak memory in gigabytes. The result is empty on Windows, which cannot measure it here."""
    with suppress(ImportError):
        import resource

        return {"peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_UNIT / 1e9}
    return {}


def _plugin_source(overrides: Table) -> bytes:
    """Return the source of any head, objective or schedule that the user wrote, so that editing it makes new cells."""
    config = make_request(overrides)
    parts = HEADS[config.head["name"]], OBJECTIVES[config.objective["name"]], SCHEDULES[config.schedule["name"]]
    return b"".join(
        Path(inspect.getfile(part)).read_bytes() for part in parts if not part.__module__.startswith("lookalike.")
    )
