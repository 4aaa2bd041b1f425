"""Every setting of a run, and its TOML file."""

import tomllib
from pathlib import Path
from typing import Literal

import tomli_w
from pydantic import Field, PositiveFloat, PositiveInt

from lookalike.config.options import UNTRAINED
from lookalike.data.sampling import BatchSettings
from lookalike.data.settings import DataSettings
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.description import BackboneSettings
from lookalike.networks.devices import Precision
from lookalike.settings import FrozenTable, Settings, Table, merge, parse_settings
from lookalike.storage.atomic import write_text
from lookalike.storage.migrations import upgraded
from lookalike.storage.versions import FORMAT_VERSIONS, check_version


class EmbeddingSettings(Settings):
    dim: int | None = Field(None, ge=2, le=16384)
    subspaces: PositiveInt | None = None
    """How many trained ones there are at the start. Left out, as many as the objective needs, or one."""
    appearance: float = Field(0.0, ge=0, lt=1)
    """The share of the similarity that a further subspace for looks has. It takes half of `dim`, up to 128."""


class OptimiserSettings(Settings):
    kind: Literal["adam", "adamw"] = "adamw"
    rate: PositiveFloat = 1e-3
    backbone_rate: PositiveFloat | None = None
    """The rate of the backbone's own tuned layers."""
    layer_decay: float | None = Field(None, gt=0, le=1)
    """Each tuned stage learns at this share of the next one's rate."""
    weight_decay: float = Field(0.05, ge=0)
    decay_norms_and_biases: bool = True
    course: Literal["constant", "cosine"] = "cosine"
    warm_up: float = Field(0.05, ge=0, lt=1)
    """As a share of the training, like `drop_at`."""
    drop_at: float = Field(1.0, gt=0, le=1)
    drop_factor: PositiveFloat = 1.0


class BudgetSettings(Settings):
    minutes: PositiveFloat | None = None
    """For the whole command. Given with `epochs` or `steps`, whichever ends first counts."""
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    rounds: PositiveInt | None = None
    round_steps: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """The steps of each round. A finished run records them, so that it can be repeated; they overrule all else."""
    extra_views: float | None = Field(None, ge=0, le=64)
    """Augmented views to cache, per training image."""
    live_views: bool | None = None
    """Augment every draw anew, and pass it through the frozen stages."""
    baseline_gallery: int = Field(0, ge=0)
    """How many training images the untrained baseline is searched against; 0 for all."""
    refit: bool = False

    @property
    def is_timed(self) -> bool:
        return self.minutes is not None and not self.round_steps


class HardwareSettings(Settings):
    device: str | None = None
    precision: Precision | None = None
    images_per_pass: int = Field(0, ge=0)
    """The most that a process takes through the network at once in training; 0 for its whole share of the batch."""


class Config(Settings):
    """A request leaves some values open. In a plan they are all filled in."""

    method: str
    recipe: Literal["default", "paper"]
    seed: int = Field(0, ge=0, lt=2**32)
    fall_back: bool = False
    """Keep the untrained backbone if training does not beat it on validation."""
    tensorboard: bool = False
    start_from: str | None = None
    """A run or a model's folder, whose weights take the place of the backbone's."""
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

    @property
    def trains(self) -> bool:
        return self.method != UNTRAINED

    def table(self) -> Table:
        """Without the values that are still open."""
        return merge(self.model_dump(mode="json"))


def write_config(path: Path, config: Config) -> None:
    write_text(path, tomli_w.dumps({"format_version": FORMAT_VERSIONS["config"], **config.table()}))


def read_config(path: Path) -> Config:
    return parse_settings(Config, read_settings_file(path))


def read_settings_file(path: Path) -> Table:
    """A run's `config.toml`, or a user's file with any part of one."""
    table, version = read_toml(path)
    return upgraded("config", version, table) if version else table


def read_toml(path: Path) -> tuple[Table, int | None]:
    """Its tables and its format's version. A user's own file has none."""
    try:
        table = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LookalikeError(f"Cannot read the settings {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise LookalikeError(f"{path} is not valid TOML: {error}.") from error
    version = table.pop("format_version", None)
    check_version("config", 1 if version is None else version, path)
    return table, version
