"""How far the answers of `predict` can be trusted. The images must be of classes that the model knows."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lookalike.metrics.answers import Answers
from lookalike.report.drawing import COLOURS, QUIET

_MOST_CURVES, _WIDTH = 8, 4.6
# The accuracy of fewer images is mostly noise.
_FEWEST_ANSWERED = 10


def roc_curves(answers: Answers, label_of: Callable[[str, int], str]) -> Figure:
    """Of the commonest classes. A dot is where the model's own answer lies."""
    from sklearn.metrics import roc_curve

    shown = sorted(answers.rankings, key=lambda label: -np.count_nonzero(answers.sides(label)[0]))[:_MOST_CURVES]
    names = [f"{label_of(answers.names[one], 38)}: {100 * answers.rankings[one].area():.1f}" for one in shown]
    axes = _square("100 − specificity, %", "Sensitivity, %", 0.4 + 0.21 * sum(1 + one.count("\n") for one in names))
    lines = []
    for label, colour in zip(shown, COLOURS, strict=False):
        (has, lacks), said = answers.sides(label), answers.said(label)
        false, true, _ = roc_curve(has[has | lacks], answers.probabilities[has | lacks, label])
        lines += axes.plot(100 * false, 100 * true, color=colour, linewidth=1.3)
        axes.plot(100 * said[lacks].mean(), 100 * said[has].mean(), "o", color=colour, clip_on=False)
    figure = _figure_of(axes)
    figure.legend(lines, names, title="AUROC, %", loc="outside lower center", alignment="left")
    return figure


def reliability_diagram(answers: Answers) -> Figure:
    axes = _square(*answers.kind.wording.reliability_axes)
    confidence, right, low, high = 100 * np.array([(own, *vars(one).values()) for own, one in answers.reliability()]).T
    axes.errorbar(confidence, right, np.abs([right - low, high - right]), fmt="o-", capsize=3, clip_on=False)
    return _figure_of(axes)


def accuracy_by_share_answered(answers: Answers) -> Figure:
    axes = Figure(figsize=(_WIDTH, _WIDTH - 0.4)).subplots()
    answered, right = answers.accuracy_by_share_answered()
    steady = answered * len(answers) >= min(_FEWEST_ANSWERED, len(answers) / 2)
    axes.plot(100 * answered[steady], 100 * right[steady], marker="o", markevery=[-1], clip_on=False)
    axes.set(xlabel="Images answered, the surest first, %", ylabel="Right answers among them, %", xlim=(0, 100))
    axes.set_ylim(max(0, min(100 * right[steady].min() - 5, 80)), 100)
    axes.grid(color="#eeeeee")
    return _figure_of(axes)


def _square(x: str, y: str, below: float = 0) -> Axes:
    axes = Figure(figsize=(_WIDTH, _WIDTH - 0.4 + below)).subplots()
    axes.plot([0, 100], [0, 100], ":", color=QUIET, linewidth=1)
    axes.set(xlabel=x, ylabel=y, xlim=(0, 100), ylim=(0, 101))
    return axes


def _figure_of(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure
