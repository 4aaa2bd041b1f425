"""Train a U-Net on proxy masks that are made from any source of maps, and on any drawn masks."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lookalike.cache.images import ImageCache
from lookalike.cache.records import evenly_spaced
from lookalike.config.segmenter import SHARE_OF_THE_TIME_FOR_MAPS, SegmentSettings, segmenter_optimiser
from lookalike.console import note, warn
from lookalike.data.cases import CaseKind
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError, counted
from lookalike.inference.description import Architecture
from lookalike.io.structures import Structure
from lookalike.metrics.overlap import THRESHOLDS
from lookalike.networks.devices import Runtime, seeded
from lookalike.segment.batches import Windows, favouring_objects
from lookalike.segment.prediction import Description, Record
from lookalike.segment.prompts import sharpened
from lookalike.segment.proxies import MapSource, choose_threshold, dice_curve, maps_until, proxy_masks, until
from lookalike.segment.sam import Sam
from lookalike.segment.segmenter import Segmenter
from lookalike.segment.simple import SimpleRules
from lookalike.segment.slices import cached_slices
from lookalike.segment.truths import BATCH, TrueMasks
from lookalike.segment.unet import Shape, UNet, augmented, frames_of, per_structure, resized
from lookalike.settings import updated
from lookalike.training.checkpoint import Checkpoints
from lookalike.training.loop import best_round, steps_of_best
from lookalike.training.supervised import SupervisedLoop

_FEW_STEPS = 150
_ZOOMS, _SHIFT = (0.7, 1.3), 0.3
_MOST_SLICES_WITH_MAPS = 32
# With this many drawn images, they fill half of each batch. The more there are, the less the proxy masks can add.
_DRAWN_FOR_HALF_A_BATCH = 30
_WEIGHT_OF_PRESENCE, _SHARE_AT_THE_PEAK = 0.3, 0.002
_SHARE_OF_EMPTY_MASKS, _MOST_OBJECTS_LOST = 0.97, 0.2
_HIGHEST_LEAST_PEAK = 1 - 1e-6  # A peak of exactly 1, which float32 reaches, must always pass.
_FEWEST_PEAKS, _MOST_PEAKS, _MOST_VOLUMES = 5, 200, 30
_PEAKS_TO_RELY_ON = 30
"""A least peak from fewer images without an object lets too many new ones pass, so the threshold must help."""
_SHARE_OF_A_LOST_VOLUME = 0.25
"""A least peak empties a volume's slices one by one. The volume counts as lost once this share of its mask is gone."""
_MASKS_OF_THE_SAMPLE = 64


@dataclass(frozen=True)
class Proxies:
    """The maps of the training images, with the record of the threshold that turns them into proxy masks."""

    numbers: np.ndarray
    """The images' numbers in the image cache."""
    maps: Tensor
    """The maps of each image, as float16 (N, K, h, w)."""
    record: Record


