"""How many pixels the network sees."""

import math
from functools import cached_property

import numpy as np

from lookalike.console import note
from lookalike.data.views import Views, fitting_size, round_size
from lookalike.models.backbones.portable import Source
from lookalike.models.building import build_untrained
from lookalike.models.devices import Runtime
from lookalike.planning.config import Config
from lookalike.planning.rules.backbone import choose_backbone
from lookalike.planning.speed import measure_speeds
from lookalike.settings import updated

# The side of a square of equal area → the share of the time that one pass over all images may take at that size.
_SIDES_ON_A_CPU, _SIDES_ON_A_GPU = {144: 0.5, 128: 0.5, 112: 0.6, 84: math.inf}, {224: 0.5, 144: math.inf}
# On new classes pixels bring more than steps do.
_SIDES_FOR_UNSEEN_CLASSES = {224: 0.7, 196: 0.7, 168: 0.7, 144: 0.7, 112: 0.7, 84: math.inf}


class ImageSizeRule:
    """It can be asked early, with a guess at the images' sizes. It finds the backbone and measures its speed once."""

    def __init__(self, request: Config, runtime: Runtime) -> None:
        self._request, self._runtime = request, runtime
        self._seconds_per_image: float | None = None

    @cached_property
    def backbone(self) -> tuple[str, Source]:
        return choose_backbone(self._request)

    @cached_property
    def asked(self) -> Views | None:
        """The views, if the request has an image size."""
        views, architecture = self._request.views, self.backbone[1].architecture
        if not views.image_size:
            return None
        # Only a patch layer cuts off what is left over; a convolution pads.
        size = round_size(views.image_size, architecture.multiple) if architecture.cuts_patches else views.image_size
        if size != views.image_size:
            note(f"Using {size[0]}×{size[1]} pixels, since patches are {architecture.multiple} wide.")
        return Views(updated(views, image_size=size))

    def choose(self, sizes: np.ndarray) -> Views:
        """With the largest size at which one pass over images of these `sizes` leaves most of the time for training."""
        if self.asked:
            return self.asked
        request, architecture = self._request, self.backbone[1].architecture
        views, budget, multiple = request.views, request.budget, architecture.multiple
        shapes, sides = sizes.tolist(), _SIDES_ON_A_CPU if self._runtime.device.type == "cpu" else _SIDES_ON_A_GPU
        if budget.is_timed and request.data.unseen_classes:
            sides = _SIDES_FOR_UNSEEN_CLASSES
        largest = updated(views, image_size=fitting_size(shapes, max(sides), multiple))
        if not (budget.is_timed and budget.minutes):
            return Views(largest)
        if self._seconds_per_image is None:
            # Another shape has about the same area, and so the same speed. In float32, as the evaluation's pass is.
            network = build_untrained(Source(architecture, None), request.backbone, largest)
            speeds = measure_speeds(network, self._runtime.exact())
            self._seconds_per_image = speeds.frozen + speeds.trainable
        share = len(shapes) * self._seconds_per_image / (60 * budget.minutes)
        side = next(side for side, allowed in sides.items() if share * (side / max(sides)) ** 2 <= allowed)
        return Views(updated(views, image_size=fitting_size(shapes, side, multiple)))
