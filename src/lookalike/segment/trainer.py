"""Train a U-Net on proxy masks that are made from any source of maps."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lookalike.cache.images import ImageCache
from lookalike.config.segmenter import SHARE_OF_THE_TIME_FOR_MAPS, SegmentSettings
from lookalike.console import note, warn
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError, counted
from lookalike.inference.description import Architecture
from lookalike.metrics.overlap import THRESHOLDS, dice_by_threshold
from lookalike.networks.devices import Runtime, seeded
from lookalike.segment.prediction import Description, Record
from lookalike.segment.proxies import MapSource, TrueMasks, choose_threshold, dice_curve, maps_until, proxy_masks
from lookalike.segment.segmenter import Segmenter
from lookalike.segment.simple import SimpleRules
from lookalike.segment.unet import Shape, UNet, augmented, frames_of, resized
from lookalike.settings import updated
from lookalike.training.checkpoint import Checkpoints
from lookalike.training.loop import best_round, steps_of_best
from lookalike.training.supervised import SupervisedLoop

_FEW_STEPS = 150
_ZOOMS, _SHIFT = (0.7, 1.3), 0.3


@dataclass(frozen=True)
class Proxies:
    """The maps of the training images, with the record of the threshold that turns them into proxy masks."""

    rows: np.ndarray
    maps: Tensor
    """One map for each of `rows`, as float16 (N, h, w)."""
    record: Record


@dataclass(frozen=True)
class SegmenterTrainer:
    settings: SegmentSettings
    views: ViewSettings
    encoder: Architecture | None
    encoder_weights: Path | None
    images: ImageCache
    labels: np.ndarray
    """The class name of each image in the data set."""
    train: np.ndarray
    """The data set rows of the labelled training images."""
    true_masks: TrueMasks | None
    """The true masks of validation images, if any were given. Training sees no other true masks."""
    simple_rules: SimpleRules
    runtime: Runtime

    @property
    def size(self) -> Shape:
        assert self.views.image_size
        return self.views.image_size

    def proxies(self, source: MapSource, deadline: float) -> Proxies:
        """Compute the training images' maps and choose their threshold, in a part of the time until the deadline."""
        settings, curve = self.settings, None
        if (with_object := self._masks_with_objects()) is not None:
            curve = dice_curve(source, with_object, self.images, self.labels)
        if time.monotonic() >= deadline:
            raise LookalikeError(
                f"The time limit of {settings.minutes:g} minutes ran out before the U-Net's training began. Raise "
                "--minutes."
            )
        with seeded(settings.seed, "proxies") as rng:
            rows = rng.permutation(self.train)
        empty = self.labels[rows] == settings.background_class
        maps_deadline = time.monotonic() + SHARE_OF_THE_TIME_FOR_MAPS * (deadline - time.monotonic())
        maps = maps_until(maps_deadline, source, rows[~empty], self.images, self.labels)
        threshold, chosen_by = choose_threshold(settings, curve, maps)
        if not (maps > threshold).any():
            raise LookalikeError(
                f"No attention map exceeds the threshold {threshold:.2f}, so all proxy masks are empty and the "
                "U-Net has nothing to learn. Lower --threshold, or train the run on larger images."
            )
        # Images of the background class get empty maps. Add only so many that the class keeps its share of the images
        # when there was no time to compute all other maps.
        blank = rows[empty][: int(np.ceil(empty.sum() * len(maps) / (~empty).sum()))]
        rows = np.concatenate([rows[~empty][: len(maps)], blank])
        maps = torch.cat([maps, maps.new_zeros(len(blank), *maps.shape[1:])])
        note(
            f"Made proxy masks for {len(rows):,} of {len(self.train):,} training images, by cutting their attention "
            f"maps at a threshold of {threshold:.2f}."
        )

        record = Record(
            masks_seen=len(self.true_masks.rows) if self.true_masks else 0,
            proxies=len(rows),
            steps=0,
            threshold=threshold,
            chosen_by=chosen_by,
            curve=None if curve is None else curve.tolist(),
        )
        return Proxies(rows, maps, record)

    def from_proxies(
        self,
        proxies: Proxies,
        deadline: float,
        checkpoints: Checkpoints | None = None,
        state: dict[str, Any] | None = None,
    ) -> Segmenter:
        def targets_of(picks: np.ndarray) -> Tensor:
            maps = resized(proxies.maps[picks], self.size)
            return proxy_masks(maps, proxies.record.threshold, self.settings.uncertain)

        return self.from_targets(proxies.rows, targets_of, proxies.record, deadline, checkpoints, state)

    def from_targets(
        self,
        rows: np.ndarray,
        targets_of: Callable[[np.ndarray], Tensor],
        record: Record,
        deadline: float,
        checkpoints: Checkpoints | None = None,
        state: dict[str, Any] | None = None,
    ) -> Segmenter:
        """Train a U-Net on the images in `rows`, and return it as a segmenter.

        `targets_of` takes positions in `rows` and returns their target masks (B, H, W), with values from 0 to 1.
        `state` is the training state from a checkpoint, if the training is resumed.
        """
        settings, device = self.settings, self.runtime.device
        with seeded(settings.seed, "U-Net"):
            unet = UNet(self.encoder, settings.width, self.size, self.encoder_weights).to(device)
        description = Description(
            settings=settings, encoder=self.encoder, views=self.views, record=record, simple_rules=self.simple_rules
        )

        def loss_of(model: UNet, rng: np.random.Generator) -> Tensor:
            picks = rng.choice(len(rows), settings.batch, replace=len(rows) < settings.batch)
            pixels = frames_of([self.images[row] for row in rows[picks]], self.size).to(device)
            zooms = torch.empty(len(picks)).uniform_(*_ZOOMS)
            pixels, targets = augmented(pixels, targets_of(picks).to(device), zooms, _SHIFT, self.views)
            with self.runtime.autocast():
                logits = model(pixels)
            return binary_cross_entropy_with_logits(logits, targets)  # Equation 5 of the ADSL paper.

        validate = partial(self._validate, Segmenter(description, unet)) if self.true_masks else None
        pretrained = unet.down if self.encoder_weights else None
        loop = SupervisedLoop("U-Net", unet, pretrained, loss_of, settings, len(rows), self.runtime, validate)
        if state:
            loop.load_state_dict(state)
        loop.run("U-Net", loop.deadline(deadline), checkpoints)
        if loop.steps_done < min(loop.budget.steps or 0, _FEW_STEPS):
            warn(
                f"There was time for only {counted(loop.steps_done, 'training step')} of the U-Net, so the masks may "
                "be poor. Raise --minutes."
            )
        record = updated(record, steps=steps_of_best(loop.history))
        if best := loop.history[best_round(loop.history)].metrics:
            record = updated(record, validation_dice=best["score"], output_threshold=best["threshold"])
        return Segmenter(updated(description, record=record), unet)

    def _validate(self, segmenter: Segmenter, steps: int) -> dict[str, float]:
        """Return the mean Dice on the validation masks, and the threshold on the U-Net's output that gives it."""
        assert self.true_masks
        segmenter.unet.eval()
        with self.runtime.autocast():
            curves = [
                curve
                for _, batch, truths in self.true_masks.images(self.images)
                for curve in map(dice_by_threshold, segmenter.probabilities(batch), truths)
            ]
        curve = np.mean(curves, axis=0)
        index = np.searchsorted(THRESHOLDS, 0.5) if self.settings.recipe == "paper" else curve.argmax()
        note(f"Step {steps:,}: validation Dice {100 * curve[index]:.1f} at a threshold of {THRESHOLDS[index]:.2f}.")
        return {"score": float(curve[index]), "threshold": float(THRESHOLDS[index])}

    def _masks_with_objects(self) -> TrueMasks | None:
        """Return the validation masks outside the background class, or None if there are none.

        Images of the background class never get a map, so they must not influence the maps' threshold.
        """
        pairs = zip(self.true_masks.rows, self.true_masks.truths, strict=True) if self.true_masks else ()
        kept = [(row, truth) for row, truth in pairs if self.labels[row] != self.settings.background_class]
        return TrueMasks([row for row, _ in kept], [truth for _, truth in kept]) if kept else None
