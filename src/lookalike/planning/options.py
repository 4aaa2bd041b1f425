"""The options that the command line and the Python API share. Light to import, so that `--help` is quick."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lookalike.errors import LookalikeError

if TYPE_CHECKING:
    from lookalike.data.settings import DataSettings

Split = Literal["val", "test"]
DEFAULT_LEVEL = 0.9
UNTRAINED = "untrained"
WITHOUT = "no "
"""Before a finding's name, the class of the images that lack it."""
DEFAULT_UPLOAD_MB = 100
"""Room for a mammogram of nearly 50 megapixels in 16 bits, uncompressed."""


def _sets(key: str) -> Any:
    """An option that is a short name for this key of the settings."""
    return field(default=None, metadata={"key": key})


@dataclass(kw_only=True)
class _Options:
    def given(self) -> dict[str, Any]:
        """The options that were set, by their dotted keys."""
        values = {f.metadata["key"]: getattr(self, f.name) for f in fields(self) if f.metadata}
        return {
            key: str(value) if isinstance(value, Path) else value for key, value in values.items() if value is not None
        }


@dataclass(kw_only=True)
class ColumnOptions(_Options):
    label: str | None = _sets("data.label")
    """The table's column of classes or findings, or its 0/1 columns with commas between them."""
    label_separator: str | None = _sets("data.label_separator")
    """What stands between several findings in one cell. A bar needs no option."""
    uncertain: Literal["unknown", "absent", "present"] | None = _sets("data.uncertain")
    """How to count a finding that is marked -1; by default as unknown, so that it enters no loss and no metric."""
    blank: Literal["unknown", "absent"] | None = _sets("data.blank")
    """How to count a blank cell of findings; by default as unknown."""
    grades: str | None = _sets("data.grades")
    """The classes in their order, from the lowest, such as 0,1,2,3,4."""
    case: str | None = _sets("data.case")
    """What joins several images into one case: a column, folder, or series for DICOM's.
    With none, only one frame of each file is read."""
    tile_size: int | None = _sets("data.tile_size")
    """The side of a slide's tiles in pixels; 224 by default."""
    microns_per_pixel: float | None = _sets("data.microns_per_pixel")
    """The resolution at which a slide is cut; 0.5 by default."""
    group: str | None = _sets("data.group")
    """The column or DICOM tag of patients, lesions or studies. A group is never split, and never retrieves itself.
    By default the groups are found; none switches that off. Patient ids are stored only as keyed hashes."""
    group_pattern: str | None = _sets("data.group_pattern")
    """A regular expression whose first brackets find the group in a file's path below DATA, such as '([0-9]+)[LR]'."""
    split: str | None = _sets("data.split")
    """The column that says train, val or test; none ignores any given split."""
    image_column: str | None = _sets("data.image_column")
    """The column of paths or ids, if several could be meant."""
    images: Path | None = _sets("data.images")
    """The folder of the table's images, if they do not lie beside it."""
    join: Path | None = _sets("data.join")
    """A second table, for columns that the first lacks."""
    join_on: str | None = _sets("data.join_on")
    """The column that links the two tables, or FIRST=SECOND if its names differ."""

    def refuse_without(self, data: Path | None) -> None:
        if self.given() and not data:
            raise LookalikeError(
                "A run's own columns were fixed by its training. To name others, give the table as DATA."
            )

    def data_settings(self, source: str | Path, **more: Any) -> "DataSettings":
        from lookalike.data.settings import DataSettings
        from lookalike.settings import parse_settings

        columns = {key.removeprefix("data."): value for key, value in self.given().items() if key.startswith("data.")}
        return parse_settings(DataSettings, {"source": str(source), **columns, **more})


@dataclass(kw_only=True)
class _DataOptions(ColumnOptions):
    unseen_classes: bool | None = _sets("data.unseen_classes")
    """Train on the first half of the classes, and test on the second."""
    split_from: Path | None = _sets("data.split_from")
    """A run whose split to keep for the images that it had."""
    window: str | None = _sets("views.window")
    """The values to show of DICOM and deep grey images: a centre and width such as 40,400, or a name such as lung.
    Up to three, such as brain,subdural,bone, become the channels."""
    cache_dir: Path | None = None
    """Where decoded images and features are kept; also LOOKALIKE_CACHE."""
    overwrite: bool = False
    """Replace an existing output."""


@dataclass(kw_only=True)
class InspectOptions(_DataOptions):
    hide_names: bool | None = _sets("data.hide_names")
    """Keep file names and group ids out of the page and the result."""
    class_names: str | None = None
    """Full names for the page, as mel=Melanoma,nv=Naevus or as a table with the columns label and name."""


@dataclass(kw_only=True)
class BrowseOptions(ColumnOptions):
    """For serving a folder or table that is not a run."""

    keep_columns: list[str] | None = _sets("data.keep_columns")
    """Further columns of the table to show and filter by."""
    backbone: str | None = _sets("backbone.name")
    """A timm name, a hub name such as facebook/dinov2-small, or a folder of weights."""
    image_size: str | None = _sets("views.image_size")
    """What the network sees: 224, or height x width such as 168x224."""
    window: str | None = _sets("views.window")
    """The values to show of DICOM and deep grey images: a centre and width such as 40,400, or a name such as lung.
    Up to three, such as brain,subdural,bone, become the channels."""
    folder_labels: bool | None = None
    """Take the folders' names as labels; by default unless names are hidden."""
    cache_dir: Path | None = None
    """Where the gallery is kept; also LOOKALIKE_CACHE."""


