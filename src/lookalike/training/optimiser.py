"""Adam, its parameter groups, and the course of the learning rate."""

import math
from typing import Any

import torch

from lookalike.config.settings import OptimiserSettings
from lookalike.networks.stages import TrainableStages
from lookalike.objectives import Objective


def metric_learning_optimiser(
    settings: OptimiserSettings, trainable: TrainableStages, objective: Objective
) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [*trainable.head.parameter_groups(), *objective.parameter_groups()]
    rate, decay = settings.backbone_rate or settings.rate, settings.layer_decay or 1
    if decay == 1 or not trainable.backbone_parameters():
        groups.append({"params": trainable.backbone_parameters(), "lr": rate})
    else:
        stages = trainable.tuned_stages()
        groups += [{"params": own, "lr": rate * decay**depth} for depth, own in enumerate(reversed(stages))]
    placed = {parameter for group in groups for parameter in group["params"]}
    others = [*trainable.parameters(), *objective.parameters()]
    groups.append(
        {"params": [parameter for parameter in others if parameter.requires_grad and parameter not in placed]}
    )
    if not settings.decay_norms_and_biases:
        groups = [part for group in groups for part in _sparing_vectors(group)]
    return build_optimiser(settings, groups)


def _sparing_vectors(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Norms, biases and layer scales have one axis. A group with a decay of its own keeps it."""
    if "weight_decay" in group:
        return [group]
    parameters = list(group["params"])
    return [
        group | {"params": [one for one in parameters if one.ndim > 1]},
        group | {"params": [one for one in parameters if one.ndim <= 1], "weight_decay": 0.0},
    ]


def build_optimiser(settings: OptimiserSettings, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    optimiser = kind(groups, lr=settings.rate, weight_decay=settings.weight_decay, fused=True)
    for group in optimiser.param_groups:
        group["initial_lr"] = group["lr"]
    return optimiser


def restore_strides(optimiser: torch.optim.Optimizer) -> None:
    """A checkpoint stores no strides, and the fused kernel pairs a parameter with its moments by place in memory."""
    for parameter, state in optimiser.state.items():
        for key, value in state.items():
            if value.ndim and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter).copy_(value)


def set_learning_rates(
    optimiser: torch.optim.Optimizer, settings: OptimiserSettings, progress: float, step: int = 0
) -> None:
    """A group with `steps` goes through the whole course within that many, and then stays as it is."""
    for group in optimiser.param_groups:
        own = max(progress, (step + 0.5) / group["steps"]) if "steps" in group else progress
        group["lr"] = group["initial_lr"] * _factor(settings, own) if own <= 1 or "steps" not in group else 0.0


def _factor(settings: OptimiserSettings, progress: float) -> float:
    factor = min(1, progress / settings.warm_up) if settings.warm_up else 1
    if settings.course == "cosine":
        factor *= (1 + math.cos(math.pi * progress)) / 2
    return factor * settings.drop_factor if progress >= settings.drop_at else factor
