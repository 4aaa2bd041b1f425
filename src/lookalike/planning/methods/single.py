"""One embedding and one metric loss."""

from lookalike.planning.methods import dsl
from lookalike.planning.methods.base import DEFAULT_LOSS, Method

METHOD = Method(
    name="single",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "fixed"}},
    default={"objective": {"loss": DEFAULT_LOSS}},
    paper={section: values for section, values in dsl.METHOD.paper.items() if section != "schedule"},
)
