"""Each method is a head, an objective and a schedule, with a default recipe and its paper's."""

from lookalike.planning.methods import a_grouping, adsl, auto, classifier, dcml, diva, dsl, single, untrained
from lookalike.planning.methods.base import Method

METHODS: dict[str, Method] = {
    module.METHOD.name: module.METHOD for module in (single, classifier, dcml, dsl, adsl, a_grouping, diva, auto)
}
"""Those that train."""
ALL_METHODS = METHODS | {untrained.METHOD.name: untrained.METHOD}
DEFAULT_METHODS = {"default": "auto", "paper": "adsl"}
"""By recipe."""
