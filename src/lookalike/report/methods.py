"""Write a methods paragraph for a paper from a run's settings and results, with the references to cite."""

from collections import Counter
from importlib.metadata import version

from lookalike.errors import counted
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.report.tables import SPLIT_NAMES
from lookalike.training.loop import steps_of_best

_WORKS = {
    "adsl": "Adiga V S, Dolz J, Lombaert H. Attention-based dynamic subspace learners for medical image analysis.",
    "a-grouping": "Xu X, Wang Z, Deng C, Yuan H, Ji S. Towards improved and interpretable deep metric learning via "
    "attentive grouping.",
    "diva": "Milbich T, Roth K, Bharadhwaj H, et al. DiVA: diverse visual feature aggregation for deep metric "
    "learning.",
    "dinov2": "Oquab M, Darcet T, Moutakanni T, et al. DINOv2: learning robust visual features without supervision. "
    "arXiv:2304.07193, 2023.",
    "supcon": "Khosla P, Teterwak P, Wang C, et al. Supervised contrastive learning. arXiv:2004.11362, 2020.",
    "conformal": "Sadinle M, Lei J, Wasserman L. Least ambiguous set-valued classifiers with bounded error levels. "
    "J Am Stat Assoc 2019;114:223–234.",
    "wilson": "Wilson EB. Probable inference, the law of succession, and statistical inference. "
    "J Am Stat Assoc 1927;22:209–212.",
    "clustered roc": "Obuchowski NA. Nonparametric analysis of clustered ROC curve data. Biometrics 1997;53:567–578.",
}
# The key in `_WORKS` of the paper that each head, schedule, objective or loss comes from.
_PARTS = {"gate": "adsl", "dynamic": "adsl", "query": "a-grouping", "diva": "diva", "supcon": "supcon"}