@dataclass(frozen=True)
class SegmenterTrainer:
    settings: SegmentSettings
    views: ViewSettings
    encoder: Architecture | None
    encoder_weights: Path | None
    images: ImageCache
    labels: np.ndarray
    """The class name of each case in the data set."""
    train: np.ndarray
    """The data set rows of the cases that get proxy masks."""
    true_masks: TrueMasks | None
    """The true masks that choose the thresholds and the checkpoint, if there are any. They are not trained on."""
    simple_rules: SimpleRules
    runtime: Runtime
    drawn: TrueMasks = field(default_factory=TrueMasks)
    """The true masks that the U-Net is trained on."""
    structures: tuple[Structure, ...] = ()
    cases: CaseKind = field(default_factory=CaseKind)
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The rows of the cases that are not trained on, and whose labels may choose the peak that a mask needs."""

    @property
    def size(self) -> Shape:
        assert self.views.image_size
        return self.views.image_size

    def slices_of(self, row: int, most: int = _MOST_SLICES_WITH_MAPS) -> np.ndarray:
        """Return the image numbers of a case's only image, or of up to `most` evenly spaced slices."""
        return evenly_spaced(np.array([*cached_slices(self.images, row, self.settings.sequence).values()], int), most)

    def batches_of(self, rows: np.ndarray, most_slices: int = _MOST_SLICES_WITH_MAPS) -> list[np.ndarray]:
        """Return the image numbers of these cases in batches for a source of maps, which takes one volume at a time."""
        if self.images.has_cases:
            return [numbers for row in rows.tolist() if len(numbers := self.slices_of(row, most_slices))]
        return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]

    def proxies(self, source: MapSource | None, deadline: float, probe_threshold: float | None = None) -> Proxies:
        """Compute the training images' maps and choose their threshold, in a part of the time until the deadline.

        Without a source, only the background class gets proxy masks. `probe_threshold` is used unless the settings or
        the validation masks give a threshold.
        """
        settings, curve = self.settings, None
        if source and (with_object := self._masks_with_objects()):
            curve = dice_curve(source, with_object, self.images, self.labels)
        if time.monotonic() >= deadline:
            raise LookalikeError(
                f"The time limit of {settings.minutes:g} minutes ran out before the U-Net's training began. Raise "
                "--minutes."
            )
        with seeded(settings.seed, "proxies") as rng:
            rows = rng.permutation(self.train)
        empty = self.labels[rows] == settings.background_class
        batches, maps = self.batches_of(rows[~empty]), torch.zeros(0, len(self.structures) or 1, 1, 1).half()
        if source and batches:
            maps_deadline = time.monotonic() + SHARE_OF_THE_TIME_FOR_MAPS * (deadline - time.monotonic())
            maps = maps_until(maps_deadline, source, batches, self.images, self.labels)
        threshold, chosen_by = choose_threshold(settings, curve, maps, probe_threshold, bool(self.drawn))
        if not self.drawn and not (maps > threshold).any():
            raise LookalikeError(
                f"No attention map exceeds the threshold {threshold:.2f}, so all proxy masks are empty and the "
                "U-Net has nothing to learn. Lower --threshold, or train the run on larger images."
            )
        # Images of the background class get empty maps. Add only so many that the class keeps its share of the images
        # when there was no time to compute all other maps.
        numbers, blank = (np.concatenate([np.zeros(0, int), *part]) for part in (batches, self.batches_of(rows[empty])))
        blank = blank[: int(np.ceil(len(blank) * (len(maps) + len(self.drawn)) / (len(numbers) + len(self.drawn))))]
        numbers = np.concatenate([numbers[: len(maps)], blank])
        if len(maps):
            note(
                f"Made proxy masks for {counted(len(numbers), 'training image')}, by cutting their maps at a "
                f"threshold of {threshold:.2f}."
            )

        record = Record(
            masks_seen=len(self.true_masks.cases) if self.true_masks else 0,
            masks_learned_from=len(self.drawn.cases),
            proxies=len(numbers),
            steps=0,
            threshold=threshold,
            chosen_by=chosen_by,
            curve=None if curve is None else curve.tolist(),
        )
        return Proxies(numbers, torch.cat([maps, maps.new_zeros(len(blank), *maps.shape[1:])]), record)

    def sharpened(self, proxies: Proxies, deadline: float) -> Proxies:
        """Let SAM sharpen as many of the proxy masks as it can in a part of the time until the deadline."""
        threshold, maps = proxies.record.threshold, proxies.maps.clone()
        if not len(places := (maps.flatten(1).amax(dim=1) > threshold).nonzero().numpy()):
            return proxies
        sam, count = Sam(str(self.runtime.device)), 0
        stop = time.monotonic() + SHARE_OF_THE_TIME_FOR_MAPS * (deadline - time.monotonic())
        for (place,) in until(stop, "Sharpening", list(places)):
            image = self.images.image(int(proxies.numbers[place]))
            maps[place], count = (
                torch.from_numpy(sharpened(sam, image, maps[place].float().numpy(), threshold)),
                count + 1,
            )
        note(f"SAM sharpened {count:,} of {counted(len(places), 'proxy mask')}.")
        return Proxies(proxies.numbers, maps, updated(proxies.record, sharpened=count))

    def from_proxies(
        self,
        proxies: Proxies,
        deadline: float,
        checkpoints: Checkpoints | None = None,
        state: dict[str, Any] | None = None,
    ) -> Segmenter:
        """Train a U-Net on the proxy masks and on the drawn masks."""
        count, maps = len(proxies.numbers), per_structure(proxies.maps)

        def target_of(pick: int) -> Tensor:
            if pick >= count:
                return torch.from_numpy(self.drawn.truth(pick - count)).float()
            return proxy_masks(resized(maps[pick], self.size), proxies.record.threshold, self.settings.uncertain)

        def targets_of(picks: np.ndarray) -> Tensor:
            return torch.stack([target_of(pick) for pick in picks.tolist()])

        numbers = np.concatenate([proxies.numbers, np.array(self.drawn.numbers, int)])
        chances = np.ones(len(numbers))
        if drawn := len(self.drawn):
            # A drawn mask is worth several proxy masks, but the background class must keep its share of the images.
            is_blank = (
                self.labels[self.images.starts.searchsorted(proxies.numbers, "right") - 1]
                == self.settings.background_class
            )
            guessed = int((~is_blank).sum())
            share = max(drawn / (drawn + _DRAWN_FOR_HALF_A_BATCH), drawn / (drawn + guessed))
            chances = np.append(
                np.where(is_blank, 1 / (drawn + guessed), (1 - share) / max(1, guessed)), [share / drawn] * drawn
            )
        is_shown = (maps > proxies.record.threshold).flatten(1).any(dim=1).numpy()
        favoured = self.favouring_objects(chances / chances.sum(), np.append(is_shown, self.drawn.present.any(axis=1)))
        return self.from_targets(numbers, targets_of, proxies.record, deadline, checkpoints, state, favoured)

    def favouring_objects(self, chances: np.ndarray, has_object: np.ndarray) -> np.ndarray | None:
        """Return the chances with which the images are drawn for a batch, or None if the recipe draws them evenly."""
        return favouring_objects(chances, has_object) if self._is_improved else None

    @property
    def _is_improved(self) -> bool:
        """Whether the U-Net's training departs from the ADSL paper, which does not learn from drawn masks."""
        return bool(self.drawn) or self.settings.recipe != "paper"

    def from_targets(
        self,
        numbers: np.ndarray,
        targets_of: Callable[[np.ndarray], Tensor],
        record: Record,
        deadline: float,
        checkpoints: Checkpoints | None = None,
        state: dict[str, Any] | None = None,
        chances: np.ndarray | None = None,
    ) -> Segmenter:
        """Train a U-Net on the images with these `numbers`, and return it as a segmenter.

        `targets_of` takes positions in `numbers` and returns their target masks (B, K, H, W), with values from 0 to 1.
        `state` is the training state from a checkpoint, if the training is resumed. `chances` gives each image's
        probability of being drawn for a batch.
        """
        settings, device = self.settings, self.runtime.device
        with seeded(settings.seed, "U-Net"):
            unet = UNet(self.encoder, settings.width, self.size, self.encoder_weights, len(self.structures) or 1).to(
                device
            )
        windows = None
        if self._is_improved:
            picks = np.random.default_rng(0).choice(len(numbers), (_MASKS_OF_THE_SAMPLE, 1), p=chances)
            unet.start_from(torch.cat([targets_of(pick).float().mean(dim=(2, 3)) for pick in picks]).mean(dim=0))
            # Several structures need whole images, since their places often tell them apart.
            windows = None if self.structures[1:] else Windows.for_masks(targets_of(picks[:, 0])[:, 0])
        description = Description(
            settings=settings,
            encoder=self.encoder,
            views=self.views,
            record=record,
            simple_rules=self.simple_rules,
            structures=self.structures,
            cases=self.cases,
        )

        def loss_of(model: UNet, rng: np.random.Generator) -> Tensor:
            picks = rng.choice(len(numbers), settings.batch, replace=len(numbers) < settings.batch, p=chances)
            pixels = frames_of(self.images.read_several(numbers[picks].tolist()), self.size).to(device)
            zooms = torch.empty(len(picks)).uniform_(*_ZOOMS)
            pixels, targets = augmented(pixels, targets_of(picks).to(device), zooms, _SHIFT, self.views)
            if windows:
                pixels, targets = windows.cut(pixels, targets, rng)
            with self.runtime.autocast():
                logits = model(pixels)
            loss = binary_cross_entropy_with_logits(logits, targets)  # Equation 5 of the ADSL paper.
            if self._is_improved or self.images.has_cases:
                loss = loss + _dice_loss(logits, targets) + _WEIGHT_OF_PRESENCE * _presence_loss(logits, targets)
            return loss

        validate = partial(self._validate, Segmenter(description, unet)) if self.true_masks else None
        pretrained = unet.down if self.encoder_weights else None
        rates = segmenter_optimiser(settings, self.encoder.name if self.encoder else None)
        loop = SupervisedLoop("U-Net", unet, pretrained, loss_of, settings, rates, len(numbers), self.runtime, validate)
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
        return self.with_least_peak(Segmenter(updated(description, record=record), unet))

    def with_least_peak(self, segmenter: Segmenter) -> Segmenter:
        """Return the segmenter with the peak probability that a mask needs, chosen on held-out cases.

        A validation mask says whether its case has an object. For the other cases, the class says so.
        """
        masks, background = self.true_masks or TrueMasks(), self.settings.background_class
        has_object = {row: self.labels[row] != background for row in self.held_out if background and self.labels[row]}
        has_object |= dict.fromkeys(masks.cases, False) | dict.fromkeys(masks.with_object().cases, True)
        kinds = [np.array([row for row in sorted(has_object) if has_object[row] == kind]) for kind in (False, True)]
        if self.settings.recipe == "paper" or min(map(len, kinds)) < _FEWEST_PEAKS:
            return segmenter

        def peaks(rows: np.ndarray, share_of_the_mask: float) -> np.ndarray:
            batches = self.batches_of(evenly_spaced(rows, _MOST_VOLUMES if self.images.has_cases else _MOST_PEAKS))
            found = (segmenter.per_structure(self.images.read_several(numbers.tolist())) for numbers in batches)
            if self.images.has_cases:
                return np.array([peak_of_volume(values, segmenter.threshold, share_of_the_mask) for values in found])
            return np.concatenate([values.max(axis=(1, 2, 3)) for values in found])

        without, others = peaks(kinds[0], 1), peaks(kinds[1], _SHARE_OF_A_LOST_VOLUME)
        if min(len(without), len(others)) < _FEWEST_PEAKS:  # Some studies lack the sequence that is segmented.
            return segmenter
        record = updated(segmenter.description.record, least_peak=least_peak(without, others))
        return Segmenter(updated(segmenter.description, record=record), segmenter.unet)

    def _validate(self, segmenter: Segmenter, steps: int) -> dict[str, float]:
        """Return the mean Dice on the validation masks, and the threshold on the U-Net's output that gives it.

        If many of the masks are empty, a least peak is applied first. Without it, those masks would favour a threshold
        so high that it shrinks every true object.
        """
        masks, peaks = self.true_masks, list[float]()
        assert masks

        def probabilities() -> Iterator[np.ndarray]:
            for _, batch in masks.batches(self.images):
                peaks.extend((found := segmenter.per_structure(batch)).max(axis=(1, 2, 3)))
                yield from found

        segmenter.unet.eval()
        with self.runtime.autocast():
            dices, has_structure = masks.dice_curves(probabilities())
        has_object = has_structure.any(axis=1)
        has_one_peak = self.settings.recipe != "paper" and not self.images.has_cases
        if has_one_peak and has_object.any() and (~has_object).sum() >= _PEAKS_TO_RELY_ON:
            heights = np.array(peaks)
            is_emptied = heights <= least_peak(heights[~has_object], heights[has_object])
            dices[is_emptied] = ~has_structure[is_emptied, :, None]
        curve = dices.mean(axis=(0, 1))
        index = np.searchsorted(THRESHOLDS, 0.5) if self.settings.recipe == "paper" else curve.argmax()
        note(f"Step {steps:,}: validation Dice {100 * curve[index]:.1f} at a threshold of {THRESHOLDS[index]:.2f}.")
        return {"score": float(curve[index]), "threshold": float(THRESHOLDS[index])}

    def _masks_with_objects(self) -> TrueMasks | None:
        """Return the validation masks outside the background class, or None if there are none.

        Images of the background class never get a map, so they must not influence the maps' threshold.
        """
        if not self.true_masks:
            return None
        return self.true_masks.at(np.flatnonzero(self.labels[self.true_masks.rows] != self.settings.background_class))


