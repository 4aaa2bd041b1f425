"""The default rules for the length of a training: its steps, its rounds and the number of cached augmented views."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lookalike.config.effort import Speeds, measure_speeds
from lookalike.config.learners import LEARNER_ROUNDS, STEPS_WORTH_A_ROUND
from lookalike.config.rules import DataSummary
from lookalike.config.settings import BudgetSettings, Config
from lookalike.console import duration
from lookalike.data.sampling import BatchSettings
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT, MOST_IMAGES_FOR_A_PREDICTOR, Description
from lookalike.networks.building import Networks, build_network
from lookalike.networks.devices import Runtime
from lookalike.schedules import SCHEDULES
from lookalike.settings import updated

_IMAGES_PER_CASE, _IMAGES_OF_A_BATCH_OF_CASES, _FEWEST_CLASSES_IN_A_BATCH = 8, 128, 4
# The appearance subspace is fitted on at most this many images, and a round validates on at most this many cases.
IMAGES_FOR_APPEARANCE, MOST_VALIDATED = 2000, 10_000
_SHARE_FOR_EXTRA_VIEWS, _SHARE_FOR_STEPS = 0.18, 0.52
# Some time always goes to augmented views, because without them a model soon memorises the images of rare classes.
_LEAST_SHARE_FOR_EXTRA_VIEWS = 0.05
# Validation usually gets up to the first share of the whole command's time, which leaves time for clustering. It never
# gets more than the second share of the training's time.
_USUAL_SHARE_FOR_VALIDATION, _LARGEST_SHARE_FOR_VALIDATION = 0.06, 0.4
# The possible numbers of cached augmented views per image. They are far apart, so that noise in the measured speed
# seldom changes the choice.
_EXTRA_VIEWS = (0, 0.25, 0.5, 1, 2, 4, 8, 16)
_EXTRA_VIEWS_WITHOUT_MINUTES = 2
_DRAWS_PER_EXTRA_VIEW = 4
_MOST_EPOCHS = 100
# If learners are added, the first learner gets at most this many steps, this share of the training's time, and this
# share of the command's time for its augmented views. It gains nothing from more.
_MOST_STEPS_OF_THE_FIRST, _SHARE_OF_THE_FIRST, _SHARE_FOR_VIEWS_OF_THE_FIRST = 500, 0.2, 0.03
# On a CPU, a graph takes about this share of the time that PyTorch takes.
_GRAPH_SHARE, _SECONDS_FOR_A_LEARNERS_GRAPH = 0.8, 10
_FEWEST_ROUNDS, _MOST_ROUNDS = 12, 40
# A static schedule changes nothing between rounds, so it needs fewer rounds and less time for validation.
_STATIC_SCHEDULE_ROUNDS, _STATIC_SCHEDULE_FEWEST_ROUNDS, _STATIC_SCHEDULE_VALIDATION_SHARE = 8, 4, 0.02
# A cell is one of the trainings in a comparison.
DEFAULT_STEPS_OF_A_CELL, _FEWEST_STEPS_OF_A_CELL, _SHARE_OF_A_CELL_FOR_STEPS = 500, 10, 0.5
_INDEX_SECONDS_PER_IMAGE, _PROBE_SECONDS_PER_IMAGE_AND_CLASS = 0.003, 4e-5
_CLUSTER_SECONDS_PER_IMAGE_AND_CLASS = 2e-7
_SECONDS_TO_SAVE, _SECONDS_FOR_A_REPORT, _REPORT_SECONDS_PER_QUERY, _SECONDS_TO_SCORE = 2, 20, 0.008, 0.2


@dataclass(frozen=True)
class Costs:
    """Estimates of how long the parts of a timed run will take, in seconds."""

    step: float
    """The duration of one training step, in seconds."""
    round: float
    """The seconds that a round spends outside its steps, mostly on validation."""
    afterwards: float
    """The seconds that the command needs after the training, such as for saving, evaluating and the report."""
    share: float = 1
    """The share of the remaining time that this training may use. The rest is left for the learners that follow."""


def choose_batch(request: Config, data: DataSummary) -> BatchSettings:
    """Return the batch settings.

    If the cases have several images each, a batch holds fewer classes to limit its size.
    """
    asked = request.batch
    if not data.largest_case:
        return asked
    per_case = asked.images_per_case or min(_IMAGES_PER_CASE, data.largest_case)
    classes = max(
        _FEWEST_CLASSES_IN_A_BATCH, min(asked.classes, _IMAGES_OF_A_BATCH_OF_CASES // (asked.per_class * per_case))
    )
    return updated(
        asked, images_per_case=per_case, classes=asked.classes if "classes" in asked.model_fields_set else classes
    )


def choose_budget(
    request: Config,
    networks: Networks,
    data: DataSummary,
    runtime: Runtime,
    seconds_spent: float,
    evaluates: bool,
    uncached_share: float,
    learners: Sequence[Speeds],
) -> tuple[BudgetSettings, Costs | None, list[str]]:
    """Choose the number of steps, rounds and cached augmented views of a training.

    Return the budget, the estimated costs if the clock limits the training, and any warnings. `evaluates` says whether
    the command must also evaluate the model within its time. `learners` holds the speeds of any added learners.
    """
    asked, train, batch = request.budget, data.train, request.batch.images
    most_steps = min(_MOST_EPOCHS * math.ceil(train / batch), _MOST_STEPS_OF_THE_FIRST if learners else math.inf)
    steps = sum(asked.round_steps or ()) or asked.asked_steps(train, batch) or int(most_steps)
    views, rounds = steps * batch / train / _DRAWS_PER_EXTRA_VIEW, _usual_rounds(request, data, steps)
    costs, warnings = None, []

    if asked.is_timed and asked.minutes:
        total = 60 * asked.minutes
        costs, overhead, per_view = _estimate_costs(
            request, networks, data, runtime, evaluates, uncached_share, learners
        )
        spare = min(_SHARE_FOR_EXTRA_VIEWS * total, (1 - _SHARE_FOR_STEPS) * total - seconds_spent - overhead)
        spare = _SHARE_FOR_VIEWS_OF_THE_FIRST * total if learners else max(spare, _LEAST_SHARE_FOR_EXTRA_VIEWS * total)
        views = min(views, spare / per_view / train)
        validations = [_validation_seconds(data, speeds.frozen + speeds.trainable) for speeds in learners]
        least = overhead + 2 * costs.round + LEARNER_ROUNDS * sum(validations)
        if least > total - seconds_spent:
            views = 0
            warnings.append(
                f"{asked.minutes:g} minutes are too few for {data.images:,} images. Just passing the images through "
                f"the backbone takes about {duration(least)}, so the run will exceed its time "
                "limit and will hardly train. Raise --minutes."
            )
        # Without a validation split, the time is shared between the final training and one training for each fold.
        seconds = (
            costs.share
            * (total - seconds_spent - overhead)
            / (1 + (asked.refit if data.val else request.data.validation_folds))
        )
        rounds = min(rounds, _affordable_rounds(request, data, costs, total, seconds))
        # All folds must train for the same number of steps, so the steps are fixed now and not by the clock.
        if not data.val:
            steps, costs = min(steps, max(rounds, int((seconds - rounds * costs.round) / costs.step))), None
    else:
        views = min(views, _EXTRA_VIEWS_WITHOUT_MINUTES)

    extra_views = max(count for count in _EXTRA_VIEWS if count <= views) if request.caches_views else 0
    budget = updated(
        asked,
        steps=steps,
        rounds=min(len(asked.round_steps or ()) or asked.rounds or rounds, steps),
        extra_views=extra_views if asked.extra_views is None else asked.extra_views,
    )
    return budget, costs, warnings


def _estimate_costs(
    request: Config,
    networks: Networks,
    data: DataSummary,
    runtime: Runtime,
    evaluates: bool,
    uncached_share: float,
    learners: Sequence[Speeds],
) -> tuple[Costs, float, float]:
    """Measure the network's speed, and estimate the durations of a timed run from it.

    Return the `Costs`, the total seconds of the work outside the training rounds, and the seconds to cache one
    augmented view.
    """
    train, val, live_views = data.train, _validated_images(data), request.budget.live_views
    # The speed is measured on a copy, because measuring leaves gradients behind and changes BatchNorm's statistics.
    probe, caches_features = copy.deepcopy(networks.to_train), bool(request.backbone.frozen)
    speeds = measure_speeds(probe, runtime, training=True)
    live = 0 if caches_features else speeds.frozen
    step = request.batch.images * (speeds.training + (speeds.frozen if live_views else live))
    validation = _validation_seconds(data, speeds.trainable + live)
    stored = 0 if live_views and not SCHEDULES[request.schedule["name"]].reads_features else train
    whitened = min(train, IMAGES_FOR_APPEARANCE) * bool(request.embedding.appearance)
    finishing = whitened * (speeds.trainable + (live if stored else speeds.frozen))
    finishing += val * request.fall_back * (speeds.trainable + live)
    whole_pass = sum(part.frozen + part.trainable for part in (speeds, *learners))
    graph_share = _GRAPH_SHARE if runtime.device.type == "cpu" else 1
    finishing += _SECONDS_FOR_A_LEARNERS_GRAPH * (1 + len(learners))
    per_image = whole_pass - speeds.frozen if request.is_scored_from_features else graph_share * whole_pass
    before, afterwards = _evaluation_seconds(request, data, networks, runtime, per_image, evaluates)
    costs = Costs(step, validation, _SECONDS_TO_SAVE + finishing + afterwards, _SHARE_OF_THE_FIRST if learners else 1)
    per_view = graph_share * speeds.frozen
    return (
        costs,
        costs.afterwards + uncached_share * (before + (stored + data.val) * caches_features * per_view),
        per_view,
    )


def learner_costs(config: Config, data: DataSummary, speeds: Speeds, first: Costs, learners_left: int) -> Costs:
    """Estimate the durations of an added learner's training. `learners_left` counts it and the learners after it."""
    step = config.batch.images * (speeds.frozen + speeds.training)
    validation = _validation_seconds(data, speeds.frozen + speeds.trainable)
    return Costs(step, validation, first.afterwards, 1 / learners_left)


