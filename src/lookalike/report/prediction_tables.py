"""The tables of a model's predictions: overall, for each class and for each subgroup."""

from collections.abc import Iterator
from typing import Any

from lookalike.data.nouns import nouns_of
from lookalike.metrics.trivial import kind_of, useless_predictions
from lookalike.report.number_tables import error_table, range_table
from lookalike.report.operating_point import (
    RATE_NAMES,
    count_cells,
    equal_priors_table,
    operating_point_tables,
    positive_name,
    rate_cells,
)
from lookalike.report.tables import (
    IN_OWN_UNIT,
    METRIC_NAMES,
    SPLIT_NAMES,
    Cell,
    TextTable,
    class_name,
    explained,
    heading_of,
    metric_cell,
    metric_text,
    shown_metrics,
    signed_text,
)

_OVERALL = (
    "accuracy",
    "balanced_accuracy",
    "auroc",
    "kappa",
    "calibration_error",
    "differential_coverage",
    "unfamiliar_share",
)
_ERRORS = ("mean_error", "mean_signed_error", "interval_coverage")
_SEARCH = ("ndcg_at_10", "recall_at_1", "balanced_recall_at_1")
_CLASS_METRICS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "positive_predictive_value": "PPV",
    "negative_predictive_value": "NPV",
    "auroc": "AUROC",
    "coverage": "In the differential",
}
_GOOD_FOR_CONSTANT_PREDICTIONS = {"calibration_error", "differential_coverage"}
_MOST_MISTAKES = 3

# The verdict that is bad news, for the metrics where that is not "lower". A bias is as bad in either direction.
_WORSE = {"mean_error": "higher", "mean_signed_error": None}
_ARROWS = {"higher": "▲ ", "lower": "▼ "}
_MOST_CLASSES = 25


def answer_tables(metrics: dict[str, Any]) -> dict[str, TextTable]:
    """Return the tables of prediction results for which `metrics` has values, by their key in `metrics`."""
    makers = {
        "accuracy" if "accuracy" in metrics else "unfamiliar_share": _overall_table,
        "answers_per_class": _class_table,
        "equal_priors": equal_priors_table,
        "unknown_classes": _unknown_class_table,
        "change_from_test": _change_table,
    }
    if "target" in metrics:
        makers = {"mean_error": error_table, "errors_per_range": range_table, "change_from_test": _change_table}
    tables = {key: make(metrics) for key, make in makers.items() if metrics.get(key, {}) != {}}
    return operating_point_tables(metrics) | tables


def mistakes(metrics: dict[str, Any], of_class: dict[str, Any]) -> str:
    """Return a text that lists the commonest wrong predictions for one class, such as "nv (12 times), bkl (once)"."""
    shares = [(class_name(metrics, label), share) for label, share in of_class["taken_for"].items()][:_MOST_MISTAKES]
    shares += [("no prediction", share) for share in [of_class.get("unfamiliar_share")] if share]
    counts = ((name, round(share * of_class["images"])) for name, share in shares)
    return ", ".join(f"{name} ({'once' if count == 1 else f'{count:,} times'})" for name, count in counts)


def _gap_cell(name: str, gap: dict[str, Any]) -> Cell:
    change, low, high = (signed_text(name, value) for value in (gap["value"] - gap["against"], *gap["interval"]))
    return Cell(f"{change} {gap['verdict']}", f"{low} to {high}")


