"""Building the Adam optimiser with its parameter groups, and setting the learning rate at each step."""

import math
from typing import Any

import torch

from lookalike.config.settings import OptimiserSettings
from lookalike.networks.stages import TrainableStages
from lookalike.objectives import Objective

# At the usual rate, the network learns the training cases by heart before the gate has found a small finding.
_IMAGE_GATE_RATE_FACTOR = 10


def metric_learning_optimiser(
    settings: OptimiserSettings, trainable: TrainableStages, objective: Objective
) -> torch.optim.Optimizer:
    """Build the optimiser for a network's trainable stages and its objective, with a rate for each backbone stage."""
    groups: list[dict[str, Any]] = [*trainable.head.parameter_groups(), *objective.parameter_groups()]
    rate, decay = settings.backbone_rate or settings.rate, settings.layer_decay or 1
    if decay == 1 or not trainable.backbone_parameters():
        groups.append({"params": trainable.backbone_parameters(), "lr": rate})
    else:
        stages = trainable.tuned_stages()
        groups += [
            {"params": parameters, "lr": rate * decay**depth} for depth, parameters in enumerate(reversed(stages))
        ]
    if trainable.image_gate:
        groups.append(
            {"params": list(trainable.image_gate.parameters()), "lr": _IMAGE_GATE_RATE_FACTOR * settings.rate}
        )
    grouped = {parameter for group in groups for parameter in group["params"]}
    all_parameters = [*trainable.parameters(), *objective.parameters()]
    groups.append(
        {"params": [parameter for parameter in all_parameters if parameter.requires_grad and parameter not in grouped]}
    )
    if not settings.decay_norms_and_biases:
        groups = [part for group in groups for part in _without_decay_on_vectors(group)]
    return build_optimiser(settings, groups)


def _without_decay_on_vectors(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a parameter group so that norms, biases and layer scales, which have one axis, get no weight decay.

    A group that sets its weight decay explicitly is left as it is.
    """
    if "weight_decay" in group:
        return [group]
    parameters = list(group["params"])
    return [
        group | {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        group | {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]


def build_optimiser(settings: OptimiserSettings, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    optimiser = kind(groups, lr=settings.rate, weight_decay=settings.weight_decay, fused=True)
    for group in optimiser.param_groups:
        group["initial_lr"] = group["lr"]
    return optimiser


def restore_strides(optimiser: torch.optim.Optimizer) -> None:
    """Give Adam's moments the same memory layout as their parameters, after loading a checkpoint.

    A checkpoint stores no strides, and the fused kernel matches a parameter with its moments by position in memory.
    """
    for parameter, state in optimiser.state.items():
        for key, value in state.items():
            if value.ndim and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter).copy_(value)


def set_learning_rates(
    optimiser: torch.optim.Optimizer, settings: OptimiserSettings, progress: float, step: int = 0
) -> None:
    """Set each parameter group's learning rate for the given `progress` of the training, from 0 to 1.

    A group with the key `steps` runs through the whole learning-rate schedule within that many steps, and then stops
    learning.
    """
    for group in optimiser.param_groups:
        group_progress = max(progress, (step + 0.5) / group["steps"]) if "steps" in group else progress
        group["lr"] = (
            group["initial_lr"] * _rate_factor(settings, group_progress)
            if group_progress <= 1 or "steps" not in group
            else 0.0
        )


def _rate_factor(settings: OptimiserSettings, progress: float) -> float:
    factor = min(1, progress / settings.warm_up) if settings.warm_up else 1
    if settings.course == "cosine":
        factor *= (1 + math.cos(math.pi * progress)) / 2
    return factor * settings.drop_factor if progress >= settings.drop_at else factor
