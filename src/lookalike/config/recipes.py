"""The methods. Each is a head, an objective and a schedule, with a default recipe and its paper's recipe."""

from dataclasses import dataclass, field

from lookalike.config.options import UNTRAINED
from lookalike.settings import Table, merge

# --- What a method is, and the settings that the methods' recipes share.

DEFAULT_LOSS = {"name": "supcon", "temperature": 0.1}

_DEFAULT: Table = {
    "views": {"min_crop_area": 0.5},
    "backbone": {"neck": 384, "token_share": 0.5},
    "optimiser": {"decay_norms_and_biases": False},
    "budget": {"minutes": 14, "baseline_gallery": 1000},
}

# What is learned on the training classes soon costs more on new ones than it brings, so the steps are small.
_DEFAULT_FOR_UNSEEN_CLASSES: Table = {
    "views": {"vertical_flip": False},
    "embedding": {"dim": 512},
    "optimiser": {"rate": 1e-4},
}

_PAPER: Table = {
    "views": {"image_size": 224, "evaluation": "centre-crop"},
    "backbone": {"stage": 0, "frozen": 0, "class_token": False, "freeze_batch_norm": True},
    "batch": {"class_power": 0},
    "optimiser": {"kind": "adam", "rate": 1e-5, "course": "constant", "warm_up": 0},
}


@dataclass(frozen=True)
class Method:
    name: str
    parts: Table
    """What makes it this method, in either recipe."""
    paper: Table
    default: Table = field(default_factory=dict)
    unseen: Table = field(default_factory=dict)
    """What changes in the default recipe when the test classes are new."""

    def settings(self, recipe: str, unseen_classes: bool) -> Table:
        if recipe == "paper":
            return merge(_PAPER, self.parts, self.paper)
        if unseen_classes:
            return merge(_DEFAULT, _DEFAULT_FOR_UNSEEN_CLASSES, self.parts, self.default, self.unseen)
        return merge(_DEFAULT, self.parts, self.default)


# --- Dynamic subspace learners: ADSL without its attention.

_DSL = Method(
    name="dsl",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "dynamic"}},
    default={
        "objective": {"loss": DEFAULT_LOSS},
        "schedule": {"fine_tune": 0.2},
        # While the rate falls, validation goes on rising and no plateau comes. So it falls only for the fine-tuning.
        "optimiser": {"course": "constant", "drop_at": 0.8, "drop_factor": 0.1},
    },
    paper={
        "backbone": {"stage": -1},
        "head": {"dropout": 0.01},
        "objective": {"loss": {"name": "margin"}},
        "schedule": {"recluster_rounds": 2, "fine_tune": 1 / 6},
        "batch": {"classes": 4, "per_class": 8},
        "optimiser": {"weight_decay": 1e-4},
        "budget": {"epochs": 300},
    },
)


# --- One embedding and one metric loss.

_SINGLE = Method(
    name="single",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "fixed"}},
    default={"objective": {"loss": DEFAULT_LOSS}},
    paper={section: values for section, values in _DSL.paper.items() if section != "schedule"},
)


# --- A classification network, whose last layer before the logits is the embedding.

_CLASSIFIER = Method(
    name="classifier",
    parts={"head": {"name": "average"}, "objective": {"name": "classifier"}, "schedule": {"name": "fixed"}},
    paper={section: values for section, values in _SINGLE.paper.items() if section != "objective"},
)


# --- The backbone as it is, whitened for the data. It needs no labels, and takes no step.

_UNTRAINED = Method(
    name=UNTRAINED,
    parts=_SINGLE.parts
    | {
        "head": {"name": "average", "bias": False},
        "backbone": {"stage": 0, "neck": 0, "token_share": 1},
        "embedding": {"dim": 384, "appearance": 0.65},
        "views": {"colour_jitter": 0.1},
        "hardware": {"precision": "float32"},
    },
    default=_SINGLE.default,
    paper={},
)


# --- Attention-based dynamic subspace learners.

_ADSL = Method(
    name="adsl",
    parts=merge(_DSL.parts, {"head": {"name": "gate"}}),
    # The paper's first layer would cost as much as the tuned block.
    default=merge(_DSL.default, {"head": {"widths": [32, 32], "first_kernel": 1}}),
    paper=_DSL.paper,
)


# --- The default: the mixture that did best on validation.

_AUTO = Method(
    name="auto",
    parts={
        "fall_back": True,
        "head": {"name": "gate"},
        "objective": {"name": "proxy", "loss": DEFAULT_LOSS, "emphasis": 1},
        "schedule": {"name": "fixed"},
    },
    default={"head": _ADSL.default["head"] | {"settles_after": 200}, "embedding": {"appearance": 0.25}},
    # Proxies of the training classes say nothing about new ones.
    unseen={
        "head": {"settles_after": 0},
        "objective": {"name": "metric", "loss": DEFAULT_LOSS},
        "embedding": {"appearance": 0.1},
    },
    paper=_SINGLE.paper,
)


# --- Divide and conquer: a fixed number of subspaces, each taught on one cluster.

_DCML = Method(
    name="dcml",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "clustered"}},
    default={"embedding": {"subspaces": 4}, "objective": {"loss": DEFAULT_LOSS}},
    # As ADSL's paper runs it; `configs/dcml-sop.toml` has the setting of DCML's own.
    paper=merge(_DSL.paper, {"embedding": {"subspaces": 6}}),
)


# --- Attentive grouping: each subspace attends through a query of its own.

_A_GROUPING = Method(
    name="a-grouping",
    parts={
        "head": {"name": "query"},
        "objective": {"name": "metric"},
        "schedule": {"name": "fixed"},
    },
    # Chosen on validation. The groups start alike, so the paper's weight would rule most of a short run.
    default={"embedding": {"subspaces": 4}, "objective": {"loss": DEFAULT_LOSS, "diversity": 0.002}},
    paper={
        "views": {"vertical_flip": False},
        "embedding": {"dim": 512, "subspaces": 3},
        "head": {"query_decay": 1e-3},
        "objective": {"loss": {"name": "margin", "learn_boundary": True}, "loss_rate": 5e-5, "diversity": 0.02},
        "batch": {"classes": 56, "per_class": 2},
        "optimiser": {"weight_decay": 3e-3, "drop_at": 0.55, "drop_factor": 0.3},
        "budget": {"epochs": 100},
    },
)


# --- Diverse visual feature aggregation: four tasks, each with a subspace.

_DIVA = Method(
    name="diva",
    parts={"head": {"name": "average"}, "objective": {"name": "diva"}, "schedule": {"name": "fixed"}},
    default={"objective": {"loss": DEFAULT_LOSS, "queue_batches": 15}},
    paper={
        "views": {"vertical_flip": False},
        "embedding": {"dim": 512},
        "objective": {
            "loss": {"name": "margin", "learn_boundary": True},
            "loss_rate": 5e-4,
            "decorrelation": 1500,
            "temperature": 0.01,
            "dance_weights": "sum-to-1",
        },
        # The same 112 images as published, but a true intra-class triplet needs more than two of a class.
        "batch": {"classes": 28, "per_class": 4},
        "optimiser": {"weight_decay": 4e-4, "drop_at": 55 / 350, "drop_factor": 0.2},
        "budget": {"epochs": 350},
    },
)


# --- Each method is a head, an objective and a schedule, with a default recipe and its paper's.

METHODS: dict[str, Method] = {
    method.name: method for method in (_SINGLE, _CLASSIFIER, _DCML, _DSL, _ADSL, _A_GROUPING, _DIVA, _AUTO)
}
"""Those that train."""
ALL_METHODS = METHODS | {_UNTRAINED.name: _UNTRAINED}
DEFAULT_METHODS = {"default": "auto", "paper": "adsl"}
"""By recipe."""


# --- The settings of the demo.

# A small network that learns from scratch, so that nothing is downloaded.
DEMO_SETTINGS = {
    "data.synthetic": True,
    "backbone.name": "resnet10t",
    "backbone.pretrained": False,
    "backbone.stage": 2,
    "backbone.neck": 0,
    "views.image_size": "64x80",
    "views.min_crop_area": 0.7,
    "batch.classes": 8,
    "optimiser.rate": 3e-3,
}
