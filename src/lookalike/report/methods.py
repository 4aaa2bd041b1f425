"""Write the methods for a paper from a run's settings and results, with the references to cite."""

from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from lookalike.cache.run_data import read_run_split
from lookalike.config.settings import Config
from lookalike.data.dataset import SPLITS
from lookalike.data.nouns import Nouns, counts_of, nouns_of
from lookalike.errors import counted, in_words
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.report.model_description import model_sentences
from lookalike.report.operating_point import basis_of, positive_name
from lookalike.report.tables import SET_NAMES, SPLIT_NAMES
from lookalike.storage.run_folder import RunFolder

_WORKS = {
    "adsl": "Adiga V S, Dolz J, Lombaert H. Attention-based dynamic subspace learners for medical image analysis.",
    "a-grouping": "Xu X, Wang Z, Deng C, Yuan H, Ji S. Towards improved and interpretable deep metric learning via "
    "attentive grouping.",
    "diva": "Milbich T, Roth K, Bharadhwaj H, et al. DiVA: diverse visual feature aggregation for deep metric "
    "learning.",
    "dinov2": "Oquab M, Darcet T, Moutakanni T, et al. DINOv2: learning robust visual features without supervision. "
    "arXiv:2304.07193, 2023.",
    "convnext": "Liu Z, Mao H, Wu CY, et al. A ConvNet for the 2020s. arXiv:2201.03545, 2022.",
    "supcon": "Khosla P, Teterwak P, Wang C, et al. Supervised contrastive learning. arXiv:2004.11362, 2020.",
    "conformal": "Sadinle M, Lei J, Wasserman L. Least ambiguous set-valued classifiers with bounded error levels. "
    "J Am Stat Assoc 2019;114:223–234.",
    "wilson": "Wilson EB. Probable inference, the law of succession, and statistical inference. "
    "J Am Stat Assoc 1927;22:209–212.",
    "clustered roc": "Obuchowski NA. Nonparametric analysis of clustered ROC curve data. Biometrics 1997;53:567–578.",
}


@dataclass(frozen=True)
class RunData:
    """How much data a run was made from. A model that was trained elsewhere has no `splits`."""

    nouns: Nouns
    splits: dict[str, dict[str, int]]
    """The result of `counts_of` for each split that has any case."""
    is_labelled: bool

    @classmethod
    def of(cls, run: RunFolder, config: Config, evaluation: Evaluation | None = None) -> "RunData":
        """Count the run's cases and groups. An `evaluation` of the run's own data also gives their images."""
        if not run.split.exists():
            return cls(Nouns(), {}, True)
        own = evaluation if evaluation and evaluation.metrics["split"] != OTHER else None
        dataset, splits = own.dataset if own else read_run_split(run), {}
        for split in SPLITS:
            if len(rows := dataset.rows(split)):
                images = own.images.total_as_read(rows) if own else None
                splits[split] = counts_of([dataset.cases[row] for row in rows], images)
        nouns = Nouns.of(dataset.cases, config.data.case_kind.by, run.read_manifest().grouped_by)
        return cls(nouns, splits, any(case.label for case in dataset.cases))

    def sentences(self, metrics: dict[str, Any]) -> list[str]:
        """Return the sentences that count the cases, images and groups of each split, and those that were scored."""
        sizes = {split: self.nouns.count(counts) for split, counts in self.splits.items()}
        scored, sentences = metrics.get("split"), []
        if not self.is_labelled:
            totals = sum(map(Counter, self.splits.values()), Counter[str]())
            sentences.append(f"The run's data comprised {self.nouns.count(totals)}, with no labels.")
        elif sizes:
            sets = [f"a {SET_NAMES[split]} set of {size}" for split, size in sizes.items()]
            listing = ", ".join(sets[:-1]) + ", and " * (len(sets) > 1) + sets[-1]
            sentences.append(f"The {'model was developed with' if scored == OTHER else 'data comprised'} {listing}.")
        nouns, leaked = nouns_of(metrics), metrics.get("leaked_queries")
        if leaked:
            of_group = f", or came from the same {nouns.group} as any of those" * metrics["has_groups"]
            sentences.append(
                f"The metrics leave out {nouns.count({'cases': leaked}, SPLIT_NAMES[metrics['split']])} that leaked: "
                f"they were copies or near copies of {nouns.cases} that were used to develop the model{of_group}."
            )
        if scored == OTHER and (left_out := metrics["trained_images_left_out"] + metrics["near_copies_left_out"]):
            copies = counted(left_out, "copy or near copy", "copies or near copies")
            sentences.append(f"The evaluation left out {copies} of training {nouns.cases}.")
        if scored == "folds":
            sentences.append(f"All results come from {metrics['folds']}-fold cross-validation on the training set.")
        elif scored == OTHER and metrics["queries"]:
            sentences.append(f"All results are for other data: {nouns.count(metrics['counts'])}.")
        elif leaked and metrics["queries"]:
            sentences.append(f"All results are for the remaining {nouns.count(metrics['counts'])}.")
        elif scored in SET_NAMES and self.is_labelled and not leaked:
            sentences.append(f"All results are for the {SET_NAMES[scored]} set.")
        return sentences