def _overall_table(metrics: dict[str, Any]) -> TextTable:
    titles = METRIC_NAMES | {"differential_coverage": f"True {kind_of(metrics).wording.noun} in the differential"}
    cells = {name: metric_cell(metrics, name) for name in shown_metrics(_OVERALL, metrics) if name in metrics}
    if useless_predictions(metrics):
        # Hide the metrics that look good for a useless model. A constant prediction can be well calibrated, and a
        # differential of all classes always includes the true class.
        cells |= dict.fromkeys(
            cells.keys() & _GOOD_FOR_CONSTANT_PREDICTIONS,
            Cell("–", "not shown, since even a useless model can score well here"),
        )
    elif metrics.get("differential_size") == len(metrics.get("answers_per_class", ())):
        cells["differential_coverage"] = Cell("–", "left out, since the model rules nothing out")
    rows = [[Cell(f"{titles[name]}, %"), cell] for name, cell in cells.items()]
    if "mean_error" in metrics:
        rows.append([Cell("Mean error, in grades"), metric_cell(metrics, "mean_error")])
    if "differential_size" in metrics:
        rows.append(
            [
                Cell(f"{kind_of(metrics).name.capitalize()} in the differential, on average"),
                Cell(f"{metrics['differential_size']:.2f}"),
            ]
        )
    title = f"Predictions for the {SPLIT_NAMES[metrics['split']]} {nouns_of(metrics).cases}"
    return TextTable(
        title,
        ["", "Model"],
        rows,
        explained((name for name in (*cells, "mean_error") if name in metrics), metrics),
    )


def _class_table(metrics: dict[str, Any]) -> TextTable:
    each = metrics["answers_per_class"]
    names = [name for name in _CLASS_METRICS if any(name in scores for scores in each.values())]
    rows = [
        [
            Cell(class_name(metrics, label)),
            Cell(f"{scores['images']:,}"),
            *(metric_cell(scores, name) for name in names),
        ]
        for label, scores in each.items()
    ]
    notes = explained(("class_auroc" if name == "auroc" else name for name in names), metrics)
    noun = kind_of(metrics).wording.noun
    return TextTable(
        f"Predictions for each {noun}, %",
        [noun.capitalize(), nouns_of(metrics).cases.capitalize(), *map(_CLASS_METRICS.__getitem__, names)],
        rows,
        notes,
    )


def _unknown_class_table(metrics: dict[str, Any]) -> TextTable:
    rows = [
        [
            Cell(class_name(metrics, label)),
            Cell(f"{scores['images']:,}"),
            Cell(mistakes(metrics, scores) or "–", is_text=True),
        ]
        for label, scores in metrics["unknown_classes"].items()
    ]
    return TextTable(
        f"{kind_of(metrics).name.capitalize()} that the model does not know",
        [kind_of(metrics).wording.noun.capitalize(), nouns_of(metrics).cases.capitalize(), "Taken for"],
        rows,
        [nouns_of(metrics).reword(kind_of(metrics).wording.unknown_classes)],
    )


def _change_table(metrics: dict[str, Any]) -> TextTable:
    change = metrics["change_from_test"]
    order = [name for name in (*_ERRORS, *_OVERALL, *_SEARCH) if name in change]
    order = shown_metrics(order, metrics)
    gaps = {
        f"{RATE_NAMES[name]} at the threshold, %": (name, gap)
        for name, gap in change.get("operating_point", {}).items()
    }
    gaps |= {heading_of(name): (name, change[name]) for name in order}
    gaps |= {
        f"Sensitivity: {class_name(metrics, label)}, %": ("sensitivity", gap)
        for label, gap in change["sensitivity"].items()
    }
    rows = [
        [Cell(title), *(Cell(metric_text(name, gap[side])) for side in ("against", "value")), _gap_cell(name, gap)]
        for title, (name, gap) in gaps.items()
    ]
    notes = [
        "The balanced metrics are means over the classes that both data sets have. The other metrics also change "
        "with the mix of classes. R@1 is measured against the training images. The 95% intervals are not "
        "corrected for multiple comparisons.",
        *["Unfamiliar images raise the differential's coverage."] * ("differential_coverage" in change),
    ]
    notes = list(map(nouns_of(metrics).reword, notes))
    split = "folds" if change["split"] == "folds" else "test split"
    return TextTable(f"Change from the run's own {split}", ["", f"Own {split}", "These data", "Change"], rows, notes)


