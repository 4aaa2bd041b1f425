"""Turning a request, a summary of the data and the hardware into a plan, which fixes every setting of a training."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lookalike.config.backbone import choose_learning_rates, choose_stages
from lookalike.config.budget import Costs, choose_batch, choose_budget, learner_costs
from lookalike.config.effort import Effort, ImageSizeRule, measure_speeds
from lookalike.config.learners import (
    DEFAULT_LEARNER,
    is_available,
    learner_config,
    learner_dims,
    learner_image_size,
    most_default_learners,
    with_length,
)
from lookalike.config.rules import (
    DataSummary,
    choose_augmentation,
    choose_embedding,
    choose_head,
    choose_objective_options,
    choose_schedule_options,
)
from lookalike.config.settings import Config, LearnerSettings
from lookalike.console import muted, warn
from lookalike.inference.description import Description
from lookalike.inference.model_folder import model_folder, read_description
from lookalike.networks.backbones.family import build_stages
from lookalike.networks.backbones.sources import Source, locate
from lookalike.networks.building import Networks, build_network, build_untrained, carry_weights
from lookalike.networks.devices import Runtime, choose_runtime
from lookalike.networks.network import Network
from lookalike.networks.saving import load_network
from lookalike.objectives import OBJECTIVES
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table, updated


@dataclass(frozen=True)
class Plan:
    """The complete settings of a training, with a description of the network to build.

    A plan holds no open file and no device, so it can be sent to every process of a distributed training.
    """

    config: Config
    """The resolved settings, which the run's `config.toml` records. Using them as a request gives the same plan
    again."""
    network: Description
    costs: Costs | None = None
    """The estimated durations of the training's parts, or None if the clock does not limit the training."""
    warnings: tuple[str, ...] = ()
    learners: tuple["Plan", ...] = ()
    """A plan for each added learner."""
    number: int = 0
    """0 for the plan of a whole training, and n for the plan of its n-th added learner."""

    def find_backbone(self) -> Source:
        backbone = self.config.backbone
        assert backbone.name
        if self.config.start_from:
            return Source(self.network.architecture, None)
        # Any warning about the backbone was already shown when the backbone was chosen.
        with muted():
            return locate(backbone.name, backbone.pretrained, backbone.by_blocks)

    def find_start(self) -> Network | None:
        """Load the model that `--start-from` names, or return None if the training starts from no earlier model."""
        if not self.config.start_from:
            return None
        start = load_network(model_folder(Path(self.config.start_from)))
        if not self.number:
            return start
        return start.learners[sum(map(bool, start.description.learner_weights[1 : self.number]))].network

    def build(self, description: Description | None = None) -> Network:
        """Build the network with the weights that the training starts from."""
        network = build_network(description or self.network, self.find_backbone().weights, self.config.seed)
        if start := self.find_start():
            carry_weights(start, network)
        return network

    def build_baseline(self) -> Network:
        """Build the baseline that the trained model is compared with: the `--start-from` model or the untrained
        backbone."""
        config = self.config
        return self.find_start() or build_untrained(self.find_backbone(), config.backbone, config.views, config.seed)

    def networks(self) -> Networks:
        return Networks(self.build, self.build_baseline)

    def runtime(self) -> Runtime:
        return choose_runtime(self.config.hardware.device, self.config.hardware.precision)


def resolve_length(
    plan: Plan,
    networks: Networks,
    data: DataSummary,
    runtime: Runtime,
    seconds_spent: float,
    evaluates: bool,
    uncached_share: float,
) -> Plan:
    """Complete a plan from `resolve_model` with the training's length and the schedule's options.

    For a timed run, this measures the speed of `networks`. `seconds_spent` is the part of the time budget that is
    already used, and `evaluates` says whether to reserve time for the evaluation. `uncached_share` is the share of the
    images whose frozen features are not cached yet.
    """
    if not plan.config.trains:
        return plan
    # Learners with the same backbone are equally fast, so only one of them is timed.
    by_backbone = {learner.config.backbone.name: learner for learner in plan.learners if plan.config.budget.is_timed}
    speeds = {
        name: measure_speeds(build_network(learner.network, None), runtime, training=True)
        for name, learner in by_backbone.items()
    }
    learner_speeds = [speeds[learner.config.backbone.name] for learner in plan.learners if speeds]
    budget, costs, warnings = choose_budget(
        plan.config, networks, data, runtime, seconds_spent, evaluates, uncached_share, learner_speeds
    )
    learners = plan.learners
    if costs:
        learners = tuple(
            replace(learner, costs=learner_costs(learner.config, data, speed, costs, len(learners) - index))
            for index, (learner, speed) in enumerate(zip(learners, learner_speeds, strict=True))
        )
    assert budget.rounds
    schedule = _with_options(plan.config.schedule, choose_schedule_options(plan.config, budget.rounds))
    config = updated(plan.config, budget=budget, schedule=schedule)
    return replace(plan, config=config, costs=costs, warnings=tuple(warnings), learners=learners)


