"""Write the model card, which tells someone who receives the model how it was made and what its limits are.

The card names no image and no group.
"""

from pathlib import Path
from typing import Any

from lookalike.cache.run_data import read_run_split
from lookalike.config.settings import Config
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import SPLITS, Dataset, class_counts
from lookalike.data.nouns import Nouns, nouns_of
from lookalike.inference.description import Architecture
from lookalike.networks.network import Network
from lookalike.report.drawing import written
from lookalike.report.methods import RunData
from lookalike.report.model_description import model_sentences
from lookalike.report.prediction_tables import answer_tables, subgroup_remarks, subgroup_tables
from lookalike.report.summary import summary_lines
from lookalike.report.tables import (
    METRIC_NAMES,
    NO_GROUPS,
    SYNTHETIC,
    Cell,
    TextTable,
    class_table,
    leak_tables,
    markdown,
    markdown_text,
    metric_cell,
    protocol_tables,
)
from lookalike.storage.atomic import write_text
from lookalike.storage.manifest import Manifest, Round
from lookalike.storage.run_folder import RunFolder
from lookalike.training.loop import best_round

_LIMITS = [
    "The model is a research tool, not a medical device. Do not base a diagnosis or a treatment on it.",
    "The metrics hold for images like the evaluated ones. With another scanner, site or population, the model can "
    "do worse without any warning.",
    "A search always returns the nearest cases, even for an image of a class that the model has never seen.",
    "An explanation shows the positions at which the network collects its evidence. The structures that give this "
    "evidence may lie elsewhere in the image.",
]
_EMPHASIS = (
    "The search favours cases of the query's likeliest class, so neighbours tend to agree with each other even when "
    "they are wrong. Use `lookalike predict` to see how confident the model is."
)


def write_card(
    run: RunFolder,
    config: Config,
    network: Network,
    metrics: dict[str, Any] | None = None,
    names: ClassNames | None = None,
    file: Path | None = None,
    run_data: RunData | None = None,
) -> None:
    """Write the model card, with the `metrics` of an evaluation or else with the validation metrics from training."""
    dataset, manifest = read_run_split(run), run.read_manifest()
    histories, run_data = manifest.histories, run_data or RunData.of(run, config)
    if metrics:
        tables = [*answer_tables(metrics).values(), *subgroup_tables(metrics), *protocol_tables(metrics)]
        tables += [class_table(metrics)] if "per_class" in metrics else []
        tables += leak_tables(metrics)
        warnings = [warning for warning in metrics["warnings"] if warning not in metrics["alarms"]]
        warnings += subgroup_remarks(metrics)
    else:
        tables = [_validation_table(manifest)] if histories else []
        warnings = [SYNTHETIC] * config.data.synthetic + run.warnings_for_results()
    checked = "The model was not checked for differences between groups of people, such as by age, sex or skin type."
    if metrics and "subgroups" in metrics:
        checked = f"The model was checked for differences by {', '.join(metrics['subgroups'])}, and by nothing else."
    grouped_by = metrics.get("grouped_by") if metrics else manifest.grouped_by
    nouns = nouns_of(metrics) if metrics else run_data.nouns
    protocol = _protocol(config, dataset, metrics or {}, trained=network.description.method != "untrained")
    sections = {
        "Summary": "".join(f"{markdown_text(line)}\n\n" for line in summary_lines(metrics))[:-1] if metrics else "",
        "Model": _bullet_list(_model(config, network, histories, run_data)),
        "Data": markdown_text(" ".join(run_data.sentences(metrics or {})))
        + f"\n\n{markdown(_data_table(config, dataset, names or ClassNames(), run_data.nouns))}",
        "Protocol": _bullet_list(
            [*map(nouns.reword, protocol), *[f"The {nouns.cases} were grouped by {grouped_by}."] * bool(grouped_by)]
        ),
        "Metrics": "\n".join(filter(None, [_bullet_list(warnings), *map(markdown, tables)]))
        + "None were measured.\n" * (not tables),
        "Limits": _bullet_list([*_LIMITS, checked, *([_EMPHASIS] if network.description.emphasises else [])]),
        "Licence": _bullet_list(_licence(config, network)),
    }
    body = "".join(f"\n## {title}\n\n{text}" for title, text in sections.items() if text)
    alarms = "".join(f"\n**{markdown_text(alarm)}**\n" for alarm in (metrics["alarms"] if metrics else ()))
    write_text(
        file or run.card,
        f"# Model card\n\nAn image similarity model. {written()}\n{alarms}{body}",
    )


