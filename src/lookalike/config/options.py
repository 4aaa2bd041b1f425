"""The options that several commands share, each declared once with its help text.

A Python function takes them as `**options: Unpack[...]`, and the command line makes a flag of each. This module is
quick to import, so that `--help` is quick.
"""

import ast
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, get_args

from lookalike.errors import LookalikeError

if TYPE_CHECKING:
    from torch import nn

    from lookalike.data.settings import DataSettings

AnyPath = str | Path
Split = Literal["val", "test"]
Recipe = Literal["default", "paper"]
DEFAULT_LEVEL = 0.9
UNTRAINED = "untrained"
DEFAULT_UPLOAD_MB = 100
"""Room for a mammogram of nearly 50 megapixels in 16 bits, uncompressed."""


@dataclass(frozen=True, eq=False)
class Option:
    """What an option's declaration holds besides its Python type and its help text."""

    key: str | None = None
    """The dotted key of the setting for which the option is a short name, if there is such a setting."""
    flag_type: Any = None
    """The type that the command line parses, where Python accepts more forms than a flag can."""
    default: Any = None


class DataOptions(TypedDict, total=False):
    """How to read a folder or a table. Every command that takes DATA has these options."""

    label: Annotated[str | None, Option("data.label")]
    """The table's column of classes or findings, or its 0/1 columns with commas between them."""
    label_separator: Annotated[str | None, Option("data.label_separator")]
    """The text between several findings in one cell. A vertical bar is recognised without this option."""
    uncertain: Annotated[Literal["unknown", "absent", "present"] | None, Option("data.uncertain")]
    """How to count a finding that is marked -1; by default as unknown, so that it enters no loss and no metric."""
    blank: Annotated[Literal["unknown", "absent"] | None, Option("data.blank")]
    """How to count a blank cell in a column of findings; by default as unknown."""
    grades: Annotated[Sequence[str | int] | str | None, Option("data.grades", str)]
    """The classes in their order, from the lowest, such as `0,1,2,3,4`."""
    case: Annotated[str | None, Option("data.case")]
    """What joins several images into one case: the name of a column, `folder`, or `series` for a DICOM series.
    With `none`, only one frame of each file is read."""
    tile_size: Annotated[int | None, Option("data.tile_size")]
    """The side of a slide's tiles in pixels; 224 by default."""
    microns_per_pixel: Annotated[float | None, Option("data.microns_per_pixel")]
    """The resolution at which a slide is cut into tiles; 0.5 by default."""
    group: Annotated[str | None, Option("data.group")]
    """The column or DICOM tag of patients, lesions or studies. A group stays within one split, and never retrieves
    its own images. By default the groups are found automatically, and `none` switches that off. DICOM's ids, and ids
    from a column that names patients, are stored only as keyed hashes."""
    group_pattern: Annotated[str | None, Option("data.group_pattern")]
    """A regular expression whose first brackets find the group in a file's path within the data, such as
    `([0-9]+)[LR]`."""
    split: Annotated[str | None, Option("data.split")]
    """The column that says train, val or test. With `none`, any given split is ignored."""
    image_column: Annotated[str | None, Option("data.image_column")]
    """The column of image paths or ids, if several columns could be meant."""
    images: Annotated[AnyPath | None, Option("data.images", Path)]
    """The folder of the table's images, if they do not lie beside the table."""
    join: Annotated[Any, Option("data.join", Path)]
    """A second table, with columns that the first table lacks."""
    join_on: Annotated[str | None, Option("data.join_on")]
    """The column that links the two tables, or `FIRST=SECOND` if its name differs between them."""


class OtherDataOptions(DataOptions, total=False):
    """How to read data on which a run is scored, other than the data that it was trained on."""

    same_patients: Annotated[bool | None, Option("data.same_patients")]
    """Whether an id that the run's own data also have means the same patient; by default the evidence decides."""


class OutputOptions(TypedDict, total=False):
    cache_dir: Annotated[AnyPath | None, Option(flag_type=Path)]
    """Where decoded images and features are kept; by default LOOKALIKE_CACHE, or the user's cache folder.
    A run remembers its cache."""
    overwrite: Annotated[bool, Option(default=False)]
    """Replace an existing output."""


class JobOptions(OutputOptions, total=False):
    """Where a training runs and writes."""

    device: Annotated[str | None, Option("hardware.device")]
    """cpu, cuda or mps; by default the best that is present."""


class _WindowOption(TypedDict, total=False):
    window: Annotated[Sequence[float] | str | None, Option("views.window", str)]
    """The range of values to show from DICOM and deep grey images: a centre and a width such as `40,400`, or a name
    such as `lung`. Up to three windows, such as `brain,subdural,bone`, become the colour channels."""


