"""The default: the mixture that did best on validation."""

from lookalike.planning.methods import adsl, single
from lookalike.planning.methods.base import DEFAULT_LOSS, Method

METHOD = Method(
    name="auto",
    parts={
        "fall_back": True,
        "head": {"name": "gate"},
        "objective": {"name": "proxy", "loss": DEFAULT_LOSS, "emphasis": 1},
        "schedule": {"name": "fixed"},
    },
    default={"head": adsl.METHOD.default["head"] | {"settles_after": 200}, "embedding": {"appearance": 0.25}},
    # Proxies of the training classes say nothing about new ones.
    unseen={
        "head": {"settles_after": 0},
        "objective": {"name": "metric", "loss": DEFAULT_LOSS},
        "embedding": {"appearance": 0.1},
    },
    paper=single.METHOD.paper,
)
