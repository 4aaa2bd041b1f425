"""How many pixels the network sees."""

import math

import numpy as np

from lookalike.console import note
from lookalike.data.views import ViewSettings, fitting_size, round_size
from lookalike.models.backbones.portable import Source
from lookalike.models.backbones.stages import Architecture
from lookalike.models.building import build_untrained
from lookalike.models.devices import Runtime
from lookalike.planning.config import Config
from lookalike.planning.speed import measure_speeds
from lookalike.settings import updated

# The side of a square of equal area → the share of the time that one pass over all images may take at that size.
_SIDES_ON_A_CPU, _SIDES_ON_A_GPU = {144: 0.5, 128: 0.5, 112: 0.6, 84: math.inf}, {224: 0.5, 144: math.inf}
# On new classes pixels bring more than steps do.
_SIDES_FOR_UNSEEN_CLASSES = {224: 0.7, 196: 0.7, 168: 0.7, 144: 0.7, 112: 0.7, 84: math.inf}


def choose_views(request: Config, architecture: Architecture, sizes: np.ndarray, runtime: Runtime) -> ViewSettings:
    """With the largest size at which one pass over images of these `sizes` leaves most of the time for training."""
    views, budget, multiple = request.views, request.budget, architecture.multiple
    if views.image_size:
        # Only a patch layer cuts off what is left over; a convolution pads.
        size = round_size(views.image_size, multiple) if architecture.cuts_patches else views.image_size
        if size != views.image_size:
            note(f"Using {size[0]}×{size[1]} pixels, since patches are {multiple} wide.")
        return updated(views, image_size=size)

    shapes, sides = sizes.tolist(), _SIDES_ON_A_CPU if runtime.device.type == "cpu" else _SIDES_ON_A_GPU
    if budget.is_timed and request.data.unseen_classes:
        sides = _SIDES_FOR_UNSEEN_CLASSES
    largest = updated(views, image_size=fitting_size(shapes, max(sides), multiple))
    if not (budget.is_timed and budget.minutes):
        return largest
    # In float32, as the evaluation's pass will be.
    speeds = measure_speeds(build_untrained(Source(architecture, None), request.backbone, largest), runtime.exact())
    share = len(shapes) * (speeds.frozen + speeds.trainable) / (60 * budget.minutes)
    side = next(side for side, allowed in sides.items() if share * (side / max(sides)) ** 2 <= allowed)
    return updated(views, image_size=fitting_size(shapes, side, multiple))