class _ClassNamesOption(TypedDict, total=False):
    class_names: Annotated[Mapping[str, str] | AnyPath | None, Option(flag_type=str)]
    """The classes' full names for pages and plots, as `mel=Melanoma,nv=Naevus` or as a table with the columns label
    and name."""


class _BackboneOptions(TypedDict, total=False):
    backbone: Annotated["AnyPath | nn.Module | None", Option("backbone.name", str)]
    """A timm name, a hub name such as `facebook/dinov2-small`, a folder of weights, or your own `module:Class`.
    In Python, `train` and `run` also take a module from (B, 3, H, W) to a feature map, and leave it unchanged."""
    image_size: Annotated[int | Sequence[int] | str | None, Option("views.image_size", str)]
    """The size of the images that the network sees: `224`, or a height and a width such as `168x224`."""


class _SplitOptions(TypedDict, total=False):
    unseen_classes: Annotated[bool | None, Option("data.unseen_classes")]
    """Use the first half of the classes for training, and the second half for testing."""
    split_from: Annotated[AnyPath | None, Option("data.split_from", Path)]
    """An earlier run. The images that it had stay in the splits that it gave them."""
    hide_names: Annotated[bool | None, Option("data.hide_names")]
    """Keep file names and group ids out of all pages, tables and results. A run keeps this choice for good."""


class IndexOptions(DataOptions, total=False):
    keep_columns: Annotated[Sequence[str] | str | None, Option("data.keep_columns", list[str])]
    """Further columns of the table that the gallery keeps, to show and to filter by, such as `age,sex`."""


class EvaluateOptions(OtherDataOptions, _ClassNamesOption):
    pass


class InspectOptions(DataOptions, _SplitOptions, _WindowOption, _ClassNamesOption, OutputOptions):
    pass


class BrowseOptions(IndexOptions, _BackboneOptions, _WindowOption, total=False):
    """The options for serving a folder or a table that is not a run."""

    folder_labels: Annotated[bool | None, Option()]
    """Take the folders' names as labels; by default unless names are hidden."""


class CompareOptions(DataOptions, _SplitOptions, _WindowOption, _BackboneOptions, JobOptions, total=False):
    """The options of a training that all runs of a comparison can share."""

    recipe: Annotated[Recipe | None, Option("recipe")]
    """`default` fits the hardware and the time; `paper` is the published setting."""
    config: Annotated[AnyPath | None, Option(flag_type=Path)]
    """A TOML file of settings, such as a run's config.toml. The other options overrule it."""
    pretrained: Annotated[bool | None, Option("backbone.pretrained")]
    """Start from published weights, which is the default, or else from random ones."""
    stage: Annotated[int | None, Option("backbone.stage")]
    """Cut the backbone after this stage or block; 0 keeps all of it."""
    frozen: Annotated[int | None, Option("backbone.frozen")]
    """How many of the backbone's stages to freeze. Their output is cached."""
    dim: Annotated[int | None, Option("embedding.dim")]
    """The size of the embedding."""
    subspaces: Annotated[int | None, Option("embedding.subspaces")]
    """How many subspaces the embedding has at the start."""
    head: Annotated[str | None, Option("head.name")]
    """average, gate, query, mask, channel, separate, or your own `module:Class`."""
    objective: Annotated[str | None, Option("objective.name")]
    """metric, proxy, classifier, diva, or your own `module:Class`."""
    schedule: Annotated[str | None, Option("schedule.name")]
    """fixed, clustered, dynamic, or your own `module:Class`."""
    loss: Annotated[str | None, Option("objective.loss.name")]
    """supcon, margin, triplet, contrastive, binomial, or any loss of pytorch-metric-learning."""
    miner: Annotated[str | None, Option("objective.miner.name")]
    """distance-weighted, semi-hard, random, or any miner of pytorch-metric-learning."""
    learning_rate: Annotated[float | None, Option("optimiser.rate")]
    """Adam's learning rate for the new layers."""
    minutes: Annotated[float | None, Option("budget.minutes")]
    """The time for the whole run; 14 by default."""
    epochs: Annotated[int | None, Option("budget.epochs")]
    """Train for this many passes over the data, with no time limit."""
    steps: Annotated[int | None, Option("budget.steps")]
    """Train for this many batches, with no time limit."""


