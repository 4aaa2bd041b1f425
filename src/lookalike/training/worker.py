"""What every rank but 0 does under `torchrun`: it follows rank 0's plan, and writes nothing into the run."""

from dataclasses import dataclass
from typing import Any

from lookalike.console import muted
from lookalike.data.cache.images import images_of
from lookalike.data.dataset import Dataset
from lookalike.data.views import Views
from lookalike.errors import LookalikeError
from lookalike.models.process_group import ProcessGroup
from lookalike.planning.plan import Plan
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.training.fitting import Fitting
from lookalike.training.memory import reusing_memory


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    dataset: Dataset
    checkpoint: dict[str, Any] | None


def work(run: RunFolder, cache: Cache, process_group: ProcessGroup) -> None:
    assignment: Assignment | None = process_group.broadcast(None)
    if assignment is None:
        return
    plan, cases = assignment.plan, assignment.dataset.cases
    with muted(), reusing_memory():
        images = images_of(cases, Views(plan.config.views), cache)
        if images.digests != [case.digest for case in cases]:
            source = plan.config.data.source
            raise LookalikeError(f"Process {process_group.rank} finds other images in {source} than the first one.")
        fitting = Fitting(plan, plan.networks(), assignment.dataset, images, cache, process_group)
        fitting.fit(run, 0, assignment.checkpoint)
