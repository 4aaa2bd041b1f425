"""What the other processes do under `torchrun`: they train beside the leader, and write nothing into the run."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from lookalike.console import muted
from lookalike.errors import LookalikeError
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.training.config import Config
from lookalike.training.inputs import Inputs
from lookalike.training.loop import Examples
from lookalike.training.memory import reusing_memory
from lookalike.training.team import Team
from lookalike.workflows.fitting import Fitting
from lookalike.workflows.networks import build_network, build_objective
from lookalike.workflows.preparing import gather, store_features


@dataclass(frozen=True)
class Briefing:
    """What the leader has settled."""

    config: Config
    examples: Examples
    digests: list[str]
    checkpoint: dict[str, Any] | None


def assist(run: RunFolder, cache: Cache, team: Team) -> None:
    briefing: Briefing | None = team.agreed(None)
    if briefing is None:
        return
    config = briefing.config
    with muted(), torch.random.fork_rng(devices=[]), reusing_memory():
        materials = replace(gather(config, cache), examples=briefing.examples)
        if materials.images.digests != briefing.digests:
            raise LookalikeError(f"Process {team.rank} finds other images in {config.data.source} than the first one.")
        network = build_network(config, materials.source, materials.classes).to(materials.runtime.device)
        objective = build_objective(config, network)
        inputs = Inputs(materials.images, network.front, materials.runtime, cache, team)
        store_features(config, inputs, materials.examples)
        Fitting(config, run, materials, inputs, time.monotonic()).fit(network, objective, None, briefing.checkpoint)
