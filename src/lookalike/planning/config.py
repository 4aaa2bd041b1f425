"""Every setting of a run, and its TOML file."""

import tomllib
from pathlib import Path
from typing import Literal

import tomli_w
from pydantic import Field, PositiveFloat, PositiveInt

from lookalike.data.sampling import BatchSettings
from lookalike.data.settings import DataSettings
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError
from lookalike.models.backbones.building import BackboneSettings
from lookalike.models.devices import Precision
from lookalike.settings import FrozenTable, Settings, Table, merge, parse_settings
from lookalike.storage.atomic import write_text
from lookalike.storage.versions import FORMAT_VERSIONS, check_version


class EmbeddingSettings(Settings):
    dim: int | None = Field(None, ge=2, le=16384)
    subspaces: PositiveInt | None = None
    """How many there are at the start. Left out, as many as the objective needs, or one."""


class OptimiserSettings(Settings):
    kind: Literal["adam", "adamw"] = "adamw"
    rate: PositiveFloat = 1e-3
    backbone_rate: PositiveFloat | None = None
    """The rate of the backbone's own tuned layers."""
    weight_decay: float = Field(0.05, ge=0)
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
    refit: bool = False

    @property
    def is_timed(self) -> bool:
        return self.minutes is not None and not self.round_steps


class HardwareSettings(Settings):
    device: str | None = None
    precision: Precision | None = None


class Config(Settings):
    """A request leaves some values open. In a plan they are all filled in."""

    method: str
    recipe: Literal["default", "paper"]
    seed: int = Field(0, ge=0, lt=2**32)
    fall_back: bool = False
    """Keep the untrained backbone if training does not beat it on validation."""
    tensorboard: bool = False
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

    def table(self) -> Table:
        """Without the values that are still open."""
        return merge(self.model_dump(mode="json"))


def write_config(path: Path, config: Config) -> None:
    write_text(path, tomli_w.dumps({"format_version": FORMAT_VERSIONS["config"], **config.table()}))


def read_config(path: Path) -> Config:
    return parse_settings(Config, read_settings_file(path))


def read_settings_file(path: Path) -> Table:
    """A run's `config.toml`, or a user's file with any part of one."""
    try:
        table = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LookalikeError(f"Cannot read the settings {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise LookalikeError(f"{path} is not valid TOML: {error}.") from error
    check_version("config", table.pop("format_version", 1), path)
    return table
