"""The sentences of a comparison: its conclusion, what was compared and how, its warnings and its remarks."""

from statistics import mean
from typing import Any

from lookalike.config.options import UNTRAINED
from lookalike.data.nouns import nouns_of
from lookalike.errors import counted, in_words
from lookalike.metrics.trivial import METRIC_TITLES, kind_of
from lookalike.report.comparison_tables import Row, ranked
from lookalike.report.tables import NO_GROUPS, SET_NAMES, SPLIT_NAMES, SYNTHETIC, metric_text

_METHODS = {
    "auto": "lookalike's default method, which learns both to predict the labels and to find cases with the same label",
    "single": "metric learning with one embedding: images with the same label are pulled together, and others apart",
    "classifier": "a network that is trained only to name the label, as in ordinary image classification",
    "dcml": "metric learning with a fixed number of subspaces, each trained on its own cluster of the images",
    "dsl": "metric learning that adds a subspace whenever validation stalls",
    "adsl": "metric learning that attends to part of the image, and adds a subspace whenever validation stalls",
    "a-grouping": "metric learning with several subspaces, each of which attends to its own region of the image",
    "diva": "metric learning with further tasks, which keep features that the labels do not require",
    UNTRAINED: "the pretrained network without any training on these data, as a baseline that shows what training adds",
}
# A finished run of the method "untrained" is more than the row of that name in a comparison of methods.
_UNTRAINED_RUN = (
    "the pretrained network with its weights unchanged. Its features were decorrelated and scaled to equal variance "
    "(whitened) on these data without the labels, and by default include a part for appearance. Its results therefore "
    "differ from those of the “Untrained backbone” in a run's report, which has neither step"
)
# What the metrics measure whose titles a clinician may not know. The conclusion explains those that it names.
_MEANINGS = {
    "balanced_recall_at_1": "Balanced R@1 is how often the most similar image has the right class, with every class "
    "counted equally.",
    "recall_at_1": "R@1 is how often the most similar image has the right class.",
    "ndcg_at_10": "The score nDCG@10 says how well the labels of the ten most similar images match.",
    "nmi": "NMI says how well clusters of similar images agree with the classes.",
    "balanced_accuracy": "Balanced accuracy is how often the predicted class is right, with every class counted "
    "equally.",
}
_MOST_ROWS_IN_WORDS = 3
_ADDED_VARIANCE = ". The variance between the {} is added to the bootstrap's, with Welch's degrees of freedom."


def comparison_conclusion(result: dict[str, Any]) -> str:
    """Return a paragraph whose first sentence names the best row, or says that no row is shown to be the best."""
    (best, *others), metric = ranked(result["rows"]), result["judged"][0]
    if not others:
        return f"Only “{best['name']}” has a result, so there is nothing to compare."
    noun, title = "run" if result.get("finished_runs") else "method", METRIC_TITLES[metric]
    tied = [row for row in others if row["tied_with_best"]]
    value, next_value = (metric_text(metric, mean(row["values"][metric]), "%") for row in (best, others[0]))
    figures = f"{value}, against {next_value} for “{others[0]['name']}”"
    if not tied and not _has_one_seed(result, best):
        opening = f"“{best['name']}” is the best {noun} by {title}: {figures}. That lead is unlikely to be chance."
        return " ".join([opening, *_against_baseline(result), *_meanings(result)])
    sentences = [f"No {noun} is shown to be the best. “{best['name']}” has the best {title}: {figures}."]
    if not tied:
        sentences.append(
            "The choice of cases does not explain that lead, but there are too few seeds to tell whether "
            "another training would repeat it."
        )
    for reason in dict.fromkeys(row["too_few"] for row in tied):
        names = in_words(f"“{row['name']}”" for row in tied if row["too_few"] == reason)
        sentences.append(
            f"There are too few {reason} to tell it from {names}."
            if reason
            else f"Its lead over {names} could be due to chance."
        )
    if tied and (beaten := [f"“{row['name']}”" for row in others if not row["tied_with_best"]]):
        sentences.append(f"Its lead over {in_words(beaten)} is unlikely to be chance.")
    return " ".join([*sentences, *_against_baseline(result), *_meanings(result)])


