"""Describe a model and its training in the words of a journal, for the report's methods and for the model card."""

from collections.abc import Callable

from lookalike.config.settings import Config
from lookalike.data.nouns import Nouns
from lookalike.errors import counted
from lookalike.networks.network import Network
from lookalike.storage.manifest import Round
from lookalike.training.loop import steps_of_best

Cite = Callable[[str | None], str]
"""A function that takes the key of a work in `report.methods`, or None, and returns its citation, such as " [2]"."""

# The words for each built-in part, with the key of the work that it comes from.
_HEADS = {
    "average": ("average pooling", None),
    "gate": ("attention-weighted average pooling", "adsl"),
    "query": ("attention pooling with learned queries", "a-grouping"),
    "mask": ("pooling under learned spatial masks", "a-grouping"),
    "channel": ("average pooling with squeeze-and-excitation weights", "a-grouping"),
    "separate": ("average pooling in separately trained branches", None),
}
_LOSSES = {
    "supcon": ("a supervised contrastive loss", "supcon"),
    "contrastive": ("a contrastive loss", None),
    "triplet": ("a triplet loss", None),
    "margin": ("a margin loss", None),
    "binomial": ("a binomial deviance loss", None),
}
_OBJECTIVES = {
    "metric": ("{loss}", None),
    "proxy": ("{loss} plus a cross-entropy loss on the cosine similarities to learned class vectors", None),
    "classifier": ("a cross-entropy loss", None),
    "diva": ("the multi-task loss of DiVA", "diva"),
}
_SCHEDULES = {
    "clustered": ("a fixed number of subspaces, each of which was trained on one cluster of the data", None),
    "dynamic": ("subspaces, of which one was added whenever the validation score stopped improving", "adsl"),
}
_OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}


def model_sentences(
    config: Config, network: Network, history: list[Round], nouns: Nouns, has_validation: bool, cite: Cite
) -> list[str]:
    """Return the sentences on the network, on its training, and on how it measures similarity."""
    model, views = network.description, network.views
    name, is_trained = model.architecture.name, model.method != "untrained"
    backbone = f"the DINOv2 vision transformer{cite('dinov2')} ({name})" if "dinov2" in name.lower() else name
    depth = f", cut to its first {_layers(network, stage)}" if is_trained and (stage := model.backbone.stage) else ""
    pooled = f"all {nouns.images} of {nouns.a_case}" if nouns.case != "image" else "an image"
    head = f" by {_part(_HEADS, 'head', model.head['name'], cite)}" if is_trained and model.head else ""
    sentences = [
        f"{nouns.images.capitalize()} were resized to {views.height}×{views.width} pixels. The backbone, which "
        f"extracted their features, was {backbone}{depth}.",
        f"The features of {pooled} were combined{head} into one embedding, a vector of {network.subspaces.dim} "
        f"numbers. The similarity of two {nouns.cases} was the cosine of their embeddings.",
    ]
    if model.appearance:
        sentences.append(
            f"In the embedding, {model.appearance.dim} numbers described appearance. They were whitened features of "
            f"the backbone, fitted without labels, and made up {model.appearance.share:.0%} of the similarity."
        )
    if is_trained:
        sentences += _training(config, network, history, has_validation, cite) if history else []
        return sentences + _added_learners(config, network, cite)
    if history:
        return [*sentences, "Training did not improve on the backbone in validation, so it was used without training."]
    return [*sentences, "The backbone was used without training, and its features were only whitened."]


def _layers(network: Network, count: int | None) -> str:
    return counted(count or 0, "transformer block" if network.description.architecture.cuts_patches else "stage")


def _training(config: Config, network: Network, history: list[Round], has_validation: bool, cite: Cite) -> list[str]:
    frozen, optimiser, steps = network.description.backbone.frozen, config.optimiser, steps_of_best(history)
    start = "pretrained weights" if config.backbone.pretrained else "random weights"
    loss = _part(_LOSSES, "loss", config.objective["loss"]["name"], cite) if config.objective.get("loss") else "a loss"
    objective = _part(_OBJECTIVES, "objective", config.objective["name"], cite).replace("{loss}", loss)
    sentences = [
        f"The network was trained from {'an earlier model' if config.start_from else start}"
        + (f", with its first {_layers(network, frozen)} frozen" if frozen else "")
        + f", to minimise {objective}.",
        f"The optimiser was {_OPTIMISERS.get(optimiser.kind, optimiser.kind)}, with a learning rate of "
        f"{optimiser.rate:g} and a batch size of {config.batch.size} (lookalike's method “{config.method}”, with its "
        f"{config.recipe} recipe and random seed {config.seed}).",
    ]
    if (schedule := config.schedule["name"]) != "fixed":
        sentences.append(
            f"The embedding was divided into {_part(_SCHEDULES, 'subspaces of the schedule', schedule, cite)}."
        )
    total = counted(sum(past.steps for past in history), "step")
    kept = "with the best retrieval on the validation set were kept"
    if config.budget.patience:
        kept = "of the last round whose retrieval on the validation set was within noise of the best were kept"
    sentences.append(
        f"Training took {total}, and the weights {kept} (step {steps:,})."
        if has_validation
        else f"Training took {counted(steps, 'step')}."
    )
    return (
        sentences + ["Training was then repeated on the training and validation sets together."] * config.budget.refit
    )


def _added_learners(config: Config, network: Network, cite: Cite) -> list[str]:
    """Return the sentences on the networks that were trained after the first one, or none if there were none."""
    model, sentences = network.description, []
    for learner, settings in zip(model.learners, config.learners or (None,) * len(model.learners), strict=False):
        name, size = (
            learner.description.architecture.name,
            "×".join(map(str, learner.description.views.image_size or ())),
        )
        if learner.weight:
            backbone = f"ConvNeXt{cite('convnext')} ({name})" if "convnext" in name.lower() else name
            length = f" for up to {counted(settings.steps, 'step')}" if settings and settings.steps else ""
            sentences.append(
                f"A further network, with the backbone {backbone} and average pooling, was trained separately with "
                f"the same loss{length}, on randomly cropped images of up to {size} pixels."
            )
    if not sentences:
        return []
    weights = [f"{weight:.0%}" for number, weight in enumerate(model.learner_weights) if weight or not number]
    return [
        *sentences,
        "The trained part of the embedding joined the embeddings of these networks, with weights of "
        f"{', '.join(weights[:-1])} and {weights[-1]} that were chosen on the validation set.",
    ]


def _part(known: dict[str, tuple[str, str | None]], what: str, name: str, cite: Cite) -> str:
    """Return the words for a built-in part with its citation, or else the name of a part that a user has added."""
    words, work = known.get(name, (f"the {what} “{name}”", None))
    return words + cite(work)
