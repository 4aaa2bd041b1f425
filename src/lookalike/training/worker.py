"""What the other processes do under `torchrun`: they train beside the leader, and write nothing into the run."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from lookalike.console import muted
from lookalike.errors import LookalikeError
from lookalike.models.building import build_network, build_objective
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.process_group import ProcessGroup
from lookalike.planning.config import Config
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.training.data import gather, store_features
from lookalike.training.fitting import Fitting
from lookalike.training.loop import Examples
from lookalike.training.memory import reusing_memory


@dataclass(frozen=True)
class Briefing:
    """What the leader has settled."""

    config: Config
    examples: Examples
    digests: list[str]
    checkpoint: dict[str, Any] | None


def assist(run: RunFolder, cache: Cache, process_group: ProcessGroup) -> None:
    briefing: Briefing | None = process_group.broadcast(None)
    if briefing is None:
        return
    config = briefing.config
    with muted(), torch.random.fork_rng(devices=[]), reusing_memory():
        data = replace(gather(config, cache), examples=briefing.examples)
        if data.images.digests != briefing.digests:
            raise LookalikeError(
                f"Process {process_group.rank} finds other images in {config.data.source} than the first one."
            )
        network = build_network(config, data.source, data.classes).to(data.runtime.device)
        objective = build_objective(config, network)
        inputs = FeatureCache(data.images, network.frozen, data.runtime, cache, process_group)
        store_features(config, inputs, data.examples)
        Fitting(config, run, data, inputs, time.monotonic()).fit(network, objective, None, briefing.checkpoint)
