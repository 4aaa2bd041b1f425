"""The options that several commands share, each declared once with its help text.

A Python function takes the options as `**options: Unpack[...]`, and the command line makes a flag of each option. This
module imports no large library, so that `--help` starts quickly.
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
    from lookalike.metrics.operating_points import Goal

AnyPath = str | Path
Split = Literal["val", "test"]
Recipe = Literal["default", "paper"]
MaskFormat = Literal["png", "nifti", "dicom-seg", "geojson"]
DEFAULT_LEVEL = 0.9
UNTRAINED = "untrained"
DEFAULT_UPLOAD_MB = 100
"""The server's default limit on an upload, in megabytes. It fits an uncompressed 16-bit mammogram of nearly 50
megapixels."""


@dataclass(frozen=True, eq=False)
class Option:
    """The details of an option besides its Python type and its help text, such as the setting that it changes."""

    key: str | None = None
    """The dotted key of the setting for which the option is a short name, if there is such a setting."""
    flag_type: Any = None
    """The type that the command line parses. It is set only if Python accepts more types of value than a flag can."""
    default: Any = None


class DataOptions(TypedDict, total=False):
    """The options that say how to read a folder or a table of images. Every command that takes DATA has them."""

    label: Annotated[str | None, Option("data.label")]
    """The table's column that holds the classes or findings. If each finding has a 0/1 column, list these columns with
    commas between them."""
    target: Annotated[str | None, Option()]
    """The table's column that holds a number to learn, such as an age. It is short for --label with --numbers."""
    numbers: Annotated[bool | None, Option("data.numbers")]
    """Whether the labels are quantities. Say no if they are many classes that are named by numbers."""
    label_separator: Annotated[str | None, Option("data.label_separator")]
    """The text that separates several findings within one cell. A vertical bar is recognised without this option."""
    uncertain: Annotated[Literal["unknown", "absent", "present"] | None, Option("data.uncertain")]
    """How to treat a finding that the table marks as uncertain with -1. By default it counts as unknown, and is left
    out of the loss and the metrics."""
    blank: Annotated[Literal["unknown", "absent"] | None, Option("data.blank")]
    """How to treat an empty cell in a finding's 0/1 column. By default the finding counts as unknown."""
    grades: Annotated[Sequence[str | int] | str | None, Option("data.grades", str)]
    """Treat the classes as ordered grades. List them from the lowest to the highest, such as `0,1,2,3,4`."""
    case: Annotated[str | None, Option("data.case")]
    """How to combine several images into one case, which gets one embedding: give a column of case ids, `folder` for
    one case per folder, or `series` for one case per DICOM series. By default, each series in a folder of CT, MR or
    PET slices is a case. With `none`, each file is a single image, and only one of its frames is read."""
    tile_size: Annotated[int | None, Option("data.tile_size")]
    """The side of a slide's tiles in pixels; 224 by default."""
    microns_per_pixel: Annotated[float | None, Option("data.microns_per_pixel")]
    """The resolution at which a slide is cut into tiles, in microns per pixel; 0.5 by default."""
    slide_microns: Annotated[float | None, Option("data.slide_microns")]
    """The resolution at which your slides were scanned, in microns per pixel, such as 0.25 for 40×. It is used for the
    slides whose files state no resolution."""
    frames_per_second: Annotated[float | None, Option("data.frames_per_second")]
    """How many frames to read from each second of a video; 5 by default."""
    group: Annotated[str | None, Option("data.group")]
    """The column or DICOM tag that identifies the patient, lesion or study of each image. The images of a group stay in
    one split, and never count as matches for each other. By default the groups are found automatically, and `none`
    switches that off. DICOM ids and patient ids are stored only as keyed hashes."""
    group_pattern: Annotated[str | None, Option("data.group_pattern")]
    """A regular expression that extracts an image's group from its path within the data folder. The text that the first
    parentheses match is the group, as in `([0-9]+)[LR]`."""
    split: Annotated[str | None, Option("data.split")]
    """The column that assigns each image to train, val or test. With `none`, any split that the data come with is
    ignored, and a new split is made."""
    image_column: Annotated[str | None, Option("data.image_column")]
    """The table's column of image paths or ids. It is needed only if the column cannot be recognised automatically."""
    images: Annotated[AnyPath | None, Option("data.images", Path)]
    """The folder that holds the table's images, if they are not in the same folder as the table."""
    join: Annotated[Any, Option("data.join", Path)]
    """A second table whose columns are added to the first table, such as a table of labels or of patients."""
    join_on: Annotated[str | None, Option("data.join_on")]
    """The column by which the rows of the --join table are matched to the first table. Write `FIRST=SECOND` if the two
    tables name this column differently."""