def subgroup_tables(metrics: dict[str, Any]) -> list[TextTable]:
    return [
        table
        for title, column in metrics.get("subgroups", {}).items()
        for table in _tables_of_column(metrics, title, column)
    ]


def subgroup_remarks(metrics: dict[str, Any]) -> list[str]:
    """Return a remark on each subgroup that scores significantly lower, and each column that the embedding reveals."""
    remarks, nouns, noun = [], nouns_of(metrics), kind_of(metrics).wording.noun
    for title, column in metrics.get("subgroups", {}).items():
        for name, scores in column["values"].items():
            if sentences := _sentences_on_gaps(metrics, scores["gaps"]):
                remarks.append(f"Where {title} is {name}, {sentences[0][0].lower()}{' '.join(sentences)[1:]}")
        if column["intervals"].get("auroc_within_class", [0])[0] > 0.5:
            remarks.append(
                f"The model's features hold information on {title}. Even among {nouns.cases} of the same {noun}, they "
                f"predict {title} with an AUROC of {column['auroc_within_class']:.1%}, where guessing would give 50%. "
                f"So {title} could influence the model's results, although this does not show that it does."
            )
    return remarks


def _sentences_on_gaps(metrics: dict[str, Any], gaps: dict[str, Any]) -> list[str]:
    """Return what a subgroup's lower scores mean. Only a gap that the mix of classes cannot explain is called worse."""
    kind, others = kind_of(metrics), f"the other {nouns_of(metrics).cases}"

    def listing(named: dict[str, Any]) -> str:
        return ", ".join(f"{name} ({figures(gap)})" for name, gap in named.items())

    def figures(gap: dict[str, Any]) -> str:
        return " against ".join(metric_text(gap.get("key", ""), gap[side], "%") for side in ("value", "against"))

    lower = {
        _in_a_sentence(METRIC_NAMES[key]): gaps[key] | {"key": key}
        for key in ("sensitivity_at_threshold", "specificity_at_threshold", *kind.subgroup_metrics)
        if key in gaps and gaps[key]["verdict"] == _WORSE.get(key, "lower")
    }
    sentences = []
    if worse := {name: gap for name, gap in lower.items() if not gap.get("mix_may_explain")}:
        sentences.append(
            f"The model does worse than on {others}, even after allowing for the mix of labels: {listing(worse)}."
        )
    elif lower:
        (name, gap), *further = lower.items()
        sentences.append(
            f"The {name} is {gap['verdict']} than on {others} ({figures(gap)}), but a "
            "different mix of labels may explain that."
        )
        if same_mix := gap.get("same_mix"):
            score = metric_text(gap["key"], same_mix["against"], "%")
            sentences.append(f"With this subgroup's mix, {others} would score {score}.")
        if further:
            sentences.append(f"The mix may also explain the gap in {listing(dict(further))}.")
    if (bias := gaps.get("mean_signed_error", {})).get("mix_may_explain") is False:
        sentences.append(
            f"The predictions run {bias['verdict']} than for {others} with like true values: the bias is "
            f"{figures(bias | {'key': 'mean_signed_error'})}."
        )
    of_classes = {class_name(metrics, label): gap for label, gap in gaps.get("sensitivity", {}).items()}
    less, more = (
        {name: gap for name, gap in of_classes.items() if gap["verdict"] == side} for side in ("lower", "higher")
    )
    if less:
        higher = f", and higher for {listing(more)}" if more else ""
        sentences.append(f"The sensitivity is lower than on {others} for {listing(less)}{higher}.")
    return sentences


def _in_a_sentence(title: str) -> str:
    """Return a metric's title without its opening capital, unless the title begins with an abbreviation."""
    return title[0].lower() + title[1:] if title[1].islower() else title


