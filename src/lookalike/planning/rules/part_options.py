"""The options of objectives and schedules that depend on the data or on the length of the training."""

import math
from typing import Any

from lookalike.data.labels import LabelKind
from lookalike.errors import LookalikeError
from lookalike.objectives import OBJECTIVES
from lookalike.objectives.diva import DivaObjective
from lookalike.objectives.losses import LOSSES, TripletBasedLoss
from lookalike.objectives.metric import LossOptions
from lookalike.objectives.mined_loss import build_own_loss
from lookalike.objectives.proxy import ProxyObjective
from lookalike.planning.config import Config
from lookalike.schedules import SCHEDULES
from lookalike.schedules.clustered import ClusteredSchedule
from lookalike.schedules.dynamic import DynamicSchedule
from lookalike.settings import updated

_CLUSTERINGS = 3
# ADSL waits for 10 of its 300 epochs.
_PATIENCE_SHARE = 10 / 300


def choose_objective_options(request: Config, class_count: int, kind: LabelKind) -> Any:
    options, name = OBJECTIVES.options(request.objective), request.objective["name"]
    if kind.findings and not OBJECTIVES[name].takes_findings:
        raise LookalikeError(f"The objective {name} takes one class for each image, and these have several findings.")
    if kind.findings and isinstance(options, ProxyObjective.Options):
        options = updated(options, emphasis=0)  # It would put one finding before an image's others.
    if isinstance(options, DivaObjective.Options) and not options.tasks:
        shared = ["shared"] if class_count >= 3 else []
        options = updated(options, tasks=["discriminative", *shared, "intra", "dance"])
    if isinstance(options, LossOptions) and str(options.loss.get("name")) in LOSSES:
        loss = build_own_loss(options.loss, class_count)
        miner = options.miner or ({"name": "distance-weighted"} if isinstance(loss, TripletBasedLoss) else None)
        options = updated(options, loss=options.loss | loss.options.model_dump(), miner=miner)
    return options


def choose_schedule_options(request: Config, rounds: int) -> Any:
    options = SCHEDULES.options(request.schedule)
    if isinstance(options, ClusteredSchedule.Options) and not options.recluster_rounds:
        options = updated(options, recluster_rounds=max(2, math.ceil(options.learner_rounds(rounds) / _CLUSTERINGS)))
    if isinstance(options, DynamicSchedule.Options) and not options.patience:
        options = updated(options, patience=max(2, round(rounds * _PATIENCE_SHARE)))
    return options