def resolve_model(request: Config, data: DataSummary, runtime: Runtime, size_rule: ImageSizeRule | None = None) -> Plan:
    """Return a plan with every setting filled in except the training's length and the schedule's options.

    A comparison chooses these separately for each of its trainings. Pass the `size_rule` if one is already in use, so
    that its work is not repeated.
    """
    size_rule = size_rule or ImageSizeRule(request, runtime)
    (name, source), effort = size_rule.backbone, size_rule.effort(data.sizes)
    views = choose_augmentation(request, size_rule.choose(data.sizes).settings, data, effort)
    objective = choose_objective_options(request, len(data.classes), data.label_kind)
    embedding, sizes = choose_embedding(request, objective, len(data.classes))
    learners, dims = _choose_learners(request, data, effort, sizes[0]), list[int]()
    if learners:
        sizes[0], *dims = learner_dims(request, sizes, len(learners))
    if request.start_from:
        earlier = read_description(model_folder(Path(request.start_from)))[1]["sizes"]
        sizes = earlier if (len(earlier), sum(earlier)) == (len(sizes), sum(sizes)) else sizes
    backbone = choose_stages(request, name, size_rule.stages(views), len(sizes), effort.tuned_share)
    config = updated(
        request,
        data=updated(
            request.data,
            **data.label_kind.cell_settings(),
            whole_slides=bool(data.largest_case) or request.data.whole_slides,
        ),
        batch=choose_batch(request, data),
        views=views,
        backbone=backbone,
        embedding=embedding,
        head=choose_head(request, data),
        objective=_with_options(request.objective, objective),
        optimiser=choose_learning_rates(request, backbone),
        budget=updated(request.budget, live_views=effort.live_views),
        hardware=updated(request.hardware, device=str(runtime.device), precision=runtime.precision),
        learners=learners,
    )
    network = Description(
        architecture=source.architecture,
        backbone=backbone,
        views=views,
        head=config.head,
        first_sizes=sizes,
        grows=SCHEDULES[request.schedule["name"]].adds_subspaces,
        emphasises=OBJECTIVES[request.objective["name"]].needs_emphasis(objective),
        classes=data.classes,
        label_kind=data.label_kind,
        cases=config.data.case_kind,
        method=request.method,
    )
    if learners and not size_rule.can_train_learners:
        warn(
            "Added learners need single images and a validation split, which these data lack. Only the first learner "
            "is trained, so the embedding has fewer dimensions."
            + " The new model lacks the added learners of the earlier one, and may be less accurate."
            * bool(request.start_from)
        )
        dims = []
    added = (_learner_plan(config, network, index, dim) for index, dim in enumerate(dims))
    return Plan(config, network, learners=tuple(filter(None, added)))


def _choose_learners(request: Config, data: DataSummary, effort: Effort, dim: int) -> tuple[LearnerSettings, ...]:
    """Return the settings of the added learners, which are those that the user named or that the effort allows."""
    learners = request.learners
    if learners is None:
        learners = (LearnerSettings(backbone=DEFAULT_LEARNER),) * min(effort.learners, most_default_learners(dim))
    return tuple(with_length(learner, request.budget, data.train) for learner in learners)


def _learner_plan(config: Config, first: Description, index: int, dim: int) -> Plan | None:
    """Return the plan of the added learner at this index of `config.learners`, without its costs.

    The result is None for a learner that the `--start-from` model had dropped, if its backbone is not at hand.
    """
    assert config.learners
    name, start = config.learners[index].backbone, config.start_from
    earlier = read_description(model_folder(Path(start)))[0].learners[index : index + 1] if start else ()
    if earlier and earlier[0].description.architecture.name == name:
        if not (earlier[0].weight or is_available(name, f"Learner {index + 2} stays out of the model.")):
            return None
        architecture = earlier[0].description.architecture
    else:
        architecture = locate(name, config.backbone.pretrained).architecture
    if not (earlier and earlier[0].weight and earlier[0].description.architecture.name == architecture.name):
        start = None
    with torch.device("meta"):
        stages = build_stages(architecture, learner_image_size(config, architecture), None)
    own = updated(learner_config(config, index, architecture, stages, dim), start_from=start)
    parts = {"backbone": own.backbone, "views": own.views, "head": own.head}
    return Plan(own, updated(first, architecture=architecture, first_sizes=[dim], **parts), number=index + 1)


def _with_options(part: Table, options: Any) -> Table:
    return {"name": part["name"]} | options.model_dump(mode="json")
