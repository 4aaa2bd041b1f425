"""ROC curves and precision-recall curves, for each class and for the model's operating point."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lookalike.metrics.operating_points import sides_of
from lookalike.metrics.predictions import Answers, Ranking
from lookalike.report.drawing import COLOURS, QUIET

CURVE_NAMES = ("roc", "precision-recall", "threshold-roc", "threshold-precision-recall")
WIDTH = 4.6
_MOST_CURVES = 8


@dataclass(frozen=True)
class _Curve:
    """The scores of the cases whose truth is known, whether each case is positive, and whether it was called so."""

    name: str
    scores: np.ndarray
    is_positive: np.ndarray
    called: np.ndarray

    @classmethod
    def of(cls, name: str, scores: np.ndarray, sides: tuple[np.ndarray, np.ndarray], called: np.ndarray) -> "_Curve":
        known = sides[0] | sides[1]
        return cls(name, scores[known], sides[0][known], called[known])


def curve_plots(answers: Answers, label_of: Callable[[str, int], str]) -> dict[str, Figure]:
    """Plot both curves for the commonest classes and for any operating point, by their names in `CURVE_NAMES`.

    All images must belong to classes that the model knows.
    """
    shown = sorted(answers.rankings, key=lambda label: -np.count_nonzero(answers.sides(label)[0]))[:_MOST_CURVES]
    curves = [
        _Curve.of(label_of(answers.names[n], 38), answers.probabilities[:, n], answers.sides(n), answers.said(n))
        for n in shown
    ]
    plots = {"roc": _roc(curves), "precision-recall": _precision_recall(curves)} if curves else {}
    if decisions := answers.decisions:
        sides = sides_of(answers.true_classes, decisions.point.positive)
        if all(side.any() for side in sides):
            curves = [_Curve.of("Positive against negative", decisions.scores[:, 0], sides, decisions.called[:, 0])]
            plots |= {"threshold-roc": _roc(curves), "threshold-precision-recall": _precision_recall(curves)}
    return plots


def _roc(curves: list[_Curve]) -> Figure:
    from sklearn.metrics import roc_curve

    axes = _axes_for(curves, "100 − specificity, %", "Sensitivity, %")
    axes.plot([0, 100], [0, 100], ":", color=QUIET, linewidth=1)
    lines = []
    for curve, colour in zip(curves, COLOURS, strict=False):
        false_positives, true_positives, _ = roc_curve(curve.is_positive, curve.scores)
        lines += axes.plot(100 * false_positives, 100 * true_positives, color=colour, linewidth=1.3)
        dot = (100 * curve.called[side].mean() for side in (~curve.is_positive, curve.is_positive))
        axes.plot(*dot, "o", color=colour, clip_on=False)
    names = [f"{curve.name}: {100 * Ranking(curve.scores, curve.is_positive).area():.1f}" for curve in curves]
    figure_of(axes).legend(lines, names, title="AUROC, %", loc="outside lower center", alignment="left")
    return figure_of(axes)


def _precision_recall(curves: list[_Curve]) -> Figure:
    from sklearn.metrics import average_precision_score, precision_recall_curve

    axes, lines, names = _axes_for(curves, "Sensitivity (recall), %", "PPV (precision), %"), [], []
    for curve, colour in zip(curves, COLOURS, strict=False):
        precision, recall, _ = precision_recall_curve(curve.is_positive, curve.scores)
        # The last point has a precision of 1 by convention alone. With steps, the area is the average precision.
        precision[-1] = precision[-2]
        lines += axes.plot(100 * recall, 100 * precision, color=colour, linewidth=1.3, drawstyle="steps-post")
        if curve.called.any():
            dot = curve.called[curve.is_positive].mean(), curve.is_positive[curve.called].mean()
            axes.plot(*100 * np.array(dot), "o", color=colour, clip_on=False)
        area, chance = average_precision_score(curve.is_positive, curve.scores), curve.is_positive.mean()
        names.append(f"{curve.name}: {100 * area:.1f} ({100 * chance:.1f})")
    title = "Average precision (and that of guessing), %"
    figure_of(axes).legend(lines, names, title=title, loc="outside lower center", alignment="left")
    return figure_of(axes)


def _axes_for(curves: list[_Curve], x: str, y: str) -> Axes:
    return unit_axes(x, y, 0.4 + 0.21 * sum(1 + curve.name.count("\n") for curve in curves))


def unit_axes(x: str, y: str, below: float = 0) -> Axes:
    """Return axes that both run from 0 to 100%, in a figure with `below` inches of room for a legend."""
    axes = Figure(figsize=(WIDTH, WIDTH - 0.4 + below)).subplots()
    axes.set(xlabel=x, ylabel=y, xlim=(0, 100), ylim=(0, 101))
    return axes


def figure_of(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure
