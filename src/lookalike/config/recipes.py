"""The built-in methods. Each combines a head, an objective and a schedule, and has a default and a paper recipe."""

from dataclasses import dataclass, field

from lookalike.config.options import UNTRAINED
from lookalike.data.layouts import CARS, PRODUCTS
from lookalike.settings import Table, merge

DEFAULT_LOSS = {"name": "supcon", "temperature": 0.1}

_DEFAULT: Table = {
    "views": {"min_crop_area": 0.5},
    "backbone": {"neck": 384, "token_share": 0.5},
    "optimiser": {"decay_norms_and_biases": False},
    "budget": {"minutes": 14, "baseline_gallery": 1000},
}

# Fitting the training classes closely soon harms retrieval on unseen classes, so the learning rate is low.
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
    """A training method, with the settings of its default recipe and of its paper's recipe."""

    name: str
    parts: Table
    """The settings that define the method in both recipes, above all its head, objective and schedule."""
    paper: Table
    default: Table = field(default_factory=dict)
    unseen: Table = field(default_factory=dict)
    """The settings that override the default recipe when the test classes do not occur in the training split."""
    paper_by_data_set: dict[str, Table] = field(default_factory=dict)
    """The settings that override the paper's recipe on a public data set, by the name of that data set's layout."""

    def settings(self, recipe: str, unseen_classes: bool, data_set: str = "") -> Table:
        """Return the method's settings under the named recipe, which is `default` or `paper`."""
        if recipe == "paper":
            return merge(_PAPER, self.parts, self.paper, self.paper_by_data_set.get(data_set, {}))
        if unseen_classes:
            return merge(_DEFAULT, _DEFAULT_FOR_UNSEEN_CLASSES, self.parts, self.default, self.unseen)
        return merge(_DEFAULT, self.parts, self.default)


# The ADSL paper trains its method and all its baselines with these settings.
_ADSL_PAPER: Table = {
    "backbone": {"stage": -1},
    "head": {"dropout": 0.01},
    "objective": {"loss": {"name": "margin"}, "miner": {"name": "nearest"}},
    "batch": {"classes": 4, "per_class": 8},
    "optimiser": {"weight_decay": 1e-4},
    "budget": {"epochs": 300},
}
_ADSL_PAPER_CLUSTERING: Table = {"schedule": {"recluster_rounds": 2, "fine_tune": 1 / 6}}


# Dynamic subspace learners (DSL) is ADSL without the attention module.
_DSL = Method(
    name="dsl",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "dynamic"}},
    default={
        "objective": {"loss": DEFAULT_LOSS},
        "schedule": {"fine_tune": 0.2},
        # While the learning rate decays, the validation score keeps rising and never reaches the plateau that triggers
        # a split. So the rate stays constant until the fine-tuning.
        "optimiser": {"course": "constant", "drop_at": 0.8, "drop_factor": 0.1},
    },
    paper=merge(
        _ADSL_PAPER, _ADSL_PAPER_CLUSTERING, {"schedule": {"neuron_score": "mean-then-abs", "recovery_rounds": 0}}
    ),
)


# This baseline trains a single embedding with one metric loss.
_SINGLE = Method(
    name="single",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "fixed"}},
    default={"objective": {"loss": DEFAULT_LOSS}},
    paper=_ADSL_PAPER,
)


# This baseline trains a classifier, and uses the layer before the logits as the embedding.
_CLASSIFIER = Method(
    name="classifier",
    parts={"head": {"name": "average"}, "objective": {"name": "classifier"}, "schedule": {"name": "fixed"}},
    paper={section: values for section, values in _SINGLE.paper.items() if section != "objective"},
)


# This method only whitens the pretrained backbone's features for the data. It needs no labels and no training.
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


# Attention-based dynamic subspace learners (ADSL) adds an attention gate to DSL.
_ADSL = Method(
    name="adsl",
    parts=merge(_DSL.parts, {"head": {"name": "gate"}}),
    # The gate is smaller than in the paper, where its first layer would cost as much as the trainable block.
    default=merge(_DSL.default, {"head": {"widths": [32, 32], "first_kernel": 1}}),
    paper=_DSL.paper,
)


# The default method combines the parts that did best on validation.
_AUTO = Method(
    name="auto",
    parts={
        "fall_back": True,
        "head": {"name": "gate"},
        "objective": {"name": "proxy", "loss": DEFAULT_LOSS, "emphasis": 1},
        "schedule": {"name": "fixed"},
    },
    default={
        "head": _ADSL.default["head"] | {"settles_after": 200},
        "embedding": {"appearance": 0.25},
        "budget": {"patience": 2},
    },
    # Proxies of the training classes do not help with unseen classes, so the plain metric objective is used.
    unseen={
        "head": {"settles_after": 0},
        "objective": {"name": "metric", "loss": DEFAULT_LOSS},
        "embedding": {"appearance": 0.1},
        "budget": {"patience": 0},
    },
    paper=_SINGLE.paper,
)


# Divide-and-conquer metric learning (DCML) has a fixed number of subspaces, and trains each on one cluster of images.
_DCML = Method(
    name="dcml",
    parts={"head": {"name": "average"}, "objective": {"name": "metric"}, "schedule": {"name": "clustered"}},
    default={"embedding": {"subspaces": 4}, "objective": {"loss": DEFAULT_LOSS}},
    # These are the settings with which the ADSL paper runs DCML. Those for the products are from DCML's authors.
    paper=merge(_ADSL_PAPER, _ADSL_PAPER_CLUSTERING, {"embedding": {"subspaces": 6}}),
    paper_by_data_set={
        PRODUCTS: {
            "views": {"vertical_flip": False},
            "backbone": {"stage": 0},
            "embedding": {"subspaces": 8},
            "schedule": {"fine_tune": 0.05},
            "batch": {"classes": 20, "per_class": 4},
            "budget": {"epochs": 200},
        },
    },
)


# In attentive grouping (A-grouping), each subspace pools the feature map with a separate learned query.
_A_GROUPING = Method(
    name="a-grouping",
    parts={
        "head": {"name": "query"},
        "objective": {"name": "metric"},
        "schedule": {"name": "fixed"},
    },
    # The diversity weight was chosen on validation. The subspaces start out similar, so with the paper's weight the
    # diversity loss would dominate most of a short training.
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
    # The settings above are those for CUB-200-2011.
    paper_by_data_set={
        CARS: {
            "objective": {"diversity": 0.01},
            "optimiser": {"weight_decay": 2e-3, "drop_at": 100 / 200},
            "budget": {"epochs": 200},
        },
        PRODUCTS: {
            "head": {"query_decay": 1e-4},
            "objective": {"loss_rate": 1e-5, "diversity": 0.03},
            "optimiser": {"rate": 9e-6, "weight_decay": 3e-4, "drop_at": 100 / 150},
            "budget": {"epochs": 150},
        },
    },
)


# Diverse visual feature aggregation (DiVA) trains four subspaces, each on a different task.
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
            "shared_triplets": "shuffled-labels",
            "intra_triplets": "with-repeats",
            "dance_weights": "over-batch",
        },
        "batch": {"classes": 56, "per_class": 2},
        "optimiser": {"weight_decay": 4e-4, "drop_at": 55 / 350, "drop_factor": 0.2},
        "budget": {"epochs": 350},
    },
    # The settings above are those for CUB-200-2011.
    paper_by_data_set={
        CARS: {"objective": {"decorrelation": 100, "auxiliary_weight": 0.15}, "optimiser": {"drop_at": 70 / 350}},
        PRODUCTS: {
            "objective": {"decorrelation": 150, "auxiliary_weight": 0.2, "queue_batches": 70},
            "optimiser": {"drop_at": 70 / 150, "drop_factor": 0.3},
            "budget": {"epochs": 150},
        },
    },
)


METHODS: dict[str, Method] = {
    method.name: method for method in (_SINGLE, _CLASSIFIER, _DCML, _DSL, _ADSL, _A_GROUPING, _DIVA, _AUTO)
}
"""The methods that train a network, by name. This leaves out the method `untrained`."""
ALL_METHODS = METHODS | {_UNTRAINED.name: _UNTRAINED}
DEFAULT_METHODS = {"default": "auto", "paper": "adsl"}
"""The method that each recipe uses if the user names no method."""


# The demo trains a small network from random weights, so that it downloads nothing.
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