class OtherDataOptions(DataOptions, total=False):
    """The options for reading an external data set, on which a run is evaluated but was not trained."""

    same_patients: Annotated[bool | None, Option("data.same_patients")]
    """Whether an id that occurs both in these data and in the run's training data means the same patient. By default
    this is inferred from the data."""


class OutputOptions(TypedDict, total=False):
    cache_dir: Annotated[AnyPath | None, Option(flag_type=Path)]
    """The folder in which decoded images and features are cached. By default it is LOOKALIKE_CACHE, or else the user's
    cache folder. A run remembers its cache folder for later commands."""
    overwrite: Annotated[bool, Option(default=False)]
    """Replace the output if it already exists."""


class JobOptions(OutputOptions, total=False):
    """The options for a training's output and for the device that it runs on."""

    device: Annotated[str | None, Option("hardware.device")]
    """The device to compute on: cpu, cuda or mps. By default a GPU is used if one is available."""


class _WindowOption(TypedDict, total=False):
    window: Annotated[Sequence[float] | str | None, Option("views.window", str)]
    """The range of values to show from DICOM files and grey images of more than 8 bits. Give a centre and a width such
    as `40,400`, or a name such as `lung`. Up to three windows, such as `brain,subdural,bone`, become the three colour
    channels."""


class _ClassNamesOption(TypedDict, total=False):
    class_names: Annotated[Mapping[str, str] | AnyPath | None, Option(flag_type=str)]
    """The full names of the classes, to show in pages and plots. Give pairs such as `mel=Melanoma,nv=Naevus`, or a
    table with the columns label and name."""


class _BackboneOptions(TypedDict, total=False):
    backbone: Annotated["AnyPath | nn.Module | None", Option("backbone.name", str)]
    """The pretrained network to start from: a timm name, a Hugging Face name such as `facebook/dinov2-small`, a folder
    of weights, or your own `module:Class`. In Python, `train` and `run` also accept a PyTorch module that maps images
    (B, 3, H, W) to a feature map, and they do not modify that module."""
    image_size: Annotated[int | Sequence[int] | str | None, Option("views.image_size", str)]
    """The size of the images that the network sees: `224`, or a height and a width such as `168x224`."""


class _SplitOptions(TypedDict, total=False):
    unseen_classes: Annotated[bool | None, Option("data.unseen_classes")]
    """Test on classes that the model has never seen: train on the first half of the classes, and test on the second
    half."""
    split_from: Annotated[AnyPath | None, Option("data.split_from", Path)]
    """An earlier run whose split to reuse. Each image that was in that run keeps its place in train, val or test."""
    hide_names: Annotated[bool | None, Option("data.hide_names")]
    """Keep file names and group ids out of all pages, tables and results. A run remembers this choice permanently."""


class IndexOptions(DataOptions, total=False):
    keep_columns: Annotated[Sequence[str] | str | None, Option("data.keep_columns", list[str])]
    """Further columns of the table to store in the gallery, such as `age,sex`. Search results show these columns and
    can be filtered by them."""


class OperatingPointOptions(TypedDict, total=False):
    """The options that choose an operating point, which is stored with the model and which `predict` then applies."""

    positive: Annotated[Sequence[str | int] | str | int | None, Option(flag_type=str)]
    """The classes that count as positive at the operating point, such as `mel,bcc`. A single grade stands for that
    grade or a higher one. For findings the default is all of them, and each also gets a separate threshold."""
    sensitivity: Annotated[float | None, Option()]
    """Choose the threshold that reaches this sensitivity, such as 0.9. It is chosen on held-out images, and is stored
    with the model in place of any earlier threshold."""
    specificity: Annotated[float | None, Option()]
    """Choose the threshold that reaches this specificity, instead of a sensitivity."""


class EvaluateOptions(OtherDataOptions, OperatingPointOptions, _ClassNamesOption):
    pass


class RecalibrateOptions(OtherDataOptions, OperatingPointOptions, OutputOptions):
    pass


class InspectOptions(DataOptions, _SplitOptions, _WindowOption, _ClassNamesOption, OutputOptions):
    pass


class BrowseOptions(IndexOptions, _BackboneOptions, _WindowOption, total=False):
    """The options for serving a folder or a table of images directly, without a trained run."""

    folder_labels: Annotated[bool | None, Option()]
    """Use the name of each image's folder as its label. This is the default, unless names are hidden."""