def _bullet_list(texts: list[str]) -> str:
    return "".join(f"- {markdown_text(text)}\n" for text in texts)


def _model(config: Config, network: Network, histories: list[list[Round]], run_data: RunData) -> list[str]:
    return [
        *model_sentences(config, network, histories, run_data.nouns, "val" in run_data.splits, cite=lambda _: ""),
        *["The data and the limits of the earlier model also apply to this one."] * bool(config.start_from),
        *map(run_data.nouns.reword, network.description.label_kind.card_sentences()),
    ]


def _data_table(config: Config, dataset: Dataset, names: ClassNames, nouns: Nouns) -> TextTable:
    counts = class_counts(dataset)
    rows = [
        [Cell(names(label) or "no label"), *(Cell(f"{counts[label, split]:,}") for split in SPLITS)]
        for label in dataset.kind.in_order({label for label, _ in counts})
    ]
    return TextTable(
        f"{nouns.cases.capitalize()} in {'a synthetic data set' if config.data.synthetic else 'these data'}",
        [dataset.kind.wording.noun.capitalize(), *SPLITS],
        rows,
    )


def _protocol(config: Config, dataset: Dataset, metrics: dict[str, Any], trained: bool) -> list[str]:
    grouped, is_other = metrics.get("has_groups", dataset.has_groups), metrics.get("split") == "other"
    return [
        *[
            "The metrics below were not measured on the data above, but on other data, which the report beside "
            "this card describes."
        ]
        * is_other,
        "Each image is a query, and the others are ranked by cosine similarity. Any brackets hold 95% intervals.",
        "A query never retrieves its own group." if grouped else NO_GROUPS,
        *(_use_of_splits(config, dataset, trained) if dataset.classes() else []),
    ]


def _use_of_splits(config: Config, dataset: Dataset, trained: bool) -> list[str]:
    if not len(dataset.rows("val")):
        return [
            "There were too few labels for a validation split. Each fold was scored by a model that had not seen it."
        ]
    trained_on, tested = set(dataset.classes("train")), set(dataset.classes("test"))
    share = "All" if tested <= trained_on else "Some" if tested & trained_on else "None"
    return [
        f"{share} of the test split's {dataset.kind.class_noun} occur in the training split.",
        "The validation split chose the model, and the test split took no part in any choice."
        if config.trains
        else "The validation split was used only to calibrate the predictions.",
        *(
            ["The model was then trained again, on the training and validation splits together."]
            if trained and config.budget.refit
            else []
        ),
    ]


def _validation_table(manifest: Manifest) -> TextTable:
    history = manifest.history
    systems = {"Trained": manifest.joined or history[best_round(history)].metrics}
    if manifest.untrained:
        systems["Untrained backbone"] = manifest.untrained
    rows = [
        [Cell(METRIC_NAMES[name]), *(metric_cell(metrics, name) for metrics in systems.values())]
        for name in history[0].metrics
    ]
    return TextTable(
        "Validation metrics, which are optimistic because they were used to choose the model", ["%", *systems], rows
    )


def _licence(config: Config, network: Network) -> list[str]:
    def licence_of(architecture: Architecture) -> str:
        if not config.backbone.pretrained:
            return "Training started from random weights."
        if architecture.licence:
            return f"The starting weights, {architecture.name}, are published under the licence {architecture.licence}."
        return (
            f"No licence was found beside the starting weights, {architecture.name}. Look it up where the weights "
            "are published, before you use the model."
        )

    learners = [network, *(added.network for added in network.learners)]
    return [
        *dict.fromkeys(licence_of(learner.description.architecture) for learner in learners),
        "The terms of the training data, and of the backbone's own training data, may also restrict the use of "
        "this model.",
    ]