def _validation_seconds(data: DataSummary, seconds_per_image: float) -> float:
    clustering = _CLUSTER_SECONDS_PER_IMAGE_AND_CLASS * min(data.val, MOST_VALIDATED) * min(len(data.classes), data.val)
    return _validated_images(data) * seconds_per_image + _SECONDS_TO_SCORE + clustering


def _affordable_rounds(request: Config, data: DataSummary, costs: Costs, total: float, training: float) -> int:
    """Return how many rounds fit into a training of `training` seconds, within a command of `total` seconds."""
    steps, limits = training / costs.step, [max(2, int(_LARGEST_SHARE_FOR_VALIDATION * training / costs.round))]
    if request.recipe == "paper":
        return min(*limits, max(_FEWEST_ROUNDS, int(steps * request.batch.images / data.train)))
    limits.append(
        max(_fewest_rounds(request) or _FEWEST_ROUNDS, int(_USUAL_SHARE_FOR_VALIDATION * total / costs.round))
    )
    if _fewest_rounds(request) is None:
        limits.append(max(_STATIC_SCHEDULE_FEWEST_ROUNDS, int(_STATIC_SCHEDULE_VALIDATION_SHARE * total / costs.round)))
    return min(*limits, _usual_rounds(request, data, max(1, int(steps))))