class CompareOptions(DataOptions, _SplitOptions, _WindowOption, _BackboneOptions, JobOptions, total=False):
    """The training options that a comparison accepts too, and applies to all of its runs."""

    recipe: Annotated[Recipe | None, Option("recipe")]
    """The set of default settings. `default` adapts to the hardware and the time limit, and `paper` uses the settings
    that the method's paper published."""
    config: Annotated[AnyPath | None, Option(flag_type=Path)]
    """A TOML file of settings, such as a run's config.toml. Any other option that you give overrides the file."""
    pretrained: Annotated[bool | None, Option("backbone.pretrained")]
    """Whether the backbone starts from its published weights, which is the default, or from random weights."""
    stage: Annotated[int | None, Option("backbone.stage")]
    """Use the backbone only up to this stage or transformer block. 0 uses the whole backbone."""
    frozen: Annotated[int | None, Option("backbone.frozen")]
    """How many of the backbone's first stages to leave untrained. Their output is computed once and cached."""
    dim: Annotated[int | None, Option("embedding.dim")]
    """The number of dimensions of the embedding."""
    subspaces: Annotated[int | None, Option("embedding.subspaces")]
    """The number of subspaces that the embedding is divided into at the start of the training."""
    head: Annotated[str | None, Option("head.name")]
    """The head, which pools the feature map into an embedding: average, gate, query, mask, channel, separate, or your
    own `module:Class`."""
    objective: Annotated[str | None, Option("objective.name")]
    """The objective, which computes the training loss: metric, proxy, classifier, diva, or your own `module:Class`."""
    schedule: Annotated[str | None, Option("schedule.name")]
    """The schedule, which decides when subspaces are added and which images each trains on: fixed, clustered, dynamic,
    or your own `module:Class`."""
    loss: Annotated[str | None, Option("objective.loss.name")]
    """The metric loss: supcon, margin, triplet, contrastive, binomial, or any loss of pytorch-metric-learning."""
    miner: Annotated[str | None, Option("objective.miner.name")]
    """The miner, which picks the triplets of a batch for the loss: distance-weighted, semi-hard, nearest, random, or
    any miner of pytorch-metric-learning."""
    learning_rate: Annotated[float | None, Option("optimiser.rate")]
    """The learning rate of the layers that are added to the backbone. The backbone's rate is scaled with it."""
    minutes: Annotated[float | None, Option("budget.minutes")]
    """The time limit for the whole command, in minutes; 14 by default. More time buys more learners."""
    epochs: Annotated[int | None, Option("budget.epochs")]
    """Train for this many passes over the training images, instead of for the default time."""
    steps: Annotated[int | None, Option("budget.steps")]
    """Train for this many batches, instead of for the default time."""


class TrainOptions(CompareOptions, IndexOptions, _ClassNamesOption, total=False):
    method: Annotated[str | None, Option("method")]
    """The training method: auto (the default), adsl, dsl, dcml, a-grouping, diva, single, classifier or untrained."""
    learners: Annotated[Sequence[str] | str | None, Option("learners", str)]
    """The backbones of further networks to train and join with the first, separated by commas, or `none`. By default,
    the method auto adds as many ConvNeXts as the time allows, unless you choose its --backbone."""
    start_from: Annotated[AnyPath | None, Option("start_from", Path)]
    """An earlier run or its model/ folder, whose weights to train further on other images or classes. The earlier run's
    data and privacy settings are taken over too."""
    folder_labels: Annotated[bool | None, Option("data.folder_labels")]
    """Use the name of each image's folder as its label, which is the default. Turn this off if the folders are named
    after patients."""
    seed: Annotated[int | None, Option("seed")]
    """The random seed of the training. It does not change the split."""
    splitting: Annotated[bool | None, Option("schedule.splitting")]
    """Whether the methods adsl and dsl may split the embedding into more subspaces during the training."""
    refit: Annotated[bool | None, Option("budget.refit")]
    """After the training, train a second time on the training and validation images together. The second training
    reuses the choices that validation made in the first, such as when to stop."""
    tensorboard: Annotated[bool | None, Option("tensorboard")]
    """Also log the history to the run's tensorboard/ folder."""
    resume: Annotated[bool, Option(default=False)]
    """Continue an interrupted run from its last checkpoint."""


class RunOptions(TrainOptions, OperatingPointOptions):
    pass