def least_peak(without_object: np.ndarray, with_object: np.ndarray) -> float:
    """Return the peak probability that empties nearly all masks of images without an object, and few of the others."""
    # A few masks that are empty by mistake must not cost many more images their masks.
    most_lost = min(_MOST_OBJECTS_LOST, len(without_object) / len(with_object))
    limits = np.quantile(without_object, _SHARE_OF_EMPTY_MASKS), np.quantile(with_object, most_lost)
    return float(min(*limits, _HIGHEST_LEAST_PEAK))


def peak_of_volume(values: np.ndarray, threshold: float, share: float) -> float:
    """Return the lowest least peak that removes this share of the mask from a volume's probabilities (S, K, h, w)."""
    peaks, areas = values.max(axis=(1, 2, 3)), (values > threshold).sum(axis=(1, 2, 3))
    return float(np.quantile(peaks.repeat(areas), share, method="inverted_cdf") if areas.any() else peaks.max())


def _presence_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each image's highest logits as a prediction of whether it shows any structure.

    The Dice loss ignores absent structures, so without this loss the U-Net would outline something in every image.
    The images with and without a structure weigh the same in all, so that a rare object is not suppressed.
    """
    peaks = logits.flatten(1).topk(max(1, round(_SHARE_AT_THE_PEAK * logits[0, 0].numel()))).values.mean(dim=1)
    is_present = targets.amax(dim=(1, 2, 3)) > 0.5
    weights = 0.5 / torch.where(is_present, is_present.sum(), (~is_present).sum())
    return binary_cross_entropy_with_logits(peaks, is_present.float(), weights, reduction="sum")


def _dice_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return 1 minus the mean soft Dice of the structures that are present. Unlike cross-entropy, it weighs a small
    structure as much as a large one."""
    predicted, true = logits.sigmoid().flatten(2), targets.flatten(2)
    dices, is_present = (
        2 * (predicted * true).sum(dim=2) / (predicted + true).sum(dim=2).clamp(min=1),
        true.sum(dim=2) >= 1,
    )
    return ((1 - dices) * is_present).sum() / is_present.sum().clamp(min=1)
