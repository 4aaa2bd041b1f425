"""What a method is, and the settings that the methods' recipes share."""

from dataclasses import dataclass, field

from lookalike.settings import Table, merge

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
