"""The options of objectives and schedules that depend on the data or on the length of the training."""

from typing import Any

from lookalike.data.labels import LabelKind
from lookalike.objectives import OBJECTIVES
from lookalike.objectives.losses import LOSSES, TripletBasedLoss
from lookalike.objectives.metric import LossOptions
from lookalike.objectives.mined_loss import build_own_loss
from lookalike.planning.config import Config
from lookalike.schedules import SCHEDULES
from lookalike.settings import updated


def choose_objective_options(request: Config, class_count: int, kind: LabelKind) -> Any:
    options, name = OBJECTIVES.options(request.objective), request.objective["name"]
    kind.check_objective(name, OBJECTIVES[name].takes_findings)
    options = OBJECTIVES[name].options_for_data(options, class_count, kind)
    if isinstance(options, LossOptions) and str(options.loss.get("name")) in LOSSES:
        loss = build_own_loss(options.loss, class_count)
        miner = options.miner or ({"name": "distance-weighted"} if isinstance(loss, TripletBasedLoss) else None)
        options = updated(options, loss=options.loss | loss.options.model_dump(), miner=miner)
    return options


def choose_schedule_options(request: Config, rounds: int) -> Any:
    return SCHEDULES[request.schedule["name"]].options_for_length(SCHEDULES.options(request.schedule), rounds)