class Methods:
    """The paragraphs of a paper's methods, by their titles, and the works that they cite."""

    def __init__(self, evaluation: Evaluation, run_data: RunData) -> None:
        self._evaluation, self._run_data, self._nouns = evaluation, run_data, nouns_of(evaluation.metrics)
        self._metrics, self._has_validation = evaluation.metrics, "val" in run_data.splits
        self.works: list[str] = []
        network, histories = evaluation.in_pytorch.network, evaluation.histories
        self._first = "first " * bool(network.learners)
        paragraphs = {
            "Data": self._data(),
            "Model": model_sentences(
                evaluation.config, network, histories, self._nouns, self._has_validation, self._cite
            ),
            "Predictions": self._predictions(),
            "Retrieval": self._retrieval(),
            "Statistics": self._statistics(),
        }
        self.paragraphs = {title: " ".join(sentences) for title, sentences in paragraphs.items() if sentences}

    def _cite(self, key: str | None) -> str:
        """Add a work to the references if it is new, and return its citation, such as " [2]"."""
        if key is None:
            return ""
        self.works += [_WORKS[key]] * (_WORKS[key] not in self.works)
        return f" [{self.works.index(_WORKS[key]) + 1}]"

    def _data(self) -> list[str]:
        metrics, nouns = self._metrics, self._nouns
        sentences = self._run_data.sentences(metrics)
        if not metrics["has_groups"]:
            sentences.append(f"The {nouns.cases} were not grouped by patient.")
        elif nouns.group == "group":
            source = metrics["grouped_by"] or "an id"
            sentences.append(f"A group is a set of {nouns.cases} that belong together, according to {source}.")
        if metrics["has_groups"] and metrics["split"] in ("val", "test") and not metrics["leaked_queries"]:
            earlier = "training or validation" if metrics["split"] == "test" else "training"
            sentences.append(f"No {nouns.group} of the {SET_NAMES[metrics['split']]} set was in the {earlier} set.")
        return [*sentences, f"The analysis used lookalike {version('lookalike')}."]

    def _predictions(self) -> list[str]:
        metrics, nouns, kind, sentences = self._metrics, self._nouns, self._evaluation.dataset.kind, []
        if "accuracy" in metrics:
            sentences.append(
                f"The probability of each {kind.wording.noun} came from a weighted sum of logistic regressions, which "
                f"were fitted to the embedding and, separately, to the {self._first}backbone's features."
            )
        is_calibrated = self._has_validation and not self._evaluation.config.budget.refit
        if "differential_size" in metrics and (is_calibrated or metrics.get("is_recalibrated")):
            source = "a separate labelled sample" if metrics.get("is_recalibrated") else "the validation set"
            sentences.append(
                f"The probabilities were calibrated on {source}. That set was also used to derive a "
                f"differential, the list of {kind.name} that cannot be ruled out for {nouns.a_case}, by "
                f"class-conditional conformal prediction with a target coverage of 90%{self._cite('conformal')}."
            )
        if "equal_priors" in metrics:
            sentences.append(
                "For the results with equal priors, the probabilities were adjusted by Bayes' rule so that they no "
                f"longer depended on how common each {kind.wording.noun} was."
            )
        if "operating_point" in metrics:
            sentences.append(
                f"At the operating point, {nouns.a_case} was called positive if its probability of "
                f"{positive_name(metrics)} reached a threshold. "
                f"{basis_of(metrics)} It was corrected for the size of that sample and for the correlation between "
                f"{nouns.cases} of one {nouns.group}, so that this goal is met on average in new {nouns.cases}."
            )
        if "target" in metrics:
            sentences.append(
                f"The value of {metrics['target']} was predicted by ridge regression on the embedding and on the "
                f"{self._first}backbone's features. Its mean absolute error was compared with that of always "
                "predicting the median of the training set."
            )
        if "interval_coverage" in metrics:
            sentences.append(
                "The validation set was used to choose the penalties and weights of the two regressions, and to derive "
                "prediction intervals with a target coverage of 90% by split conformal prediction"
                f"{f', in which each {nouns.group} counted once' if metrics['has_groups'] else ''}."
            )
        if "kappa" in metrics:
            sentences.append("Quadratic kappa and the mean error were computed from the rounded expected grade.")
        if metrics.get("unfamiliar_share"):
            sentences.append(nouns.reword(f"Images unlike the training images got {kind.wording.unfamiliar}."))
        return sentences

    def _retrieval(self) -> list[str]:
        metrics, nouns, sentences = self._metrics, self._nouns, []
        split, searched = SPLIT_NAMES[metrics["split"]], []
        searched += [f"the other {split} {nouns.cases}"] * ("recall_at_1" in metrics)
        searched += [f"the training {nouns.cases}"] * ("against_training" in metrics["protocols"])
        searched += ["the run's gallery"] * ("against_gallery" in metrics["protocols"])
        if searched:
            without = f"{nouns.cases} of the query's own {nouns.group} and " if metrics["has_groups"] else ""
            sentences.append(
                f"Each {split} {nouns.case} served as a query, for which {' and, separately, '.join(searched)} were "
                f"ranked by cosine similarity. The ranking left out {without}duplicates of the query."
            )
        if searched and any("untrained" in systems for systems in metrics["protocols"].values()):
            baseline = "earlier model" if self._evaluation.config.start_from else f"{self._first}backbone"
            sentences.append(f"The {baseline}, as it was before any training on these data, served as a baseline.")
        if relevance := self._evaluation.dataset.kind.wording.relevance:
            sentences.append(nouns.reword(relevance))
        return sentences

    def _statistics(self) -> list[str]:
        metrics, sentences = self._metrics, []
        unit = self._nouns.groups if metrics["has_groups"] else "sets of duplicates"
        if metrics["intervals"]:
            sentences.append(
                f"The 95% confidence intervals of proportions and of mean scores are Wilson score intervals"
                f"{self._cite('wilson')} at the effective sample size, which came from a cluster-robust variance with "
                f"{unit} as the clusters. That variance is unreliable if the clusters are few, so each interval was "
                f"widened where necessary to allow that a share 3.84 / (G + 3.84) of all {unit} scores 0% or 100%, "
                "where G is Kish's effective number of clusters behind the metric. The intervals are therefore not "
                "symmetric, and equal values can have different intervals. For balanced metrics, the intervals of the "
                "parts were combined by Newcombe's method, and widened where necessary to include the normal interval."
            )
        if "nmi" in metrics["intervals"]:
            sentences.append(f"The intervals of NMI and F1 come from a bootstrap with 1,000 resamples of {unit}.")
        if "target" in metrics:
            sentences.append(
                "For the errors and R², the intervals instead use cluster-robust standard errors and Student's t, on a "
                "logarithmic scale except for the bias."
            )
        if "auroc" in metrics:
            sentences.append(
                "The variance of the area under the ROC curve was estimated by DeLong's method, as extended to "
                f"clustered data{self._cite('clustered roc')}."
            )
        if "differs" in metrics.get("shift", {}):
            adjusted = "adjusted for the labels and " * ("target" not in metrics)
            sentences.append(
                f"The mean backbone features of these {self._nouns.cases} were compared with those of the training "
                f"set by Dempster's test, {adjusted}with {unit} as the units."
            )
        if subgroups := metrics.get("subgroups"):
            sentences.append(
                f"Each subgroup by {in_words(subgroups)} was compared with all other {self._nouns.cases}, with "
                "Bonferroni's correction within each variable. A significant gap in an overall metric was tested again "
                "after direct standardisation to the subgroup's mix of labels, unless the metric already counts every "
                "class equally."
            )
        return sentences
