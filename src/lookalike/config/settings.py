"""The classes that hold all the settings of a run, and the reading and writing of its `config.toml`."""

import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from lookalike.config.options import UNTRAINED
from lookalike.data.sampling import BatchSettings
from lookalike.data.settings import DataSettings
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.backend import Precision
from lookalike.inference.description import BackboneSettings
from lookalike.settings import FrozenTable, Settings, Table, merge, parse_settings
from lookalike.storage.atomic import write_text
from lookalike.storage.migrations import upgraded
from lookalike.storage.versions import FORMAT_VERSIONS, check_version

MOST_APPEARANCE_DIMS = 128


class EmbeddingSettings(Settings):
    dim: int | None = Field(None, ge=2, le=16384)
    subspaces: PositiveInt | None = None
    """The number of trained subspaces at the start of the training. By default it is the number that the objective
    requires, or else 1."""
    appearance: float = Field(0.0, ge=0, lt=1)
    """The share of the similarity that comes from the appearance subspace, which describes how an image looks and is
    fitted without labels. If the share is above 0, that subspace takes half of `dim`, up to 128 dimensions."""


class OptimiserSettings(Settings):
    kind: Literal["adam", "adamw"] = "adamw"
    rate: PositiveFloat = 1e-3
    backbone_rate: PositiveFloat | None = None
    """The learning rate of the backbone's trainable stages. The newly added layers learn at `rate`."""
    layer_decay: float | None = Field(None, gt=0, le=1)
    """The learning rate of each trainable backbone stage, as a fraction of the rate of the stage after it."""
    weight_decay: float = Field(0.05, ge=0)
    decay_norms_and_biases: bool = True
    course: Literal["constant", "cosine"] = "cosine"
    warm_up: float = Field(0.05, ge=0, lt=1)
    """The share of the training, at its start, during which the learning rate rises from 0 to its full value."""
    drop_at: float = Field(1.0, gt=0, le=1)
    """The share of the training after which the learning rate is multiplied by `drop_factor`."""
    drop_factor: PositiveFloat = 1.0
    max_gradient_norm: float = Field(0.0, ge=0)
    """If not 0, a step's gradients are scaled down whenever their joint norm exceeds this value."""


class BudgetSettings(Settings):
    minutes: PositiveFloat | None = None
    """The time limit for the whole command. If `epochs` or `steps` is also set, training ends at the first limit."""
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    rounds: PositiveInt | None = None
    round_steps: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """The number of steps in each round, which overrides all other settings of the training's length. A finished run
    records these numbers, so that it can be repeated exactly."""
    extra_views: float | None = Field(None, ge=0, le=64)
    """The average number of augmented views per training image whose frozen features are cached."""
    live_views: bool | None = None
    """Whether to augment each image anew at every step and run the frozen stages on it, instead of using cached
    views."""
    first_image_scale: float = Field(1.0, gt=0, le=1)
    """The factor by which the sides of live views are reduced in the first round. The views then grow from round to
    round, and have their full size in the last third of the training. Only a convolutional backbone can use this."""
    patience: int = Field(0, ge=0)
    """If not 0, a later round is preferred to an earlier one unless it validates clearly worse, and the training stops
    early after this many clearly worse rounds in a row. With 0, all rounds are trained and the best one is kept."""
    baseline_gallery: int = Field(0, ge=0)
    """The number of training images that are searched when the untrained baseline is scored. 0 means all of them."""
    refit: bool = False

    @property
    def is_timed(self) -> bool:
        """Whether the clock limits the training, which is so if `minutes` is set and `round_steps` is not."""
        return self.minutes is not None and not self.round_steps

    def asked_steps(self, training_images: int, batch_images: int) -> int | None:
        """Return the lower of the limits that `steps` and `epochs` set, in steps, or None if neither is set."""
        by_epochs = (self.epochs or 0) * math.ceil(training_images / batch_images)
        return min(filter(None, (self.steps, by_epochs)), default=None)

    def image_scale(self, round_number: int) -> float:
        """Return the factor by which the sides of live views are reduced in a round, which is counted from 0."""
        growing_rounds = 2 * (self.rounds or 0) // 3
        grown = min(1, round_number / growing_rounds) if growing_rounds else 1
        return 1 - (1 - grown) * (1 - self.first_image_scale)


