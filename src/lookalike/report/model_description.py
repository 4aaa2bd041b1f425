"""Describe a model and its training in the words of a journal, for the report's methods and for the model card."""

from collections.abc import Callable
from itertools import zip_longest

from lookalike.config.settings import Config
from lookalike.data.nouns import Nouns
from lookalike.errors import counted, in_words
from lookalike.inference.description import Description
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
_BACKBONES = {"dinov2": "the DINOv2 vision transformer", "convnext": "a ConvNeXt convolutional network"}
_OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}


def model_sentences(
    config: Config, network: Network, histories: list[list[Round]], nouns: Nouns, has_validation: bool, cite: Cite
) -> list[str]:
    """Return the sentences on the networks, on their training, and on how the model measures similarity.

    `histories` holds the rounds of each learner that was trained, and is empty if the training is not recorded.
    """
    model, views = network.description, network.views
    is_trained, joined = model.method != "untrained", model.joined_learners
    depth = f", cut to its first {_layers(model, stage)}" if is_trained and (stage := model.backbone.stage) else ""
    pooled = f"all {nouns.images} of {nouns.a_case}" if nouns.case != "image" else "an image"
    backbone = _backbone(model, cite)  # Works are numbered in the order of the calls to `cite`.
    head = f" by {_part(_HEADS, 'head', model.head['name'], cite)}" if is_trained and model.head else ""
    sentences = [
        f"{nouns.images.capitalize()} were resized to {views.height}×{views.width} pixels.",
        *[f"The model joined {joined} neural networks, which were trained one after another."] * (joined > 1),
        f"The backbone{' of the first network' * (joined > 1)}, which extracted features from the {nouns.images}, was "
        f"{backbone}{depth}.",
        f"The features of {pooled} were combined into one vector{head}.",
    ]
    if not is_trained:
        sentences.append(
            "Training did not improve on the backbone in validation, so it was used without training."
            if histories
            else "The backbone was used without training, and its features were only whitened."
        )
    else:
        sentences += _training(config, model, histories[0], has_validation, cite) if histories else []
        sentences += _added_learners(model, histories[1:], cite)
        sentences += _augmentation(config, nouns, joined > 1) if histories else []
        sentences += ["Training was then repeated on the training and validation sets together."] * config.budget.refit
    return sentences + _embedding(network, nouns)


def _backbone(model: Description, cite: Cite) -> str:
    name = model.architecture.name
    family = next((key for key in _BACKBONES if key in name.lower()), None)
    return f"{_BACKBONES[family]}{cite(family)} ({name})" if family else name


def _layers(model: Description, count: int) -> str:
    noun = "transformer block" if model.architecture.cuts_patches else "stage"
    return noun if count == 1 else counted(count, noun)


def _frozen(model: Description) -> str:
    return f", with its first {_layers(model, frozen)} frozen" if (frozen := model.backbone.frozen) else ""


def _training(config: Config, model: Description, history: list[Round], has_validation: bool, cite: Cite) -> list[str]:
    optimiser, start = config.optimiser, "pretrained weights" if config.backbone.pretrained else "random weights"
    loss = _part(_LOSSES, "loss", config.objective["loss"]["name"], cite) if config.objective.get("loss") else "a loss"
    objective = _part(_OBJECTIVES, "objective", config.objective["name"], cite).replace("{loss}", loss)
    rate = f"{optimiser.rate:g}"
    if optimiser.backbone_rate not in (None, optimiser.rate):
        rate += f" for the new layers and at most {optimiser.backbone_rate:g} for the backbone,"
    sentences = [
        f"This network was trained from {'an earlier model' if config.start_from else start}{_frozen(model)}, to "
        f"minimise {objective}.",
        f"The optimiser was {_OPTIMISERS.get(optimiser.kind, optimiser.kind)}, with a learning rate of {rate} and a "
        f"batch size of {config.batch.size} (lookalike's method “{config.method}”, with its {config.recipe} recipe and "
        f"random seed {config.seed}).",
    ]
    if (schedule := config.schedule["name"]) != "fixed":
        sentences.append(
            f"The embedding was divided into {_part(_SCHEDULES, 'subspaces of the schedule', schedule, cite)}."
        )
    if any(past.undone for past in history):
        sentences.append("The last subspace to be added lowered the validation score, so its addition was undone.")
    if not has_validation:
        return [*sentences, f"Training took {counted(steps_of_best(history), 'step')}."]
    kept = "the one with the best score was kept"
    if config.budget.patience:
        kept = "the last one within about one standard error of the best was kept"
    return [*sentences, f"Checkpoints were scored by retrieval on the validation set, and {kept}: {_kept(history)}."]


def _kept(history: list[Round]) -> str:
    return f"that of step {steps_of_best(history):,} of {sum(past.steps for past in history):,}"


def _added_learners(model: Description, histories: list[list[Round]], cite: Cite) -> list[str]:
    """Return the sentences on the networks that were trained after the first one, or none if there were none."""
    sentences, described = [], None
    for number, (learner, history) in enumerate(zip_longest(model.learners, histories), 2):
        own = learner.description
        if learner.weight:
            size = "×".join(map(str, own.views.image_size or ()))
            sentences.append(
                f"Network {number} was like network {number - 1}, with another random seed."
                if (own.architecture, own.backbone) == described
                else f"Network {number} was {_backbone(own, cite)} with average pooling. It was trained with the same "
                f"loss and optimiser{_frozen(own)}, on images that were resized again, to at most {size} pixels."
            )
            sentences[-1] += f" Its checkpoint was {_kept(history)}." if history else ""
            described = own.architecture, own.backbone
        elif history:
            sentences.append(
                f"A further network, {_backbone(own, cite)}, was trained too. It did not improve retrieval on the "
                "validation set, and was left out."
            )
    return sentences


def _augmentation(config: Config, nouns: Nouns, has_added_learners: bool) -> list[str]:
    views = config.views
    changes = ["cropped"] + ["flipped"] * any(views.flips) + ["rotated"] * bool(views.max_turn)
    changes += ["changed in brightness, contrast and saturation"] * bool(views.colour_jitter)
    what = f"{nouns.images} were randomly {in_words(changes)}."
    if config.budget.live_views or config.budget.extra_views:
        return [f"Training {what}"]
    return [f"Except for the first network, training {what}"] * has_added_learners


def _embedding(network: Network, nouns: Nouns) -> list[str]:
    model = network.description
    sentences = [
        f"The result for each {nouns.case} was an embedding, a vector of {network.subspaces.dim} numbers. The "
        f"similarity of two {nouns.cases} was the cosine of their embeddings."
    ]
    if network.learners:
        weights = in_words(f"{weight:.0%}" for weight in model.learner_weights if weight)
        sentences.append(
            f"The trained part of the embedding held the networks' vectors side by side. Within that part, they had "
            f"weights of {weights}, which were chosen on the validation set."
        )
    if model.appearance:
        sentences.append(
            f"A separate part of {model.appearance.dim} numbers described appearance, and made up "
            f"{model.appearance.share:.0%} of the similarity. It held features of the "
            f"{'first ' * bool(network.learners)}backbone that reflect colour and texture, which were decorrelated and "
            "scaled to equal variance (whitened) without the use of labels."
        )
    return sentences


def _part(known: dict[str, tuple[str, str | None]], what: str, name: str, cite: Cite) -> str:
    """Return the words for a built-in part with its citation, or else the name of a part that a user has added."""
    words, work = known.get(name, (f"the {what} “{name}”", None))
    return words + cite(work)
