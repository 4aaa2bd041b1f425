"""`lookalike.train` and `lookalike.run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lookalike.api.arguments import AnyPath, Data, data_path, options_from
from lookalike.api.model import Model
from lookalike.api.opening import load
from lookalike.models.backbones.own_module import remember
from lookalike.planning.options import Split, TrainOptions


def train(
    data: Data = None,
    out: AnyPath | None = None,
    *,
    label: str | None = None,
    label_separator: str | None = None,
    uncertain: Literal["unknown", "absent", "present"] | None = None,
    blank: Literal["unknown", "absent"] | None = None,
    grades: Sequence[str | int] | str | None = None,
    case: str | None = None,
    tile_size: int | None = None,
    microns_per_pixel: float | None = None,
    group: str | None = None,
    group_pattern: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    images: AnyPath | None = None,
    join: Data = None,
    join_on: str | None = None,
    keep_columns: Sequence[str] | str | None = None,
    class_names: Mapping[str, str] | AnyPath | None = None,
    folder_labels: bool | None = None,
    hide_names: bool | None = None,
    unseen_classes: bool | None = None,
    split_from: AnyPath | None = None,
    window: Sequence[float] | str | None = None,
    method: str | None = None,
    recipe: Literal["default", "paper"] | None = None,
    backbone: AnyPath | nn.Module | None = None,
    start_from: AnyPath | None = None,
    pretrained: bool | None = None,
    stage: int | None = None,
    frozen: int | None = None,
    image_size: int | Sequence[int] | str | None = None,
    dim: int | None = None,
    subspaces: int | None = None,
    splitting: bool | None = None,
    head: str | None = None,
    objective: str | None = None,
    schedule: str | None = None,
    loss: str | None = None,
    miner: str | None = None,
    learning_rate: float | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    refit: bool | None = None,
    seed: int | None = None,
    device: str | None = None,
    tensorboard: bool | None = None,
    config: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    cache_dir: AnyPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Model:
    """Train a model on labelled images, as `lookalike train` does.

    An argument overrules `settings`, which overrule `config`, which overrules the recipe. What is left at `None`
    everywhere is worked out from the data, the hardware and the time, and recorded in the run's `config.toml`.

    Args:
        data: A folder with a subfolder for each class, a table's file or a DataFrame; optional with `config`.
        out: The folder to write the run to. Required.
        label: The table's column of classes or findings, or its 0/1 columns with commas between them.
        label_separator: What stands between several findings in one cell. A bar needs no option.
        uncertain: How to count a finding that is marked -1; by default as unknown.
        blank: How to count a blank cell of findings; by default as unknown.
        grades: The classes in their order, from the lowest, such as `[0, 1, 2, 3, 4]`.
        case: What joins several images into one case: a column, `"folder"`, or `"series"` for DICOM's.
        tile_size: The side of a slide's tiles in pixels; 224 by default.
        microns_per_pixel: The resolution at which a slide is cut; 0.5 by default.
        group: The column of patients, lesions or studies. A group is never split, and never retrieves itself.
            It may be a DICOM tag. By default the groups are found, and `"none"` switches that off. Patient ids are
            stored as keyed hashes.
        group_pattern: A regular expression whose first brackets find the group in a file's path.
        split: The column that says train, val or test. `"none"` ignores any given split.
        image_column: The column of paths or ids, if several could be meant.
        images: The folder of the table's images, if they do not lie beside it.
        join: A second table, for columns that the first lacks.
        join_on: The column that links the two tables, or `"FIRST=SECOND"` if its names differ.
        keep_columns: Further columns for the gallery to keep, to show and filter by: `["age", "sex"]` or `"age,sex"`.
        class_names: Full names for pages and plots: `{"mel": "Melanoma"}`, or a table with `label` and `name`.
        folder_labels: False if the folders' names are no labels, as where they name patients.
        hide_names: Keep file names and group ids out of the report and the web page.
        unseen_classes: Train on the first half of the classes, and test on the second.
        split_from: A run whose split to keep for the images that it had.
        window: The centre and width of the values to show, such as `(40, 400)`, for DICOM and deep grey images.
        method: auto (the default), adsl, dsl, dcml, a-grouping, diva, single, classifier or untrained.
        recipe: `"default"` fits the hardware and the time; `"paper"` is the published setting.
        backbone: A timm name, a hub name such as `"facebook/dinov2-small"`, a folder of weights, or your own module
            from (B, 3, H, W) to a feature map. The module itself is left as it is.
        start_from: A run or a `model/` folder whose weights to go on from, with other images or classes.
        pretrained: Start from published weights (the default), not random ones.
        stage: Cut the backbone after this stage or block; 0 keeps all.
        frozen: How many stages to freeze and cache.
        image_size: What the network sees: `224`, or height and width as `(168, 224)` or `"168x224"`.
        dim: The size of the embedding.
        subspaces: How many subspaces there are at the start.
        splitting: Whether adsl and dsl may add subspaces.
        head: average, gate, query, mask, channel, separate, or your own `"module:Class"`.
        objective: metric, proxy, classifier, diva, or your own `"module:Class"`.
        schedule: fixed, clustered, dynamic, or your own `"module:Class"`.
        loss: supcon, margin, triplet, contrastive, binomial, or any loss of pytorch-metric-learning.
        miner: distance-weighted, semi-hard, random, or any miner of pytorch-metric-learning.
        learning_rate: Adam's rate for the new layers.
        minutes: The time for the whole call; 14 by default.
        epochs: Train for this many passes over the data, in place of a time.
        steps: Train for this many batches, in place of a time.
        refit: Afterwards train again on train plus val, replaying the choices that validation made.
        seed: Seeds the training. The split stays the same.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        tensorboard: Also log the history to the run's `tensorboard/` folder.
        config: A TOML file of settings, such as a run's `config.toml`.
        settings: Any keys of `config.toml`, such as `{"optimiser.weight_decay": 0.01}`.
        cache_dir: Where decoded images and features are kept; by default `LOOKALIKE_CACHE`, or the user's cache folder.
            The run remembers it, so that every later call uses it too.
        resume: Continue an interrupted run from its last checkpoint.
        overwrite: Replace an existing run.

    Returns:
        The trained model. Fill its gallery with `Model.index` before you search.
    """
    from lookalike.commands import train as training

    if out is None:
        raise TypeError("train() needs `out`, the folder to write the run to")
    backbone = remember(backbone) if isinstance(backbone, nn.Module) else backbone
    parsed = options_from(TrainOptions, locals())
    with data_path(data, parsed) as source:
        return load(training.train(source, out, parsed, settings).path, device=parsed.device)


def run(
    data: Data = None,
    out: AnyPath | None = None,
    *,
    on: Split = "test",
    label: str | None = None,
    label_separator: str | None = None,
    uncertain: Literal["unknown", "absent", "present"] | None = None,
    blank: Literal["unknown", "absent"] | None = None,
    grades: Sequence[str | int] | str | None = None,
    case: str | None = None,
    tile_size: int | None = None,
    microns_per_pixel: float | None = None,
    group: str | None = None,
    group_pattern: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    images: AnyPath | None = None,
    join: Data = None,
    join_on: str | None = None,
    keep_columns: Sequence[str] | str | None = None,
    class_names: Mapping[str, str] | AnyPath | None = None,
    folder_labels: bool | None = None,
    hide_names: bool | None = None,
    unseen_classes: bool | None = None,
    split_from: AnyPath | None = None,
    window: Sequence[float] | str | None = None,
    method: str | None = None,
    recipe: Literal["default", "paper"] | None = None,
    backbone: AnyPath | nn.Module | None = None,
    start_from: AnyPath | None = None,
    pretrained: bool | None = None,
    stage: int | None = None,
    frozen: int | None = None,
    image_size: int | Sequence[int] | str | None = None,
    dim: int | None = None,
    subspaces: int | None = None,
    splitting: bool | None = None,
    head: str | None = None,
    objective: str | None = None,
    schedule: str | None = None,
    loss: str | None = None,
    miner: str | None = None,
    learning_rate: float | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    refit: bool | None = None,
    seed: int | None = None,
    device: str | None = None,
    tensorboard: bool | None = None,
    config: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    cache_dir: AnyPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Model:
    """Train, score, write the report and fill the gallery, as `lookalike run` does. It needs no labels.

    Args:
        data: A folder of images, a table's file or a DataFrame.
        out: The folder to write the run to. Required.
        on: The split to score. Choose settings on `"val"`, and score `"test"` once.
        label: As in `train`.
        label_separator: As in `train`.
        uncertain: As in `train`.
        blank: As in `train`.
        grades: As in `train`.
        case: As in `train`.
        tile_size: As in `train`.
        microns_per_pixel: As in `train`.
        group: As in `train`.
        group_pattern: As in `train`.
        split: As in `train`.
        image_column: As in `train`.
        images: As in `train`.
        join: As in `train`.
        join_on: As in `train`.
        keep_columns: As in `train`.
        class_names: As in `train`.
        folder_labels: As in `train`.
        hide_names: As in `train`.
        unseen_classes: As in `train`.
        split_from: As in `train`.
        window: As in `train`.
        method: As in `train`.
        recipe: As in `train`.
        backbone: As in `train`.
        start_from: As in `train`.
        pretrained: As in `train`.
        stage: As in `train`.
        frozen: As in `train`.
        image_size: As in `train`.
        dim: As in `train`.
        subspaces: As in `train`.
        splitting: As in `train`.
        head: As in `train`.
        objective: As in `train`.
        schedule: As in `train`.
        loss: As in `train`.
        miner: As in `train`.
        learning_rate: As in `train`.
        minutes: As in `train`.
        epochs: As in `train`.
        steps: As in `train`.
        refit: As in `train`.
        seed: As in `train`.
        device: As in `train`.
        tensorboard: As in `train`.
        config: As in `train`.
        settings: As in `train`.
        cache_dir: As in `train`.
        resume: As in `train`.
        overwrite: As in `train`.

    Returns:
        The model, ready to search. Its `metrics` are the run's.
    """
    from lookalike.commands.run import run

    if out is None:
        raise TypeError("run() needs `out`, the folder to write the run to")
    backbone = remember(backbone) if isinstance(backbone, nn.Module) else backbone
    with data_path(data, parsed := options_from(TrainOptions, locals())) as source:
        run(source, Path(out), parsed, settings, on)
    return load(out, device=parsed.device)