def _clear_differences(result: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return by row the verdicts "better" and "worse" against the baseline, in all metrics but the one that ranks."""
    rows = ranked(result["rows"]) if len(result["rows"]) <= _MOST_ROWS_IN_WORDS else []
    return {
        row["name"]: {
            name: verdict
            for name in result["judged"][1:]
            if (verdict := row["differences"][name]["corrected_verdict"]) in ("better", "worse")
        }
        for row in rows
        if row["differences"]
    }


def _against_baseline(result: dict[str, Any]) -> list[str]:
    sentences = []
    for row, verdicts in _clear_differences(result).items():
        parts = [
            f"{verdict} in {in_words(titles)}"
            for verdict in ("better", "worse")
            if (titles := [METRIC_TITLES[name] for name in verdicts if verdicts[name] == verdict])
        ]
        if parts:
            sentences.append(f"Compared with “{result['baseline']}”, “{row}” is {', and '.join(parts)}.")
    if _clear_differences(result) and not sentences and result["judged"][1:]:
        return [f"In the other metrics, every difference from “{result['baseline']}” could be due to chance."]
    return sentences


def _meanings(result: dict[str, Any]) -> list[str]:
    named = {result["judged"][0], *(name for verdicts in _clear_differences(result).values() for name in verdicts)}
    return [nouns_of(result).reword(_MEANINGS[name]) for name in result["judged"] if name in named & _MEANINGS.keys()]


def described_rows(result: dict[str, Any]) -> dict[str, str]:
    """Return a plain description of each compared method, table of settings or finished run, by its name."""
    descriptions = {}
    for row in result["rows"]:
        text = _METHODS.get(row["method"] or row["family"], "your own settings for the default method")
        if result.get("finished_runs"):
            text = _UNTRAINED_RUN if row["method"] == UNTRAINED else text
            text = f"the method “{row['method']}” on the backbone {row['backbone']}. That is {text}"
        elif row["method"] not in (None, row["family"]):
            text = f"your own settings for the method “{row['method']}”. That is {text}"
        elif row["method"] == "auto":
            text += ". Here it trains one network by default, whereas `lookalike run` may join several and score higher"
        descriptions[row["family"]] = text
    return descriptions


def comparison_methods(result: dict[str, Any]) -> str:
    """Return a paragraph on how the rows were trained, scored and tested."""
    nouns, counts = nouns_of(result), {"cases": result["queries"]}
    counts |= {"groups": result["groups"]} if result["has_groups"] else {}
    cases = nouns.count(counts, "held-out" if result["folds"] else SPLIT_NAMES[result["split"]])
    unit = f"whole {nouns.groups}" if result["has_groups"] else f"the {nouns.cases}"
    if result.get("finished_runs"):
        sentences = [
            f"The finished models were scored on the {cases} that the runs have in common, none of which was used to "
            "train any of the models.",
        ]
        ending = "."
    else:
        seeds = max(len(set(row["seeds"])) for row in result["rows"])
        folds = f", in each of {result['folds']} cross-validation folds" if result["folds"] else ""
        sentences = [
            *_data_sentences(result),
            f"Each trained method started from the published network {result['backbone']}, and was trained "
            f"for {result['steps']:,} steps, each on one small batch of {nouns.cases}. "
            + (f"That was done {seeds} times with different random seeds" if seeds > 1 else "That was done once")
            + f"{folds}. All models were scored on the same {cases}.",
        ]
        ending = _ADDED_VARIANCE.format("folds" if folds else "seeds") if folds or seeds > 1 else "."
    without = f"those of its own {nouns.group}" if result["has_groups"] else "its duplicates"
    return " ".join(
        [
            *sentences,
            f"To score the search, each of these {nouns.cases} in turn was a query, for which the others were ranked "
            f"by similarity, leaving out {without}.",
            *_prediction_sentences(result),
            f"The interval of each difference comes from a paired bootstrap with 1,000 resamples of {unit}{ending}",
            f"The intervals are widened by Bonferroni's correction for {counted(result['comparisons'], 'comparison')}.",
        ]
    )


def _data_sentences(result: dict[str, Any]) -> list[str]:
    nouns, kind = nouns_of(result), kind_of(result)
    sets = [f"a {SET_NAMES[split]} set of {nouns.count(counts)}" for split, counts in result["counts"].items()]
    labels = f"The labels were {counted(result['class_count'], kind.wording.noun, kind.name)}."
    return [labels] * kind.predicts_classes + ([f"All methods used {' and '.join(sets)}."] if sets else [])


def _prediction_sentences(result: dict[str, Any]) -> list[str]:
    if {"auroc", "mean_error"}.isdisjoint(result["judged"]):
        return []
    regression = "logistic" if kind_of(result).predicts_classes else "ridge"
    return [
        f"Each model's predictions come from a {regression} regression that was fitted to its features of the training "
        f"{nouns_of(result).cases}, so even a network without training has predictions."
    ]


def comparison_warnings(result: dict[str, Any]) -> list[str]:
    """Return the warnings that must be shown with a comparison's metrics in every output format."""
    warnings = [
        f"{failure['name']}, seed {failure['seed']}, failed: {failure['reason']}" for failure in result["failures"]
    ]
    warnings += [SYNTHETIC] * result["synthetic"] + [NO_GROUPS] * (not result["has_groups"]) + result["warnings"]
    if any(_has_one_seed(result, row) for row in result["rows"]):
        warnings.append(
            "With one seed, the intervals cover the sampling of images but not the variation between trainings, so "
            "they are too narrow."
        )
    return warnings


def comparison_remarks(result: dict[str, Any]) -> list[str]:
    compared, remarks = [row for row in result["rows"] if row["differences"]], []
    if not compared:
        remarks.append(f"The baseline {result['baseline']} has no result, so no differences are given.")
    if few := {row["differences"][name]["too_few"] for row in compared for name in result["judged"]} - {None}:
        remarks += [
            f"Where there are too few {what} to tell, the variation between trainings is known so poorly that no "
            f"useful interval can be given. Repeat the command with more --{what}."
            for what in sorted(few)
        ]
    if result.get("finished_runs"):
        remarks.append(
            "The verdicts hold only for these models. Training involves chance, so training them again could change "
            "the order. To compare methods over several trainings, use `lookalike compare DATA`."
        )
    elif result["folds"]:
        remarks.append(
            "Each fold chose its model on a separate validation split. The best row's score is a little "
            "optimistic, since that row was picked from several."
        )
    elif result["split"] == "test":
        remarks.append(
            "These test results can be reported as a comparison. But if you pick a method by them, its score is a "
            "little optimistic. To avoid that, choose on the validation set, with the option --on val."
        )
    return remarks


def _has_one_seed(result: dict[str, Any], row: Row) -> bool:
    return not result["folds"] and len(row["seeds"]) == 1