@dataclass(kw_only=True)
class SharedOptions(_DataOptions):
    """What the cells of a comparison have in common."""

    recipe: Literal["default", "paper"] | None = _sets("recipe")
    """`default` fits the hardware and the time; `paper` is the published setting."""
    config: Path | None = None
    """A TOML file of settings, such as a run's config.toml. Flags overrule it."""
    backbone: str | None = _sets("backbone.name")
    """A timm name, a hub name such as facebook/dinov2-small, a folder of weights, or your own module:Class."""
    pretrained: bool | None = _sets("backbone.pretrained")
    """Start from published weights, not random ones."""
    stage: int | None = _sets("backbone.stage")
    """Cut the backbone after this stage or block; 0 keeps all."""
    frozen: int | None = _sets("backbone.frozen")
    """How many stages to freeze and cache."""
    image_size: str | None = _sets("views.image_size")
    """What the network sees: 224, or height x width such as 168x224."""
    dim: int | None = _sets("embedding.dim")
    """The size of the embedding."""
    subspaces: int | None = _sets("embedding.subspaces")
    """How many subspaces there are at the start."""
    head: str | None = _sets("head.name")
    """average, gate, query, mask, channel, separate, or your own module:Class."""
    objective: str | None = _sets("objective.name")
    """metric, proxy, classifier, diva, or your own module:Class."""
    schedule: str | None = _sets("schedule.name")
    """fixed, clustered, dynamic, or your own module:Class."""
    loss: str | None = _sets("objective.loss.name")
    """supcon, margin, triplet, contrastive, binomial, or any loss of pytorch-metric-learning."""
    miner: str | None = _sets("objective.miner.name")
    """distance-weighted, semi-hard, random, or any miner of pytorch-metric-learning."""
    learning_rate: float | None = _sets("optimiser.rate")
    """Adam's rate for the new layers."""
    minutes: float | None = _sets("budget.minutes")
    """The time for the whole command; 14 by default."""
    epochs: int | None = _sets("budget.epochs")
    """Train for this many passes over the data."""
    steps: int | None = _sets("budget.steps")
    """Train for this many batches."""
    device: str | None = _sets("hardware.device")
    """cpu, cuda or mps; by default the best that is present."""
    hide_names: bool | None = _sets("data.hide_names")
    """Keep file names and group ids out of all pages, tables and results, now and later."""


@dataclass(kw_only=True)
class TrainOptions(SharedOptions):
    method: str | None = _sets("method")
    """auto (the default), adsl, dsl, dcml, a-grouping, diva, single, classifier or untrained."""
    start_from: Path | None = _sets("start_from")
    """A run or a model/ folder whose weights to go on from, with other images or classes.
    A run's settings for the data and for privacy go on too."""
    keep_columns: list[str] | None = _sets("data.keep_columns")
    """Further columns of the table for the gallery to keep, to show and filter by."""
    class_names: str | None = None
    """Full names for pages and plots, as mel=Melanoma,nv=Naevus or as a table with the columns label and name."""
    folder_labels: bool | None = _sets("data.folder_labels")
    """Take the folders' names as labels, as by default. Turn it off where they name patients."""
    seed: int | None = _sets("seed")
    """Seeds the training. The split stays the same."""
    splitting: bool | None = _sets("schedule.splitting")
    """Whether adsl and dsl may add subspaces."""
    refit: bool | None = _sets("budget.refit")
    """Afterwards train again on train plus val, replaying the choices that validation made."""
    tensorboard: bool | None = _sets("tensorboard")
    """Also log the history to the run's tensorboard/ folder."""
    resume: bool = False
    """Continue an interrupted run from its last checkpoint."""


SETTING_KEYS = {option.name: option.metadata["key"] for option in fields(TrainOptions) if option.metadata}


@dataclass(kw_only=True)
class SegmentOptions(_Options):
    background_class: str | None = _sets("background_class")
    """A class with nothing to segment, such as normal."""
    finding: str | None = None
    """The one to segment, if the images have several."""
    recipe: Literal["default", "paper"] | None = _sets("recipe")
    """`default` fits the hardware and the time; `paper` is the published pipeline."""
    encoder: str | None = _sets("encoder")
    """The U-Net's pretrained encoder: a timm name, a folder of weights, or none."""
    image_size: str | None = _sets("image_size")
    """What the U-Net sees: 224, or height x width such as 168x224."""
    threshold: float | None = _sets("threshold")
    """Where to cut the maps, from 0 to 1; by default it is chosen."""
    minutes: float | None = _sets("minutes")
    """The time to take."""
    epochs: int | None = _sets("epochs")
    """Train for this many passes over the data."""
    steps: int | None = _sets("steps")
    """Train for this many batches."""
    seed: int | None = _sets("seed")
    """Seeds the training."""
    device: str | None = None
    """cpu, cuda or mps; by default the best that is present."""
    cache_dir: Path | None = None
    """Where decoded images are kept; also LOOKALIKE_CACHE."""
    overwrite: bool = False
    """Replace an existing output."""

    def given(self) -> dict[str, Any]:
        if self.finding and self.background_class:
            raise LookalikeError("With --finding, the images without it are the background. Omit --background-class.")
        return super().given() | ({"background_class": WITHOUT + self.finding} if self.finding else {})


def refuse_resume_with_overwrite(resume: bool, overwrite: bool, what: str) -> None:
    if resume and overwrite:
        raise LookalikeError(f"--resume continues {what} and --overwrite replaces it. Choose one.")
