"""A short training that ends after its steps or its time, whichever comes first."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lookalike.console import progress_bar
from lookalike.errors import LookalikeError
from lookalike.models.randomness import reseed
from lookalike.segment.settings import SegmentSettings
from lookalike.training.optimiser import OptimiserSettings, set_rates

_MOST_EPOCHS, _FEWEST_STEPS = 40, 300
_PRETRAINED_RATE_SHARE = 0.3


@dataclass(frozen=True)
class Length:
    steps: int
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""


def length_of(settings: SegmentSettings, images: int, deadline: float) -> Length:
    in_an_epoch = math.ceil(images / settings.batch)
    asked = [count for count in (settings.steps, (settings.epochs or 0) * in_an_epoch) if count]
    return Length(min(asked, default=max(_FEWEST_STEPS, _MOST_EPOCHS * in_an_epoch)), deadline)


def train_in_rounds(
    module: nn.Module,
    pretrained: nn.Module | None,
    loss_of: Callable[[np.random.Generator], Tensor],
    settings: SegmentSettings,
    length: Length,
    title: str,
    rounds: int = 1,
) -> Iterator[int]:
    """After each round, yield the steps so far, with the module in evaluation mode."""
    gentle = list(pretrained.parameters()) if pretrained else []
    in_gentle = set(gentle)
    fresh = [parameter for parameter in module.parameters() if parameter not in in_gentle]
    groups: list[dict[str, Any]] = [
        {"params": gentle, "initial_lr": _PRETRAINED_RATE_SHARE * settings.rate},
        {"params": fresh, "initial_lr": settings.rate},
    ]
    paper = settings.recipe == "paper"
    course = OptimiserSettings(course="constant", warm_up=0, weight_decay=0) if paper else OptimiserSettings()
    optimiser = torch.optim.AdamW(groups, weight_decay=course.weight_decay, fused=True)
    started, step, progress = time.monotonic(), 0, 0.0
    with progress_bar(title, 1) as advance:
        while progress < 1:
            goal = min(1, (math.floor(progress * rounds + 1e-9) + 1) / rounds)
            module.train()
            while progress < goal:
                set_rates(optimiser, course, max(progress, 0.5 / length.steps))
                loss = loss_of(reseed(settings.seed, title, step))
                if not loss.isfinite():
                    raise LookalikeError(f"{title}: the loss became {loss.item()}. Lower the rate with --set rate=….")
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                step += 1
                by_time = (time.monotonic() - started) / max(length.deadline - started, 1e-9)
                reached = min(1, max(step / length.steps, by_time))
                advance(reached - progress)
                progress = reached
            module.eval()
            yield step
