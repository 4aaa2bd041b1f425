"""Where the data are and how to read them."""

from pydantic import NonNegativeInt

from lookalike.settings import Settings


class DataSettings(Settings):
    source: str
    label: str | None = None
    group: str | None = None
    split: str | None = None
    image_column: str | None = None
    images: str | None = None
    unseen_classes: bool = False
    split_seed: NonNegativeInt = 0
    """Apart from the training seed, so that runs with different seeds share one split."""
    synthetic: bool = False
