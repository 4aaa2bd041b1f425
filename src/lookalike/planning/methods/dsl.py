"""Dynamic subspace learners: ADSL without its attention."""

from lookalike.planning.methods.base import DEFAULT_LOSS, Method

METHOD = Method(
    name="dsl",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "dynamic"}},
    default={
        "objective": {"loss": DEFAULT_LOSS},
        "schedule": {"fine_tune": 0.2},
        # While the rate falls, validation goes on rising and no plateau comes. So it falls only for the fine-tuning.
        "optimiser": {"course": "constant", "drop_at": 0.8, "drop_factor": 0.1},
    },
    paper={
        "backbone": {"stage": -1},
        "head": {"dropout": 0.01},
        "objective": {"loss": {"name": "margin"}},
        "schedule": {"recluster_rounds": 2, "fine_tune": 1 / 6},
        "batch": {"classes": 4, "per_class": 8},
        "optimiser": {"weight_decay": 1e-4},
        "budget": {"epochs": 300},
    },
)
