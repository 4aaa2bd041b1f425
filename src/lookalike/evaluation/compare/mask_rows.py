"""Scoring the rows of a comparison of masks, all on the same images."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from lookalike.data.checks.leaks import leak_warning, leaked_rows
from lookalike.errors import LookalikeError
from lookalike.evaluation.compare.mask_sources import Row, deadline_of
from lookalike.evaluation.masks.scoring import RULE_TITLES, Predict, score_masks
from lookalike.metrics.intervals import Metrics
from lookalike.metrics.trivial import trivial_masks
from lookalike.models.encoder import TorchEncoder
from lookalike.planning.options import Split
from lookalike.segment.baselines.setup import WITH_MASKS, ComparisonSetup
from lookalike.segment.frames import at_size
from lookalike.segment.ground_truth import GroundTruth, read_masks
from lookalike.segment.proxies import MapSource
from lookalike.segment.segmenter import Record, Segmenter
from lookalike.segment.simple import SIMPLE_RULE_NAMES

_EXAMPLES, _EXAMPLE_SIZE = 4, (48, 64)


class RowScorer:
    def __init__(self, setup: ComparisonSetup, on: Split) -> None:
        assert setup.masks
        self._setup, self._trainer, self._on = setup, setup.trainer, on
        self._truths = truths = GroundTruth(setup.dataset, setup.masks, setup.trainer.images.views)
        rules = self._trainer.simple_rules
        listed = truths.listed(setup.dataset.rows(on))
        scores = score_masks(truths, listed, lambda batch, _: np.zeros((len(batch), 1, 1)), 0.5, rules)
        truths.tell_unusable(len(scores.rows), f"{on} images")
        self._scored = scores.rows.tolist()
        self._is_clean = ~np.isin(scores.rows, leaked_rows(setup.dataset, on))
        if not self._is_clean.any():
            raise LookalikeError(
                f"Every {on} image with a mask shares a group or a duplicate with images that made the model, so "
                "no source can be scored honestly. Train again with --split none, or give other data."
            )
        self._rules_with_leaks = scores.rule_metrics(setup.dataset)
        scores = scores.among(self._is_clean)
        self._rules = scores.rule_metrics(setup.dataset)
        self.simple_rows: list[dict[str, Any]] = [
            {"name": RULE_TITLES[name], "raw": self._with_leaks(metrics, self._rules_with_leaks[name])}
            for name, metrics in self._rules.items()
        ]
        shown = np.random.default_rng(0).permutation(scores.rows[scores.has_object])[:_EXAMPLES].tolist()
        pictures = [pair for batch in truths.batches(shown) for pair in batch]
        self.examples = [(picture.reduced, truths.mask(picture)) for _, picture in pictures]
        self._example_labels = [setup.dataset.cases[row].label for row, _ in pictures]

    def conditions(self) -> dict[str, Any]:
        """Rows measured under other conditions cannot share a table."""
        true_masks = self._trainer.true_masks
        assert true_masks
        digests = [self._trainer.images.digests[row] for row in self._scored]
        simple = [self._rules_with_leaks[name]["dice"] for name in SIMPLE_RULE_NAMES]
        data = hashlib.sha256(repr((digests, simple)).encode() + np.packbits(true_masks.truths).tobytes()).hexdigest()
        settings = self._trainer.settings.model_dump(mode="json")
        return {
            "model": TorchEncoder(self._setup.network).identity,
            "split": self._on,
            "data": data,
            "settings": settings,
        }

    def facts(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "split": self._on,
            "images": int(self._is_clean.sum()),
            "leaked_queries": int((~self._is_clean).sum()),
            "other_data": self._setup.has_other_masks,
            "unusable_masks": len(self._truths.unusable),
            "masks_seen": len(trainer.true_masks.rows) if trainer.true_masks else 0,
            "run_method": self._setup.network.description.method,
            "settings": trainer.settings.model_dump(mode="json", exclude={"encoder"}),
            "simple_rules": trainer.simple_rules.model_dump(),
        }

    def alarms(self, rows: Sequence[dict[str, Any]]) -> list[str]:
        """A sentence for each of the sources' rows that is no better than a simple rule, and one for any leak."""
        alarms = [
            sentence
            for row in rows
            for sentence in trivial_masks(row["refined"], self._rules, f"The refined masks of “{row['name']}” are")
        ]
        clean, leaked = int(self._is_clean.sum()), int((~self._is_clean).sum())
        split = "other" if self._setup.has_other_masks else self._on
        return [*alarms, leak_warning(leaked, clean, split)] if leaked else alarms

    def measure(self, row: Row) -> dict[str, Any]:
        if row.make is None:
            return self._refined(row.title, self._supervised())
        source: MapSource = row.make()
        deadline = deadline_of(self._trainer.settings)
        segmenter = self._trainer.from_proxies(self._trainer.proxies(source, deadline), deadline)
        record, result = segmenter.description.record, self._refined(row.title, segmenter)

        def maps(images: Sequence[Image.Image], labels: Sequence[str]) -> np.ndarray:
            return source(images, labels).numpy()

        result["examples"]["maps"] = self._drawn(maps)
        raw = self._metrics(maps, record.threshold)
        return result | {"raw": raw, "threshold": record.threshold, "curve": record.curve}

    def stored(self, segmenter: Segmenter) -> dict[str, Any]:
        seen = "" if segmenter.description.record.masks_seen else ", which saw no mask"
        return self._refined(f"The run's segmenter{seen}", segmenter, exact=True)

    def _supervised(self) -> Segmenter:
        """The only reader of training masks. Its U-Net is scored and thrown away."""
        trainer, setup = self._trainer, self._setup
        assert setup.masks and trainer.true_masks
        truths = GroundTruth(setup.dataset, setup.masks, trainer.images.views)
        rows = setup.dataset.rows(WITH_MASKS) if setup.has_other_masks else trainer.train
        own = read_masks(truths, rows, trainer.size, "training")
        targets, seen = torch.from_numpy(np.stack(own.truths)), len(own.rows) + len(trainer.true_masks.rows)
        record = Record(masks_seen=seen, proxies=0, steps=0, threshold=0.5, chosen_by="setting")
        return trainer.from_targets(np.array(own.rows), targets.__getitem__, record, deadline_of(trainer.settings))

    def _refined(self, title: str, segmenter: Segmenter, exact: bool = False) -> dict[str, Any]:
        runtime = self._trainer.runtime.exact() if exact else self._trainer.runtime

        def probabilities(images: Sequence[Image.Image], labels: Sequence[str]) -> np.ndarray:
            with runtime.autocast():
                return segmenter.probabilities([segmenter.views.reduce(image) for image in images])

        drawn = self._drawn(lambda images, labels: probabilities(images, labels) > segmenter.threshold)
        metrics, record = self._metrics(probabilities, segmenter.threshold), segmenter.description.record
        return {"name": title, "refined": metrics, "steps": record.steps, "examples": {"predictions": drawn}}

    def _metrics(self, predict: Predict, threshold: float) -> Metrics:
        scores, dataset = score_masks(self._truths, self._scored, predict, threshold), self._setup.dataset
        return self._with_leaks(
            scores.among(self._is_clean).metrics("model", dataset), scores.metrics("model", dataset)
        )

    def _with_leaks(self, clean: Metrics, whole: Metrics) -> Metrics:
        return clean if self._is_clean.all() else clean | {"with_leaks": whole}

    def _drawn(self, predict: Predict) -> list[list[list[int]]]:
        """The examples' values in percent, small enough to keep as JSON."""
        values = list(predict([image for image, _ in self.examples], self._example_labels)) if self.examples else []
        return [np.rint(100 * at_size(one, _EXAMPLE_SIZE)).astype(int).tolist() for one in values]