class LearnerSettings(Settings):
    """The settings of an added learner. Its other settings follow from the run's, as `config.learners` describes."""

    backbone: str
    rate: PositiveFloat | None = None
    """The learning rate of the backbone's last stage."""
    steps: PositiveInt | None = None
    """The largest number of steps. A time limit may allow fewer."""
    round_steps: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """The number of steps in each round, as a finished run records them."""


def _accept_names(learners: Any) -> Any:
    if isinstance(learners, str):
        learners = [] if learners.strip().lower() == "none" else [name.strip() for name in learners.split(",")]
    if isinstance(learners, list | tuple):
        return [{"backbone": str(item)} if isinstance(item, str | Path) else item for item in learners]
    return learners


Learners = Annotated[tuple[LearnerSettings, ...], BeforeValidator(_accept_names), Field(max_length=15)]
"""A list of added learners. It may be given as a list of backbones, as their names joined by commas, or as `none`."""


class HardwareSettings(Settings):
    device: str | None = None
    precision: Precision | None = None
    images_per_pass: int = Field(0, ge=0)
    """The largest number of images that one process passes through the network at once during training. A lower value
    saves memory, and 0 means no limit."""


class Config(Settings):
    """All the settings of a training.

    In a user's request, the values to be chosen automatically are still None. In a plan, they have been filled in.
    """

    method: str
    recipe: Literal["default", "paper"]
    seed: int = Field(0, ge=0, lt=2**32)
    fall_back: bool = False
    """Whether to save the untrained backbone as the model if it validates clearly better than the trained network."""
    tensorboard: bool = False
    start_from: str | None = None
    """The path of an earlier run or model folder, whose weights the training starts from instead of the backbone's."""
    data: DataSettings
    views: ViewSettings = Field(default_factory=ViewSettings)
    backbone: BackboneSettings = Field(default_factory=BackboneSettings)
    embedding: EmbeddingSettings = Field(default_factory=EmbeddingSettings)
    head: FrozenTable
    objective: FrozenTable
    schedule: FrozenTable
    batch: BatchSettings = Field(default_factory=BatchSettings)
    optimiser: OptimiserSettings = Field(default_factory=OptimiserSettings)
    budget: BudgetSettings = Field(default_factory=BudgetSettings)
    hardware: HardwareSettings = Field(default_factory=HardwareSettings)
    learners: Learners | None = None
    """The further networks that are trained after the first one, and joined with it into one model."""

    @property
    def trains(self) -> bool:
        return self.method != UNTRAINED

    @property
    def caches_views(self) -> bool:
        """Whether the training reads its views from the feature cache, and not from live augmentation."""
        return bool(self.backbone.frozen) and not self.budget.live_views

    @property
    def is_scored_from_features(self) -> bool:
        """Whether the finished model embeds the run's images from the cached features, skipping its frozen stages.

        That needs features that are cached in float32, so that the model gives its graph's embeddings.
        """
        return self.caches_views and self.hardware.precision == "float32"

    def table(self) -> Table:
        """Return the settings as nested dicts, leaving out every value that is None."""
        return merge(self.model_dump(mode="json", exclude_none=True))


def write_config(path: Path, config: Config) -> None:
    write_text(path, tomli_w.dumps({"format_version": FORMAT_VERSIONS["config"], **config.table()}))


def read_config(path: Path) -> Config:
    return parse_settings(Config, read_settings_file(path))


def read_settings_file(path: Path) -> Table:
    """Read a run's `config.toml`, or a user's TOML file with some of the same settings, and upgrade an old format."""
    table, version = read_toml(path)
    return upgraded("config", version, table) if version else table


def read_toml(path: Path) -> tuple[Table, int | None]:
    """Return the content of a TOML file and its format version. The version is None if the file does not state one."""
    try:
        table = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LookalikeError(f"Cannot read the settings file {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise LookalikeError(f"{path} is not valid TOML: {error}.") from error
    version = table.pop("format_version", None)
    check_version("config", 1 if version is None else version, path)
    return table, version
