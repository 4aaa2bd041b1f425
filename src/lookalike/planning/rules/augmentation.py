"""Which flips, turns and changes of colour the training views get."""

from lookalike.data.views import ViewSettings
from lookalike.planning.config import Config
from lookalike.planning.data_summary import DataSummary
from lookalike.planning.rules.effort import Effort
from lookalike.settings import updated

_TURN_OF_UPRIGHT_IMAGES, _ANY_TURN, _COLOUR_JITTER = 10, 180, 0.1


def choose_augmentation(request: Config, views: ViewSettings, data: DataSummary, effort: Effort) -> ViewSettings:
    asked = {key: value for key, value in views if value is not None}
    horizontal, vertical = data.flips if request.recipe == "default" else (True, True)
    # Half a turn is both flips at once, which RotNet could not tell apart.
    vertical &= not (request.objective["name"] == "diva" and "rotnet" in (request.objective.get("tasks") or ()))
    has_no_way_up = asked.get("horizontal_flip", horizontal) and asked.get("vertical_flip", vertical)
    turn = _ANY_TURN if has_no_way_up else _TURN_OF_UPRIGHT_IMAGES
    chosen: dict[str, float] = {"horizontal_flip": horizontal, "vertical_flip": vertical}
    chosen |= {"max_turn": turn * effort.live_views, "colour_jitter": _COLOUR_JITTER * effort.live_views}
    return updated(views, **(chosen | asked))