class TrainOptions(CompareOptions, IndexOptions, _ClassNamesOption, total=False):
    method: Annotated[str | None, Option("method")]
    """auto (the default), adsl, dsl, dcml, a-grouping, diva, single, classifier or untrained."""
    start_from: Annotated[AnyPath | None, Option("start_from", Path)]
    """A run or a model/ folder whose weights to train further, on other images or classes.
    A run's settings for the data and for privacy carry over too."""
    folder_labels: Annotated[bool | None, Option("data.folder_labels")]
    """Take the folders' names as labels, which is the default. Turn this off where the folders name patients."""
    seed: Annotated[int | None, Option("seed")]
    """The random seed of the training. It does not change the split."""
    splitting: Annotated[bool | None, Option("schedule.splitting")]
    """Whether adsl and dsl may add subspaces."""
    refit: Annotated[bool | None, Option("budget.refit")]
    """Afterwards train again on the training and validation images, with the choices that validation made."""
    tensorboard: Annotated[bool | None, Option("tensorboard")]
    """Also log the history to the run's tensorboard/ folder."""
    resume: Annotated[bool, Option(default=False)]
    """Continue an interrupted run from its last checkpoint."""


class SegmentOptions(OutputOptions, total=False):
    """The options for training a segmenter. Their keys are those of the segmenter's settings."""

    background_class: Annotated[str | None, Option("background_class")]
    """A class with nothing to segment, such as normal."""
    finding: Annotated[str | None, Option()]
    """The finding to segment, if the images have several."""
    recipe: Annotated[Recipe | None, Option("recipe")]
    """`default` fits the hardware and the time; `paper` is the published pipeline."""
    encoder: Annotated[AnyPath | None, Option("encoder", str)]
    """The U-Net's pretrained encoder: a timm name, a folder of weights, or `none`."""
    image_size: Annotated[int | Sequence[int] | str | None, Option("image_size", str)]
    """The size of the images that the U-Net sees: `224`, or a height and a width such as `168x224`."""
    threshold: Annotated[float | None, Option("threshold")]
    """The value from 0 to 1 at which a map becomes a mask; by default it is chosen automatically."""
    minutes: Annotated[float | None, Option("minutes")]
    """The time for the training; 6 by default. A comparison gives it to each source and each U-Net, 3 by default."""
    epochs: Annotated[int | None, Option("epochs")]
    """Train for this many passes over the data, with no time limit."""
    steps: Annotated[int | None, Option("steps")]
    """Train for this many batches, with no time limit."""
    seed: Annotated[int | None, Option("seed")]
    """The random seed of the training."""


class MaskComparisonOptions(SegmentOptions, OtherDataOptions):
    pass


def options_in(group: type) -> dict[str, tuple[Any, Option]]:
    """The Python type and the declaration of each option in one of the classes above, by the option's name."""
    return {name: (get_args(hint)[0], get_args(hint)[1]) for name, hint in group.__annotations__.items()}


def help_of(group: type, name: str) -> str:
    return _help_texts()[group.__annotations__[name]]


@cache
def _help_texts() -> dict[Any, str]:
    """The docstring of each option, by its annotation. Python keeps such docstrings only in the source."""
    module, texts = sys.modules[__name__], {}
    for group in ast.parse(inspect.getsource(module)).body:
        if isinstance(group, ast.ClassDef):
            for statements in pairwise(group.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[getattr(module, group.name).__annotations__[name]] = " ".join(text.split())
    return texts


def setting_keys(group: type) -> dict[str, str]:
    """The dotted key of the setting that each option stands for, by the option's name."""
    return {name: option.key for name, (_, option) in options_in(group).items() if option.key}


SETTING_KEYS = setting_keys(TrainOptions)


def given_settings(group: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the group's options that were given, by the dotted keys of their settings."""
    values = {key: options.get(name) for name, key in setting_keys(group).items()}
    return {key: str(value) if isinstance(value, Path) else value for key, value in values.items() if value is not None}


def data_settings(source: AnyPath, options: DataOptions) -> "DataSettings":
    """The settings for reading `source`, from those options that describe data."""
    from lookalike.data.settings import DataSettings
    from lookalike.settings import parse_settings

    given = given_settings(TrainOptions, options) | given_settings(OtherDataOptions, options)
    values = {key.removeprefix("data."): value for key, value in given.items() if key.startswith("data.")}
    return parse_settings(DataSettings, {"source": str(source), **values})


def segmenter_settings(options: SegmentOptions) -> dict[str, Any]:
    finding = options.get("finding")
    if finding and options.get("background_class"):
        raise LookalikeError("With --finding, the images without it are the background. Omit --background-class.")
    # Imported late, since `--help` must not load NumPy.
    from lookalike.data.labels.kind import WITHOUT

    return given_settings(SegmentOptions, options) | ({"background_class": WITHOUT + finding} if finding else {})
