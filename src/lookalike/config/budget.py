"""How long to train: the steps, the rounds and the cached views."""

import copy
import math
from dataclasses import dataclass

from lookalike.config.effort import Speeds, measure_speeds
from lookalike.config.rules import DataSummary
from lookalike.config.settings import BudgetSettings, Config
from lookalike.console import duration
from lookalike.data.sampling import BatchSettings
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT, MOST_IMAGES_FOR_A_PREDICTOR, Description
from lookalike.networks.building import Networks, build_network
from lookalike.networks.devices import Runtime
from lookalike.schedules import SCHEDULES
from lookalike.settings import updated

_IMAGES_PER_CASE, _IMAGES_OF_A_BATCH_OF_CASES, _FEWEST_SLOTS = 8, 128, 4
IMAGES_FOR_APPEARANCE, MOST_VALIDATED = 2000, 10_000
_SHARE_FOR_EXTRA_VIEWS, _SHARE_FOR_STEPS = 0.18, 0.52
# With none, a model soon knows its rare classes' images by heart.
_LEAST_SHARE_FOR_EXTRA_VIEWS = 0.05
# The usual share is of the whole run, and leaves room for clustering. The largest is of the training alone.
_USUAL_SHARE_FOR_VALIDATION, _LARGEST_SHARE_FOR_VALIDATION = 0.06, 0.4
# Coarse, so that noise in the measured speed seldom changes the choice.
_EXTRA_VIEWS = (0, 0.25, 0.5, 1, 2, 4, 8, 16)
_EXTRA_VIEWS_WITHOUT_MINUTES = 2
_DRAWS_PER_EXTRA_VIEW = 4
_MOST_EPOCHS = 100
_FEWEST_ROUNDS, _MOST_ROUNDS, _STEPS_WORTH_A_ROUND = 12, 40, 10
_ROUNDS_WITH_NOTHING_TO_STEER, _FEWEST_WITH_NOTHING_TO_STEER, _SHARE_WITH_NOTHING_TO_STEER = 8, 4, 0.02
DEFAULT_STEPS_OF_A_CELL, _FEWEST_STEPS_OF_A_CELL, _SHARE_OF_A_CELL_FOR_STEPS = 500, 10, 0.5
_SECONDS_TO_PROBE_AND_INDEX_ONE, _SECONDS_TO_PROBE_ONE_FOR_A_CLASS = 0.003, 4e-5
_SECONDS_TO_CLUSTER_ONE_FOR_A_CLASS = 2e-7
_SECONDS_TO_SAVE, _SECONDS_FOR_A_REPORT, _REPORT_SECONDS_PER_QUERY, _SECONDS_TO_SCORE = 2, 20, 0.008, 0.2


@dataclass(frozen=True)
class Costs:
    """Estimated seconds."""

    step: float
    round: float
    """What a round takes besides its steps."""
    afterwards: float
    """All that the command does after the training."""