class Methods:
    def __init__(self, evaluation: Evaluation, run_counts: Counter[str]) -> None:
        """`run_counts` counts the images in each split of the run, and is empty for a model trained elsewhere."""
        self._evaluation, self._counts = evaluation, run_counts
        self.works: list[str] = []
        self.text = " ".join([*self._data(), *self._model(), *self._scoring()])

    def _cite(self, key: str | None) -> str:
        """Add a work to the references if it is new, and return its citation, such as " [2]"."""
        if key is None:
            return ""
        self.works += [_WORKS[key]] * (_WORKS[key] not in self.works)
        return f" [{self.works.index(_WORKS[key]) + 1}]"

    def _part(self, name: str) -> str:
        return f"“{name}”{self._cite(_PARTS.get(name))}"

    def _data(self) -> list[str]:
        counts, metrics = self._counts, self._evaluation.metrics
        sentences = [f"Images were analysed with lookalike {version('lookalike')}."]
        if counts["val"]:
            sentences.append(
                f"The model was developed on {counts['train']:,} training and {counts['val']:,} validation images"
                + ("." if metrics["split"] == OTHER else f", with {counts['test']:,} test images held out.")
            )
        if metrics["split"] == OTHER:
            left_out = metrics["trained_images_left_out"] + metrics["near_copies_left_out"]
            sentences.append(
                f"The model was evaluated on {len(self._evaluation.rows):,} other images"
                + (
                    f", after leaving out {counted(left_out, 'copy or near copy', 'copies or near copies')} of "
                    "training images."
                    if left_out
                    else "."
                )
            )
        if leaked := metrics.get("leaked_queries"):
            sentences.append(
                f"{leaked:,} {SPLIT_NAMES[metrics['split']]} images shared a group or a duplicate with images that "
                "were used to develop the model, and were left out of the metrics."
            )
        elif metrics["has_groups"] and metrics["split"] in ("val", "test"):
            sentences.append(
                "No evaluated image shared a group (patient or lesion) with an image that was used to develop the "
                "model."
            )
        elif not metrics["has_groups"]:
            sentences.append("Images were not grouped by patient.")
        return sentences

    def _model(self) -> list[str]:
        evaluation, config = self._evaluation, self._evaluation.config
        model, views = evaluation.encoder.description, evaluation.encoder.views
        name = model.architecture.name
        backbone = f"the backbone {name}{self._cite('dinov2' if 'dinov2' in name.lower() else None)}"
        size = sum(evaluation.encoder.subspaces.sizes)
        sentences = [
            f"Each image was embedded at {views.height}×{views.width} pixels in {size} dimensions, with {backbone}."
        ]
        if model.method == "untrained":
            sentences.append(
                "Training did not improve on the backbone in validation, so the backbone"
                if evaluation.history
                else "The backbone"
            )
            sentences.append("was used without training.")
        elif evaluation.history:
            start = "an earlier model" if config.start_from else "published" if config.backbone.pretrained else "random"
            parts = [
                f"the head {self._part(config.head['name'])}",
                f"the objective {self._part(config.objective['name'])}",
            ]
            parts += [f"the loss {self._part(loss['name'])}" for loss in [config.objective.get("loss")] if loss]
            sentences.append(
                f"The model was trained from {start}{'' if config.start_from else ' weights'}, cut after stage "
                f"{model.backbone.stage} and with {counted(model.backbone.frozen, 'stage')} frozen, "
                f"by the method “{config.method}”: {', '.join(parts)} "
                f"and the schedule {self._part(config.schedule['name'])}. The optimiser was "
                f"{config.optimiser.kind.replace('adam', 'Adam').replace('w', 'W')} at a learning rate of "
                f"{config.optimiser.rate:g}, on batches of {config.batch.size}, with seed {config.seed}."
            )
            steps = steps_of_best(evaluation.history)
            opening = "The best validation score was reached after" if self._counts["val"] else "Training took"
            sentences.append(f"{opening} {steps:,} steps.")
            sentences += ["The training was then repeated on the training and validation images."] * config.budget.refit
        if relevance := evaluation.dataset.kind.wording.relevance:
            sentences.append(relevance)
        if model.appearance:
            sentences.append(
                f"Appearance features, fitted without labels, made up {model.appearance.share:.0%} of the similarity."
            )
        return sentences

    def _scoring(self) -> list[str]:
        metrics, sentences = self._evaluation.metrics, []
        if metrics["split"] == "folds":
            sentences.append(f"The metrics come from {metrics['folds']}-fold cross-validation.")
        if "accuracy" in metrics:
            sentences.append(
                "Class probabilities came from logistic regression on the embedding and on the backbone's features."
            )
        if "differential_size" in metrics and self._counts["val"] and not self._evaluation.config.budget.refit:
            sentences.append(
                "The probabilities were calibrated on the validation images, from which the differential was also "
                "set by "
                f"class-conditional conformal prediction at 90%{self._cite('conformal')}."
            )
        if "kappa" in metrics:
            sentences.append("Quadratic kappa and the mean error were computed from the rounded expected grade.")
        if metrics.get("unfamiliar_share"):
            got = self._evaluation.dataset.kind.wording.unfamiliar
            sentences.append(
                f"Images unlike the training images got {got} as negative for every class, and as ruling none out."
            )
        if "recall_at_1" in metrics:
            without = "its own group and duplicates" if metrics["has_groups"] else "its duplicates"
            split = SPLIT_NAMES[metrics["split"]]
            sentences.append(
                f"For retrieval, each {split} image ranked the others by cosine similarity, without {without}."
            )
        if {"against_training", "against_gallery"} & set(metrics["protocols"]):
            sentences.append(
                "The images also searched the run's gallery."
                if "recall_at_1" in metrics
                else "For retrieval, the images searched the run's gallery."
            )
        if metrics["intervals"]:
            unit = "groups" if metrics["has_groups"] else "sets of duplicates"
            sentences.append(
                f"Intervals are 95% score intervals{self._cite('wilson')}, allowing for correlation within {unit}."
            )
        if "auroc" in metrics:
            sentences.append(
                f"The variance of an AUROC came from the cases' placement values{self._cite('clustered roc')}."
            )
        if subgroups := metrics.get("subgroups"):
            sentences.append(
                f"Subgroups by {', '.join(subgroups)} were each compared with all other images, with Bonferroni's "
                "correction."
            )
        return sentences
