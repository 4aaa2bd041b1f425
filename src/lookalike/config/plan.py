"""Resolving a request, a summary of the data and the hardware into one plan, which nothing later edits."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lookalike.config.backbone import choose_learning_rates, choose_stages
from lookalike.config.budget import Costs, choose_batch, choose_budget
from lookalike.config.effort import ImageSizeRule
from lookalike.config.rules import (
    DataSummary,
    choose_augmentation,
    choose_embedding,
    choose_objective_options,
    choose_schedule_options,
)
from lookalike.config.settings import Config
from lookalike.console import muted
from lookalike.inference.description import Description
from lookalike.networks.backbones.sources import Source, locate
from lookalike.networks.building import Networks, build_network, build_untrained, carry_weights
from lookalike.networks.devices import Runtime, choose_runtime
from lookalike.networks.network import Network
from lookalike.networks.saving import load_network, model_folder, read_description
from lookalike.objectives import OBJECTIVES
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table, updated


@dataclass(frozen=True)
class Plan:
    """It holds no file or device, so that every rank can follow the same one."""

    config: Config
    """What `config.toml` records. Resolved again, it gives the same plan."""
    network: Description
    costs: Costs | None = None
    """Those of a timed run."""
    warnings: tuple[str, ...] = ()

    def find_backbone(self) -> Source:
        backbone = self.config.backbone
        assert backbone.name
        if self.config.start_from:
            return Source(self.network.architecture, None)
        with muted():  # What there is to say was said when it was chosen.
            return locate(backbone.name, backbone.pretrained, backbone.by_blocks)

    def find_start(self) -> Network | None:
        """The model that the training goes on from."""
        return load_network(model_folder(Path(self.config.start_from))) if self.config.start_from else None

    def build(self, description: Description | None = None) -> Network:
        """With the weights that the training starts from."""
        network = build_network(description or self.network, self.find_backbone().weights, self.config.seed)
        if start := self.find_start():
            carry_weights(start, network)
        return network

    def build_baseline(self) -> Network:
        """What the training starts from, as a model of its own."""
        config = self.config
        return self.find_start() or build_untrained(self.find_backbone(), config.backbone, config.views, config.seed)

    def networks(self) -> Networks:
        return Networks(self.build, self.build_baseline)

    def runtime(self) -> Runtime:
        return choose_runtime(self.config.hardware.device, self.config.hardware.precision)


def resolve(request: Config, data: DataSummary, runtime: Runtime) -> Plan:
    """The whole plan of a training that starts now, with a cold cache."""
    plan = resolve_model(request, data, runtime)
    return resolve_length(plan, plan.networks(), data, runtime)


def resolve_length(
    plan: Plan,
    networks: Networks,
    data: DataSummary,
    runtime: Runtime,
    seconds_spent: float = 0,
    evaluates: bool = False,
    uncached_share: float = 1,
) -> Plan:
    """Add the budget and the schedule to a plan from `resolve_model`. A timed run measures the speed of `networks`.

    `seconds_spent` of the command's minutes are gone, and if it `evaluates`, time is left for that. `uncached_share`
    is the part of the images whose frozen features are still to be computed.
    """
    if not plan.config.trains:
        return plan
    budget, costs, warnings = choose_budget(
        plan.config, networks, data, runtime, seconds_spent, evaluates, uncached_share
    )
    assert budget.rounds
    schedule = _with_options(plan.config.schedule, choose_schedule_options(plan.config, budget.rounds))
    config = updated(plan.config, budget=budget, schedule=schedule)
    return replace(plan, config=config, costs=costs, warnings=tuple(warnings))


def resolve_model(request: Config, data: DataSummary, runtime: Runtime, size_rule: ImageSizeRule | None = None) -> Plan:
    """All but the length and the schedule, which a comparison leaves to its cells. Pass a `size_rule` once asked."""
    size_rule = size_rule or ImageSizeRule(request, runtime)
    (name, source), effort = size_rule.backbone, size_rule.effort(len(data.sizes))
    views = choose_augmentation(request, size_rule.choose(data.sizes).settings, data, effort)
    objective = choose_objective_options(request, len(data.classes), data.label_kind)
    embedding, sizes = choose_embedding(request, objective, len(data.classes))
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
        objective=_with_options(request.objective, objective),
        optimiser=choose_learning_rates(request, backbone),
        budget=updated(request.budget, live_views=effort.live_views),
        hardware=updated(request.hardware, device=str(runtime.device), precision=runtime.precision),
    )
    network = Description(
        architecture=source.architecture,
        backbone=backbone,
        views=views,
        head=request.head,
        first_sizes=sizes,
        grows=SCHEDULES[request.schedule["name"]].adds_subspaces,
        emphasises=OBJECTIVES[request.objective["name"]].needs_emphasis(objective),
        classes=data.classes,
        label_kind=data.label_kind,
        cases=config.data.case_kind,
        method=request.method,
    )
    return Plan(config, network)


def _with_options(part: Table, options: Any) -> Table:
    return {"name": part["name"]} | options.model_dump(mode="json")
