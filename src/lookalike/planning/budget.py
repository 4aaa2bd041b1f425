"""Fitting a run to the hardware and its budget: the image size, the cached views, the steps and the rounds."""

import math
from dataclasses import dataclass

import numpy as np

from lookalike.console import duration, note
from lookalike.data.dataset import Dataset
from lookalike.data.views import fitting_size, round_size
from lookalike.models.backbones.portable import Source
from lookalike.models.building import build_untrained
from lookalike.models.devices import Runtime
from lookalike.models.network import Network
from lookalike.planning.config import Config
from lookalike.planning.speed import measure_speeds

# The side of a square of equal area → the share of the time that one pass over all images may take at that size.
_SIDES_ON_A_CPU, _SIDES_ON_A_GPU = {144: 0.5, 128: 0.5, 112: 0.6, 84: math.inf}, {224: 0.5, 144: math.inf}
# On new classes pixels bring more than steps do.
_SIDES_FOR_UNSEEN_CLASSES = {224: 0.7, 196: 0.7, 168: 0.7, 144: 0.7, 112: 0.7, 84: math.inf}
_SHARE_FOR_EXTRA_VIEWS = 0.18
# The usual share is of the whole run, and leaves room for clustering. The largest is of the training alone.
_USUAL_SHARE_FOR_VALIDATION, _LARGEST_SHARE_FOR_VALIDATION = 0.06, 0.4
# Coarse, so that noise in the measured speed seldom changes the choice.
_EXTRA_VIEWS = (0, 0.25, 0.5, 1, 2, 4, 8, 16)
_EXTRA_VIEWS_WITHOUT_MINUTES = 2
_DRAWS_PER_EXTRA_VIEW = 4
_MOST_EPOCHS = 100
_FEWEST_ROUNDS, _MOST_ROUNDS, _STEPS_WORTH_A_ROUND = 12, 40, 10
_ROUNDS_WITH_NOTHING_TO_STEER = 8
_SECONDS_TO_INDEX_ONE = 0.001
_SECONDS_TO_SAVE, _SECONDS_FOR_A_REPORT, _REPORT_SECONDS_PER_QUERY, _SECONDS_TO_SCORE = 2, 15, 0.008, 0.2


@dataclass(frozen=True)
class Costs:
    """Estimated seconds."""

    step: float
    round: float
    """What a round takes besides its steps."""
    afterwards: float
    """All that the command does after the training."""


def is_timed(config: Config) -> bool:
    return config.budget.minutes is not None and not config.budget.round_steps


def choose_image_size(config: Config, source: Source, sizes: np.ndarray, runtime: Runtime) -> None:
    """The largest size at which one pass over images of these `sizes` leaves most of the time for training."""
    views, multiple = config.views, source.architecture.multiple
    if views.image_size:
        asked = views.image_size
        # Only a patch layer cuts off what is left over; a convolution pads.
        if source.architecture.cuts_patches and round_size(asked, multiple) != asked:
            views.image_size = round_size(asked, multiple)
            note(f"Using {views.image_size[0]}×{views.image_size[1]} pixels, since patches are {multiple} wide.")
        return
    shapes = sizes.tolist()
    sides = _SIDES_ON_A_CPU if runtime.device.type == "cpu" else _SIDES_ON_A_GPU
    if is_timed(config) and config.data.unseen_classes:
        sides = _SIDES_FOR_UNSEEN_CLASSES
    views.image_size = fitting_size(shapes, max(sides), multiple)
    if is_timed(config) and config.budget.minutes:
        # In float32, as the evaluation's pass will be.
        speeds = measure_speeds(build_untrained(config, source).to(runtime.device), runtime.exact())
        share = len(shapes) * (speeds.frozen + speeds.trainable) / (60 * config.budget.minutes)
        side = next(side for side, allowed in sides.items() if share * (side / max(sides)) ** 2 <= allowed)
        views.image_size = fitting_size(shapes, side, multiple)