def _tables_of_column(metrics: dict[str, Any], title: str, column: dict[str, Any]) -> Iterator[TextTable]:
    values = column["values"]
    names = [name for name in kind_of(metrics).subgroup_metrics if any(name in scores for scores in values.values())]
    rows = [
        [
            Cell(name),
            Cell(f"{scores['images']:,}"),
            *(_cell_with_arrow(scores, key, scores["gaps"].get(key)) for key in names),
        ]
        for name, scores in values.items()
    ]
    told = metric_cell(column, "auroc_within_class")
    nouns, noun = nouns_of(metrics), kind_of(metrics).wording.noun
    notes = [
        f"▲ and ▼ mark a significant difference from all other {nouns.cases}, corrected for the "
        f"{column['comparisons']:,} comparisons that were made for {title}. A subgroup scores lower if it has more of "
        "the labels that are hard to recognise, so a difference is marked only if it remains when both sides have the "
        "same mix of labels.",
        f"To check whether the model can tell {title} from {nouns.a_case}, a logistic regression predicted {title} "
        f"from the model's features, among {nouns.cases} of the same {noun}. Its AUROC was {told.value}% "
        f"({told.detail}), where guessing scores 50%. A high value means that the results could depend on {title}."
        if told.detail
        else f"There are too few {nouns.cases} to say whether the model's features hold information on {title}.",
    ]
    notes += [f"R@1 is for the search of the training {nouns.cases}."] * (column["protocol"] == "against_training")
    in_percent = set(names).isdisjoint(IN_OWN_UNIT)
    yield TextTable(
        f"By {title}" + ", %" * in_percent,
        [title, nouns.cases.capitalize(), *map(METRIC_NAMES.__getitem__ if in_percent else heading_of, names)],
        rows,
        notes,
    )

    if "operating_point" in metrics:
        cases = nouns_of(metrics).cases
        header = [title, f"Positive {cases}", f"Negative {cases}", *(f"{name}, %" for name in RATE_NAMES.values())]
        rows = [[Cell(name), *_at_operating_point(scores)] for name, scores in values.items()]
        yield TextTable(f"The operating point for {positive_name(metrics)}, by {title}", header, rows)

    labels = [label for label, scores in metrics.get("answers_per_class", {}).items() if scores["images"]]
    if 0 < len(labels) <= _MOST_CLASSES:
        rows = [[Cell(name), *(_sensitivity(scores, label) for label in labels)] for name, scores in values.items()]
        rows.insert(0, [Cell(title), *(Cell(class_name(metrics, label)) for label in labels)])
        if len(labels) > len(values):  # A page has room for more rows than columns.
            rows[0][0] = Cell(noun.capitalize())
            rows = list(map(list, zip(*rows, strict=True)))
        note = f"n is the number of the subgroup's {nouns.cases} that have the {noun}."
        yield TextTable(f"Sensitivity by {title}, %", [cell.value for cell in rows[0]], rows[1:], [note])


def _at_operating_point(subgroup: dict[str, Any]) -> list[Cell]:
    point = subgroup.get("operating_point", {})
    rates = zip(rate_cells(point), (subgroup["gaps"].get(f"{name}_at_threshold") for name in RATE_NAMES), strict=True)
    return [*count_cells(point), *(_with_arrow(cell, gap) for cell, gap in rates)]


def _sensitivity(subgroup: dict[str, Any], label: str) -> Cell:
    scores = subgroup.get("answers_per_class", {}).get(label, {})
    cell = _cell_with_arrow(scores, "sensitivity", subgroup["gaps"]["sensitivity"].get(label))
    return Cell(cell.value, cell.detail and f"{cell.detail}; n={scores['images']:,}")


def _cell_with_arrow(metrics: dict[str, Any], name: str, gap: dict[str, Any] | None) -> Cell:
    return _with_arrow(metric_cell(metrics, name), gap)


def _with_arrow(cell: Cell, gap: dict[str, Any] | None) -> Cell:
    verdict = gap["verdict"] if gap and not gap.get("mix_may_explain") else ""
    return Cell(_ARROWS.get(verdict, "") + cell.value, cell.detail)
