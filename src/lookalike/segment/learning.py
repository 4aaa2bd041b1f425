"""From any source of maps to a trained U-Net."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lookalike.console import note, warn
from lookalike.data.cache.images import ImageCache
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.metrics.overlap import THRESHOLDS, dice_by_threshold
from lookalike.models.backbones.stages import Architecture
from lookalike.models.devices import Runtime
from lookalike.models.randomness import reseed
from lookalike.segment.frames import Shape, augmented, frames_of, resized
from lookalike.segment.proxies import MapSource, ValidationMasks, choose_threshold, dice_curve, maps_until, proxy_masks
from lookalike.segment.segmenter import Description, Record, Segmenter
from lookalike.segment.settings import SegmentSettings
from lookalike.segment.simple import SimpleRules
from lookalike.segment.stepping import length_of, train_in_rounds
from lookalike.segment.unet import UNet

_SHARE_FOR_MAPS, _ROUNDS, _FEW_STEPS = 0.35, 4, 150
_ZOOMS, _SHIFT = (0.7, 1.3), 0.3


@dataclass(frozen=True)
class SegmenterTrainer:
    settings: SegmentSettings
    views: ViewSettings
    encoder: Architecture | None
    encoder_weights: Path | None
    images: ImageCache
    labels: np.ndarray
    """The class name of each row."""
    train: np.ndarray
    known: ValidationMasks | None
    """The only masks that learning sees."""
    simple_rules: SimpleRules
    runtime: Runtime

    @property
    def size(self) -> Shape:
        assert self.views.image_size
        return self.views.image_size

    def from_maps(self, source: MapSource, deadline: float) -> Segmenter:
        """Maps, a threshold, proxy masks, and a U-Net trained on those, all by the deadline."""
        settings, curve = self.settings, None
        if (with_object := self._known_objects()) is not None:
            curve = dice_curve(source, with_object, self.images, self.labels)
        if time.monotonic() >= deadline:
            raise LookalikeError(f"{settings.minutes:g} minutes were over before the training began. Raise --minutes.")
        rows = reseed(settings.seed, "proxies").permutation(self.train)
        empty = self.labels[rows] == settings.background_class
        maps_deadline = time.monotonic() + _SHARE_FOR_MAPS * (deadline - time.monotonic())
        maps = maps_until(maps_deadline, source, rows[~empty], self.images, self.labels)
        threshold, chosen_by = choose_threshold(settings, curve, maps)
        if not (maps > threshold).any():
            raise LookalikeError(
                f"No map passes the threshold {threshold:.2f}, so there is nothing to learn. Lower --threshold, or "
                "train the run on larger images."
            )
        # The background class keeps its share, however many maps there was time for.
        blank = rows[empty][: int(np.ceil(empty.sum() * len(maps) / (~empty).sum()))]
        rows = np.concatenate([rows[~empty][: len(maps)], blank])
        maps = torch.cat([maps, maps.new_zeros(len(blank), *maps.shape[1:])])
        note(
            f"Proxy masks for {len(rows):,} of {len(self.train):,} training images, at a threshold of {threshold:.2f}."
        )

        record = Record(
            masks_seen=len(self.known.rows) if self.known else 0,
            proxies=len(rows),
            steps=0,
            threshold=threshold,
            chosen_by=chosen_by,
            curve=None if curve is None else curve.tolist(),
        )
        return self.from_targets(
            rows,
            lambda picks: proxy_masks(resized(maps[picks], self.size), threshold, settings.uncertain),
            record,
            deadline,
        )

    def from_targets(
        self, rows: np.ndarray, targets_of: Callable[[np.ndarray], Tensor], record: Record, deadline: float
    ) -> Segmenter:
        """`targets_of` takes positions in `rows`, and gives masks (B, H, W) from 0 to 1."""
        settings, device = self.settings, self.runtime.device
        reseed(settings.seed, "U-Net")
        unet = UNet(self.encoder, settings.width, self.size, self.encoder_weights).to(device)

        def loss_of(rng: np.random.Generator) -> Tensor:
            picks = rng.choice(len(rows), settings.batch, replace=len(rows) < settings.batch)
            pixels = frames_of([self.images[row] for row in rows[picks]], self.size).to(device)
            zooms = torch.empty(len(picks)).uniform_(*_ZOOMS)
            pixels, targets = augmented(pixels, targets_of(picks).to(device), zooms, _SHIFT, self.views)
            with self.runtime.autocast():
                logits = unet(pixels)
            return binary_cross_entropy_with_logits(logits, targets)  # ADSL's eq. 5

        description = Description(
            settings=settings, encoder=self.encoder, views=self.views, record=record, simple_rules=self.simple_rules
        )
        best, length = None, length_of(settings, len(rows), deadline)
        pretrained = unet.down if self.encoder_weights else None
        for steps in train_in_rounds(
            unet, pretrained, loss_of, settings, length, "U-Net", _ROUNDS if self.known else 1
        ):
            candidate = self._validated(Segmenter(description, unet), steps)
            score = candidate.description.record.validation_dice or 0
            if best is None or score >= best[0]:
                best = score, candidate
        if steps < min(length.steps, _FEW_STEPS):
            warn(f"There was time for only {steps} steps, so the masks may be poor. Raise --minutes.")
        assert best
        return best[1]

    def _validated(self, segmenter: Segmenter, steps: int) -> Segmenter:
        """A copy, with its validation Dice and the threshold for its output if there are masks."""
        description = segmenter.description.model_copy(deep=True)
        description.record.steps = steps
        if self.known:
            with self.runtime.autocast():
                curves = [
                    curve
                    for _, batch, truths in self.known.images(self.images)
                    for curve in map(dice_by_threshold, segmenter.probabilities(batch), truths)
                ]
            curve = np.mean(curves, axis=0)
            index = np.searchsorted(THRESHOLDS, 0.5) if self.settings.recipe == "paper" else curve.argmax()
            description.record.output_threshold = float(THRESHOLDS[index])
            description.record.validation_dice = float(curve[index])
            note(f"Step {steps:,}: validation Dice {100 * curve[index]:.1f} at a threshold of {THRESHOLDS[index]:.2f}.")
        return Segmenter(description, copy.deepcopy(segmenter.unet))

    def _known_objects(self) -> ValidationMasks | None:
        """The background class is never given a map, so it has no say in the maps' threshold."""
        pairs = zip(self.known.rows, self.known.truths, strict=True) if self.known else ()
        kept = [(row, truth) for row, truth in pairs if self.labels[row] != self.settings.background_class]
        return ValidationMasks([row for row, _ in kept], [truth for _, truth in kept]) if kept else None