def plan_budget(
    config: Config, dataset: Dataset, network: Network, baseline: Network | None, runtime: Runtime, seconds_left: float
) -> Costs | None:
    """Fill in the budget. `baseline` is the untrained network, if the command goes on to evaluate."""
    budget, train, val = config.budget, len(dataset.rows("train")), len(dataset.rows("val"))
    if budget.round_steps:
        budget.steps, budget.rounds = sum(budget.round_steps), len(budget.round_steps)
    else:
        by_epochs = (budget.epochs or _MOST_EPOCHS) * math.ceil(train / config.batch.size)
        budget.steps = min(budget.steps, by_epochs) if budget.steps and budget.epochs else budget.steps or by_epochs
    draws = budget.steps * config.batch.size
    views = draws / train / _DRAWS_PER_EXTRA_VIEW
    rounds = _usual_rounds(config, budget.steps, train, val)
    costs = None

    if is_timed(config) and budget.minutes:
        speeds = measure_speeds(network, runtime, training=True)
        live = speeds.frozen if network.frozen.is_empty else 0
        views = min(views, _SHARE_FOR_EXTRA_VIEWS * 60 * budget.minutes / speeds.frozen / train)
        step, validation = (
            config.batch.size * (speeds.training + live),
            val * (speeds.trainable + live) + _SECONDS_TO_SCORE,
        )
        evaluation = _evaluation_seconds(dataset, network, baseline, runtime) if baseline else 0
        costs = Costs(step, validation, _SECONDS_TO_SAVE + evaluation)
        fixed = costs.afterwards + (train + val) * (speeds.frozen - live)
        if fixed + 2 * validation > seconds_left:
            views = 0
            dataset.warn(
                f"{budget.minutes:g} minutes are too few for {len(dataset):,} images: with a cold cache, passing them "
                f"through the backbone alone takes about {duration(fixed + 2 * validation)}. The run will overrun, "
                "and hardly train. Raise --minutes."
            )
        seconds = (seconds_left - fixed) / (2 if budget.refit else 1)
        if config.recipe == "default":
            affordable = max(_FEWEST_ROUNDS, int(_USUAL_SHARE_FOR_VALIDATION * 60 * budget.minutes / validation))
            rounds = min(rounds, affordable, _usual_rounds(config, max(1, int(seconds / step)), train, val))
        rounds = min(rounds, max(2, int(_LARGEST_SHARE_FOR_VALIDATION * seconds / validation)))
        if config.recipe == "paper":
            rounds = min(rounds, max(_FEWEST_ROUNDS, int(seconds / step * config.batch.size / train)))
    else:
        views = min(views, _EXTRA_VIEWS_WITHOUT_MINUTES)

    budget.rounds = min(budget.rounds or rounds, budget.steps)
    if budget.extra_views is None:
        budget.extra_views = 0 if network.frozen.is_empty else max(count for count in _EXTRA_VIEWS if count <= views)
    return costs


def _usual_rounds(config: Config, steps: int, train: int, val: int) -> int:
    epochs = max(1, steps // math.ceil(train / config.batch.size))
    if config.recipe == "paper":
        return epochs
    if config.schedule["name"] == "fixed":
        return min(_ROUNDS_WITH_NOTHING_TO_STEER, max(steps // _STEPS_WORTH_A_ROUND, epochs))
    # A round trains on three times as many images as it validates, yet a plateau needs several rounds to show.
    affordable = min(max(steps * config.batch.size // (3 * val), _FEWEST_ROUNDS), _MOST_ROUNDS)
    return min(affordable, max(steps // _STEPS_WORTH_A_ROUND, epochs))


def _evaluation_seconds(dataset: Dataset, network: Network, baseline: Network, runtime: Runtime) -> float:
    train, test = len(dataset.rows("train")), len(dataset.rows("test"))
    speeds = measure_speeds(network, runtime.exact())
    uncached = test if runtime.precision == "float32" else len(dataset)
    untrained = measure_speeds(baseline, runtime).trainable
    report = _SECONDS_FOR_A_REPORT + _REPORT_SECONDS_PER_QUERY * test + _SECONDS_TO_INDEX_ONE * train
    return uncached * speeds.frozen + (train + test) * speeds.trainable + len(dataset) * untrained + report
