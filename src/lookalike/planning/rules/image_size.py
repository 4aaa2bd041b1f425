"""How many pixels the network sees."""

from functools import cached_property

import numpy as np
import torch

from lookalike.console import note
from lookalike.data.views import Views, ViewSettings, fitting_size, round_size
from lookalike.inference.description import BackboneSettings
from lookalike.models.backbones.building import build_stages
from lookalike.models.backbones.portable import Source
from lookalike.models.backbones.stages import Stages
from lookalike.models.building import fallback_of
from lookalike.models.devices import Runtime
from lookalike.models.randomness import seeded
from lookalike.planning.config import Config
from lookalike.planning.rules.backbone import choose_backbone, used_stages
from lookalike.planning.rules.effort import UNTIMED_ON_A_CPU, UNTIMED_ON_A_GPU, Effort, Operations, choose_effort
from lookalike.planning.speed import operations_by_layer
from lookalike.settings import updated

_LEAST_SIDE_IN_A_CASE = 56


class ImageSizeRule:
    """It can be asked early, with a guess at the images' sizes. It finds the backbone and counts its work once."""

    def __init__(self, request: Config, runtime: Runtime, grows: bool = True) -> None:
        """Unless it `grows`, more time never tunes more than one stage."""
        self._request, self._runtime, self._grows = request, runtime, grows
        self._unlabelled, self.has_cases = 0, False

    def expect(self, unlabelled: int, has_few_labels: bool) -> None:
        """Images that only the gallery gets cost time too, and a few labels cannot tune much."""
        self._unlabelled, self._grows = unlabelled, self._grows and not has_few_labels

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

    def effort(self, images: int) -> Effort:
        request = self._request
        if not request.budget.is_timed:
            return self._untimed.as_asked(request)
        effort = choose_effort(request, self._operations, images + self._unlabelled, self._runtime, self._grows)
        return effort.as_asked(request)

    def choose(self, sizes: np.ndarray) -> Views:
        """For images of these widths and heights (N, 2)."""
        if self.asked:
            return self.asked
        side = self.effort(len(sizes)).side
        if self.has_cases:  # Their many small images would take the whole time if they were enlarged.
            side = min(side, max(_LEAST_SIDE_IN_A_CASE, int(np.median(np.sqrt(sizes.prod(axis=1))))))
        return self._views(sizes.tolist(), side)

    def stages(self, views: ViewSettings) -> Stages:
        """The backbone without its weights, which shows how many stages it has and of what kind they are."""
        if self._request.budget.is_timed:
            return self._counted_stages
        assert views.image_size
        with torch.device("meta"):
            return build_stages(self.backbone[1].architecture, views.image_size, None)

    @cached_property
    def _counted_views(self) -> Views:
        """Operations are counted at this one size, since they grow about as the area does."""
        return self.asked or self._views([(1, 1)], self._untimed.side)

    @cached_property
    def _counted_stages(self) -> Stages:
        size = self._counted_views.height, self._counted_views.width
        with seeded(0, "backbone"):
            return build_stages(self.backbone[1].architecture, size, None)

    @property
    def _untimed(self) -> Effort:
        return UNTIMED_ON_A_CPU if self._runtime.device.type == "cpu" else UNTIMED_ON_A_GPU

    @cached_property
    def _operations(self) -> Operations:
        (name, source), views = self.backbone, self._counted_views
        network = fallback_of(self._counted_stages, source, BackboneSettings(), views.settings, [])
        *layers, _ = (count / (views.height * views.width) for count in operations_by_layer(network))
        used = used_stages(self._request, name, len(layers) - 1)
        return Operations(layers, used, network.can_drop_patches)

    def _views(self, shapes: list[tuple[int, int]], side: int) -> Views:
        size = fitting_size(shapes, side, self.backbone[1].architecture.multiple)
        return Views(updated(self._request.views, image_size=size))