def choose_comparison_steps(
    request: Config, network: Description, data: DataSummary, runtime: Runtime, cells: int
) -> tuple[int, list[str]]:
    """Return the number of steps for each of the `cells` trainings of a comparison, and any warnings."""
    budget, steps = request.budget, request.budget.asked_steps(data.train, request.batch.images)
    if not (budget.is_timed and budget.minutes):
        return steps or sum(budget.round_steps or ()), []
    speeds = measure_speeds(build_network(network, None), runtime, training=True)
    seconds = (60 * budget.minutes - 2 * data.images * speeds.frozen) / cells * _SHARE_OF_A_CELL_FOR_STEPS
    affordable = int(seconds / (speeds.training * request.batch.images))
    warning = (
        f"{budget.minutes:g} minutes are too few for the {cells} trainings of this comparison on these data. Raise "
        "--minutes."
    )
    limit = max(affordable, _FEWEST_STEPS_OF_A_CELL)
    return min(steps or limit, limit), [warning] * (affordable < _FEWEST_STEPS_OF_A_CELL)


def _fewest_rounds(request: Config) -> int | None:
    return SCHEDULES[request.schedule["name"]].fewest_rounds


def _validated_images(data: DataSummary) -> int:
    """Return how many images each round's validation embeds. With cross-validation, that is all the training images."""
    return min(data.val, MOST_VALIDATED * max(1, data.largest_case)) if data.val else data.train


def _usual_rounds(request: Config, data: DataSummary, steps: int) -> int:
    epochs, val = max(1, steps // math.ceil(data.train / request.batch.images)), _validated_images(data)
    if request.recipe == "paper":
        return epochs
    if (fewest := _fewest_rounds(request)) is None:
        return min(_STATIC_SCHEDULE_ROUNDS, max(steps // STEPS_WORTH_A_ROUND, epochs))
    # A round should train on three times as many images as it validates on, but the schedule's minimum number of rounds
    # comes first, because a plateau takes several rounds to show.
    affordable = min(max(steps * request.batch.images // (3 * val), fewest), _MOST_ROUNDS)
    return min(affordable, max(steps // STEPS_WORTH_A_ROUND, epochs))


def _evaluation_seconds(
    request: Config, data: DataSummary, networks: Networks, runtime: Runtime, per_image: float, evaluates: bool
) -> tuple[float, float]:
    """Estimate the seconds of evaluation before and after the training.

    The first value is for scoring the untrained baseline with an empty cache, and the second is for the work that needs
    the trained model, which takes `per_image` seconds to embed an image.
    """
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
        before + (data.test + gallery) * untrained.trainable + data.test * untrained.frozen,
        data.images * per_image
        + report
        + _INDEX_SECONDS_PER_IMAGE * (data.train + data.unlabelled)
        + _PROBE_SECONDS_PER_IMAGE_AND_CLASS * probed,
    )
