"""Divide and conquer: a fixed number of subspaces, each taught on one cluster."""

from lookalike.planning.methods import dsl
from lookalike.planning.methods.base import DEFAULT_LOSS, Method
from lookalike.settings import merge

METHOD = Method(
    name="dcml",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "clustered"}},
    default={"embedding": {"subspaces": 4}, "objective": {"loss": DEFAULT_LOSS}},
    # As ADSL's paper runs it; `configs/dcml-sop.toml` has the setting of DCML's own.
    paper=merge(dsl.METHOD.paper, {"embedding": {"subspaces": 6}}),
)
