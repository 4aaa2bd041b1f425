"""A classification network, whose last layer before the logits is the embedding."""

from lookalike.planning.methods import single
from lookalike.planning.methods.base import Method

METHOD = Method(
    name="classifier",
    parts={"head": {"name": "average"}, "objective": {"name": "classifier"}, "schedule": {"name": "fixed"}},
    paper={section: values for section, values in single.METHOD.paper.items() if section != "objective"},
)