def choose_batch(request: Config, data: DataSummary) -> BatchSettings:
    """Cases fill a batch with far more images, so it has fewer of them."""
    asked = request.batch
    if not data.largest_case:
        return asked
    per_case = asked.images_per_case or min(_IMAGES_PER_CASE, data.largest_case)
    slots = max(_FEWEST_SLOTS, min(asked.classes, _IMAGES_OF_A_BATCH_OF_CASES // (asked.per_class * per_case)))
    return updated(
        asked, images_per_case=per_case, classes=asked.classes if "classes" in asked.model_fields_set else slots
    )


def choose_budget(
    request: Config,
    networks: Networks,
    data: DataSummary,
    runtime: Runtime,
    seconds_spent: float,
    evaluates: bool,
    uncached_share: float,
) -> tuple[BudgetSettings, Costs | None, list[str]]:
    """Also returns the costs of a timed run, and any warning. `evaluates` says whether the command goes on to that."""
    asked, train, batch = request.budget, data.train, request.batch.images
    steps = sum(asked.round_steps or ()) or _asked_steps(request, data) or _MOST_EPOCHS * math.ceil(train / batch)
    views, rounds = steps * batch / train / _DRAWS_PER_EXTRA_VIEW, _usual_rounds(request, data, steps)
    costs, warnings = None, []

    if asked.is_timed and asked.minutes:
        total = 60 * asked.minutes
        costs, fixed, per_view = _estimate_costs(request, networks, data, runtime, evaluates, uncached_share)
        spare = min(_SHARE_FOR_EXTRA_VIEWS * total, (1 - _SHARE_FOR_STEPS) * total - seconds_spent - fixed)
        views = min(views, max(spare, _LEAST_SHARE_FOR_EXTRA_VIEWS * total) / per_view / train)
        if fixed + 2 * costs.round > total - seconds_spent:
            views = 0
            warnings.append(
                f"{asked.minutes:g} minutes are too few for {data.images:,} images: passing them "
                f"through the backbone alone takes about {duration(fixed + 2 * costs.round)}. The run will overrun, "
                "and hardly train. Raise --minutes."
            )
        # Without a validation split each fold is a training of its own.
        seconds = (total - seconds_spent - fixed) / (1 + (asked.refit if data.val else request.data.validation_folds))
        rounds = min(rounds, _affordable_rounds(request, data, costs, total, seconds))
        if not data.val:  # The folds must train alike, so no clock steers them.
            steps, costs = min(steps, max(rounds, int((seconds - rounds * costs.round) / costs.step))), None
    else:
        views = min(views, _EXTRA_VIEWS_WITHOUT_MINUTES)

    caches_views = request.backbone.frozen and not asked.live_views
    extra_views = max(count for count in _EXTRA_VIEWS if count <= views) if caches_views else 0
    budget = updated(
        asked,
        steps=steps,
        rounds=min(len(asked.round_steps or ()) or asked.rounds or rounds, steps),
        extra_views=extra_views if asked.extra_views is None else asked.extra_views,
    )
    return budget, costs, warnings


def _estimate_costs(
    request: Config, networks: Networks, data: DataSummary, runtime: Runtime, evaluates: bool, uncached_share: float
) -> tuple[Costs, float, float]:
    """Also returns the seconds of all that is not training, and those of caching one view."""
    train, val, live_views = data.train, _validated_images(data), request.budget.live_views
    # Measuring leaves gradients and moves BatchNorm's statistics, so it needs a copy.
    probe, caches_features = copy.deepcopy(networks.to_train), bool(request.backbone.frozen)
    speeds = measure_speeds(probe, runtime, training=True)
    live = 0 if caches_features else speeds.frozen
    step = request.batch.images * (speeds.training + (speeds.frozen if live_views else live))
    validation = val * (speeds.trainable + live) + _SECONDS_TO_SCORE
    validation += _SECONDS_TO_CLUSTER_ONE_FOR_A_CLASS * min(data.val, MOST_VALIDATED) * min(len(data.classes), data.val)
    stored = 0 if live_views and not SCHEDULES[request.schedule["name"]].reads_features else train
    whitened = min(train, IMAGES_FOR_APPEARANCE) * bool(request.embedding.appearance)
    finishing = whitened * (speeds.trainable + (live if stored else speeds.frozen))
    finishing += val * request.fall_back * (speeds.trainable + live)
    exact = speeds if runtime == runtime.exact() else measure_speeds(probe, runtime.exact())
    before, afterwards = _evaluation_seconds(request, data, networks, runtime, exact, evaluates)
    passed = (data.images if evaluates else stored + data.val) * caches_features
    costs = Costs(step, validation, _SECONDS_TO_SAVE + finishing + afterwards)
    return costs, costs.afterwards + uncached_share * (before + passed * exact.frozen), speeds.frozen


def _affordable_rounds(request: Config, data: DataSummary, costs: Costs, total: float, training: float) -> int:
    """For a command of `total` seconds, of which one training has `training`."""
    steps, limits = training / costs.step, [max(2, int(_LARGEST_SHARE_FOR_VALIDATION * training / costs.round))]
    if request.recipe == "paper":
        return min(*limits, max(_FEWEST_ROUNDS, int(steps * request.batch.images / data.train)))
    limits.append(
        max(_fewest_rounds(request) or _FEWEST_ROUNDS, int(_USUAL_SHARE_FOR_VALIDATION * total / costs.round))
    )
    if _fewest_rounds(request) is None:
        limits.append(max(_FEWEST_WITH_NOTHING_TO_STEER, int(_SHARE_WITH_NOTHING_TO_STEER * total / costs.round)))
    return min(*limits, _usual_rounds(request, data, max(1, int(steps))))


def choose_comparison_steps(
    request: Config, network: Description, data: DataSummary, runtime: Runtime, cells: int
) -> tuple[int, list[str]]:
    """The steps that every cell of a comparison gets, and any warning."""
    budget, steps = request.budget, _asked_steps(request, data)
    if not (budget.is_timed and budget.minutes):
        return steps or sum(budget.round_steps or ()), []
    speeds = measure_speeds(build_network(network, None), runtime, training=True)
    seconds = (60 * budget.minutes - 2 * data.images * speeds.frozen) / cells * _SHARE_OF_A_CELL_FOR_STEPS
    affordable = int(seconds / (speeds.training * request.batch.images))
    warning = f"{budget.minutes:g} minutes are too few for {cells} cells on these data. Raise --minutes."
    limit = max(affordable, _FEWEST_STEPS_OF_A_CELL)
    return min(steps or limit, limit), [warning] * (affordable < _FEWEST_STEPS_OF_A_CELL)


def _asked_steps(request: Config, data: DataSummary) -> int | None:
    by_epochs = (request.budget.epochs or 0) * math.ceil(data.train / request.batch.images)
    return min(filter(None, (request.budget.steps, by_epochs)), default=None)


def _fewest_rounds(request: Config) -> int | None:
    return SCHEDULES[request.schedule["name"]].fewest_rounds


def _validated_images(data: DataSummary) -> int:
    """In each round. A fold embeds all training images."""
    return min(data.val, MOST_VALIDATED * max(1, data.largest_case)) if data.val else data.train


def _usual_rounds(request: Config, data: DataSummary, steps: int) -> int:
    epochs, val = max(1, steps // math.ceil(data.train / request.batch.images)), _validated_images(data)
    if request.recipe == "paper":
        return epochs
    if (fewest := _fewest_rounds(request)) is None:
        return min(_ROUNDS_WITH_NOTHING_TO_STEER, max(steps // _STEPS_WORTH_A_ROUND, epochs))
    # A round trains on three times as many images as it validates, yet a plateau needs several rounds to show.
    affordable = min(max(steps * request.batch.images // (3 * val), fewest), _MOST_ROUNDS)
    return min(affordable, max(steps // _STEPS_WORTH_A_ROUND, epochs))


def _evaluation_seconds(
    request: Config, data: DataSummary, networks: Networks, runtime: Runtime, speeds: Speeds, evaluates: bool
) -> tuple[float, float]:
    """What the baseline takes before the training, if the cache is cold; and what needs the trained model."""
    if not (evaluates or request.fall_back):
        return 0, 0
    untrained = measure_speeds(networks.baseline, runtime)
    networks.baseline.cpu()
    before = request.fall_back * data.val * untrained.trainable
    if not evaluates:
        return before, 0
    gallery = 0 if request.data.unseen_classes else min(data.train, request.budget.baseline_gallery or data.train)
    has_predictor = not request.data.unseen_classes and len(data.classes) <= MOST_CLASSES_TO_PREDICT
    probed = has_predictor * len(data.classes) * min(data.train, MOST_IMAGES_FOR_A_PREDICTOR)
    report = _SECONDS_FOR_A_REPORT + _REPORT_SECONDS_PER_QUERY * data.test
    return (
        before + (data.test + gallery) * untrained.trainable,
        data.images * (speeds.trainable + speeds.frozen * networks.to_train.frozen.is_empty)
        + report
        + _SECONDS_TO_PROBE_AND_INDEX_ONE * (data.train + data.unlabelled)
        + _SECONDS_TO_PROBE_ONE_FOR_A_CLASS * probed,
    )
