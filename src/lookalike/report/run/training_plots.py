"""How the training went."""

import numpy as np
from matplotlib.figure import Figure

from lookalike.report.drawing import COLOURS, QUIET
from lookalike.report.tables import METRIC_NAMES
from lookalike.storage.manifest import Round
from lookalike.training.history import best_round
from lookalike.training.validation import deciding


def training_curves(history: list[Round], marks_kept: bool) -> Figure:
    figure = Figure(figsize=(9, 3.6))
    loss, validation = figure.subplots(1, 2, sharex=True)
    steps = np.cumsum([past.steps for past in history])
    loss.plot(steps, [past.loss for past in history], marker=".", color="black")
    for name in deciding(history[0].metrics):
        validation.plot(steps, [100 * past.metrics[name] for past in history], marker=".", label=METRIC_NAMES[name])
    tuning = [step - past.steps for step, past in zip(steps, history, strict=True) if past.phase == "fine-tuning"]
    for axes in (loss, validation):
        for step in steps[[past.split for past in history]]:
            axes.axvline(step, color=COLOURS[4], linestyle="--", linewidth=1, label="Split")
        if tuning:
            axes.axvspan(tuning[0], steps[-1], color=QUIET, alpha=0.12, linewidth=0, label="Fine-tuning")
        if marks_kept:
            axes.axvline(steps[best_round(history)], color=QUIET, linestyle=":", label="Kept")
    loss.set(xlabel="Step", ylabel="Training loss")
    validation.set(xlabel="Step", ylabel="Validation, %")
    marks = dict(zip(*reversed(validation.get_legend_handles_labels()), strict=True))
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=len(marks))
    return figure


def subspace_sizes(history: list[Round]) -> Figure:
    figure = Figure(figsize=(9, 2.6))
    axes = figure.subplots()
    edges = np.cumsum([0, *(past.steps for past in history)])
    below = np.zeros(len(history))
    for index, size in enumerate(history[-1].sizes):
        above = below + [past.sizes[index] if index < len(past.sizes) else 0 for past in history]
        axes.stairs(above, edges, baseline=below, fill=True, label=f"{index + 1}: {size} dimensions")
        below = above
    axes.set(xlabel="Step", ylabel="Dimensions", xlim=(0, edges[-1]), ylim=(0, below[-1]))
    figure.legend(title="Subspace", loc="outside right center", ncols=1 + len(history[-1].sizes) // 9, reverse=True)
    return figure
