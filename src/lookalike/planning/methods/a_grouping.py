"""Attentive grouping: each subspace attends through a query of its own."""

from lookalike.planning.methods.base import DEFAULT_LOSS, Method

METHOD = Method(
    name="a-grouping",
    parts={
        "head": {"name": "query"},
        "objective": {"name": "metric"},
        "schedule": {"name": "fixed"},
    },
    # Chosen on validation. The groups start alike, so the paper's weight would rule most of a short run.
    default={"embedding": {"subspaces": 4}, "objective": {"loss": DEFAULT_LOSS, "diversity": 0.002}},
    paper={
        "views": {"vertical_flip": False},
        "embedding": {"dim": 512, "subspaces": 3},
        "head": {"query_decay": 1e-3},
        "objective": {"loss": {"name": "margin", "learn_boundary": True}, "loss_rate": 5e-5, "diversity": 0.02},
        "batch": {"classes": 56, "per_class": 2},
        "optimiser": {"weight_decay": 3e-3, "drop_at": 0.55, "drop_factor": 0.3},
        "budget": {"epochs": 100},
    },
)