class SegmentOptions(OutputOptions, total=False):
    """The options for training a segmenter. Each `Option.key` names a field of `SegmentSettings`."""

    background_class: Annotated[str | None, Option("background_class")]
    """The class whose images contain nothing to segment, such as `normal`."""
    finding: Annotated[str | None, Option()]
    """The finding to segment, if the images are labelled with several findings."""
    recipe: Annotated[Recipe | None, Option("recipe")]
    """The set of default settings. `default` adapts to the hardware and the time limit, and `paper` follows the
    published segmentation pipeline."""
    encoder: Annotated[AnyPath | None, Option("encoder", str)]
    """The U-Net's pretrained encoder: a timm name, a folder of weights, or `none`."""
    image_size: Annotated[int | Sequence[int] | str | None, Option("image_size", str)]
    """The size of the images that the U-Net sees: `224`, or a height and a width such as `168x224`."""
    threshold: Annotated[float | None, Option("threshold")]
    """The value from 0 to 1 above which a pixel of an attention map belongs to the mask. By default it is chosen
    automatically."""
    minutes: Annotated[float | None, Option("minutes")]
    """The time limit for the training, in minutes; 6 by default. In a comparison, each source of maps and each U-Net
    gets this time, and the default is 3."""
    epochs: Annotated[int | None, Option("epochs")]
    """Train for this many passes over the training images, instead of for the default time."""
    steps: Annotated[int | None, Option("steps")]
    """Train for this many batches, instead of for the default time."""
    seed: Annotated[int | None, Option("seed")]
    """The random seed of the training."""


class MaskComparisonOptions(SegmentOptions, OtherDataOptions):
    pass


def options_in(group: type) -> dict[str, tuple[Any, Option]]:
    """Return the Python type and the `Option` of each option in a class such as `TrainOptions`, by the option's
    name."""
    return {name: (get_args(hint)[0], get_args(hint)[1]) for name, hint in group.__annotations__.items()}


def help_of(group: type, name: str) -> str:
    return _help_texts()[group.__annotations__[name]]


@cache
def _help_texts() -> dict[Any, str]:
    """Return the docstring of each option, keyed by the option's annotation.

    The docstrings are parsed from this module's source, because Python discards the docstrings of attributes.
    """
    module, texts = sys.modules[__name__], {}
    for group in ast.parse(inspect.getsource(module)).body:
        if isinstance(group, ast.ClassDef):
            for statements in pairwise(group.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[getattr(module, group.name).__annotations__[name]] = " ".join(text.split())
    return texts


def setting_keys(group: type) -> dict[str, str]:
    """Return a mapping from each option's name to the dotted key of its setting, such as `dim` to `embedding.dim`."""
    return {name: option.key for name, (_, option) in options_in(group).items() if option.key}


SETTING_KEYS = setting_keys(TrainOptions)


def given_settings(group: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the options that the user gave, keyed by the dotted names of their settings."""
    values = {key: options.get(name) for name, key in setting_keys(group).items()}
    if "data.label" in values and (target := options.get("target")):
        if values["data.label"] not in (None, target) or values.get("data.numbers") is False:
            raise LookalikeError("--target names the column of labels, and says that they are numbers. Give it alone.")
        values |= {"data.label": target, "data.numbers": True}
    return {key: str(value) if isinstance(value, Path) else value for key, value in values.items() if value is not None}


def data_settings(source: AnyPath, options: DataOptions) -> "DataSettings":
    """Build the settings for reading the data at `source` from the user's data options."""
    from lookalike.data.settings import DataSettings
    from lookalike.settings import parse_settings

    given = given_settings(TrainOptions, options) | given_settings(OtherDataOptions, options)
    values = {key.removeprefix("data."): value for key, value in given.items() if key.startswith("data.")}
    return parse_settings(DataSettings, {"source": str(source), **values})


def goal_of(options: OperatingPointOptions) -> "Goal | None":
    """Return what the options ask of an operating point, or None if they ask for none."""
    from lookalike.metrics.operating_points import Goal

    return Goal.given(options.get("positive"), options.get("sensitivity"), options.get("specificity"))


def segmenter_settings(options: SegmentOptions) -> dict[str, Any]:
    finding = options.get("finding")
    if finding and options.get("background_class"):
        raise LookalikeError(
            "With --finding, the images that lack the finding already serve as the background class. Leave out "
            "--background-class."
        )
    # This is imported here, because `--help` must not load NumPy.
    from lookalike.data.labels.kind import WITHOUT

    return given_settings(SegmentOptions, options) | ({"background_class": WITHOUT + finding} if finding else {})
