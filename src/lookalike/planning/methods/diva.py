"""Diverse visual feature aggregation: four tasks, each with a subspace."""

from lookalike.planning.methods.base import DEFAULT_LOSS, Method

METHOD = Method(
    name="diva",
    parts={"head": {"name": "average"}, "objective": {"name": "diva"}, "schedule": {"name": "fixed"}},
    default={"objective": {"loss": DEFAULT_LOSS, "queue_batches": 15}},
    paper={
        "views": {"vertical_flip": False},
        "embedding": {"dim": 512},
        "objective": {
            "loss": {"name": "margin", "learn_boundary": True},
            "loss_rate": 5e-4,
            "decorrelation": 1500,
            "temperature": 0.01,
            "dance_weights": "sum-to-1",
        },
        # The same 112 images as published, but a true intra-class triplet needs more than two of a class.
        "batch": {"classes": 28, "per_class": 4},
        "optimiser": {"weight_decay": 4e-4, "drop_at": 55 / 350, "drop_factor": 0.2},
        "budget": {"epochs": 350},
    },
)
