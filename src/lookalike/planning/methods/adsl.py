"""Attention-based dynamic subspace learners."""

from lookalike.planning.methods import dsl
from lookalike.planning.methods.base import Method
from lookalike.settings import merge

METHOD = Method(
    name="adsl",
    parts=merge(dsl.METHOD.parts, {"head": {"name": "gate"}}),
    # The paper's first layer would cost as much as the tuned block.
    default=merge(dsl.METHOD.default, {"head": {"widths": [32, 32], "first_kernel": 1}}),
    paper=dsl.METHOD.paper,
)
