"""The public functions name and document their arguments, and hand each to its command."""

import inspect
import tomllib
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import pytest
from docstring_parser import DocstringStyle, parse

import lookalike
from lookalike.api.segmentation import Segmentation
from lookalike.planning.options import ColumnOptions, InspectOptions, SegmentOptions, SharedOptions, TrainOptions

MEMBERS = {
    f"{owner.__name__}.{name}": member
    for owner in (lookalike.Model, Segmentation, lookalike.Explanation)
    for name, member in vars(owner).items()
    if not name.startswith("_")
}
PUBLIC = {name: getattr(lookalike, name) for name in lookalike.__all__} | MEMBERS
FUNCTIONS = {name: thing for name, thing in PUBLIC.items() if inspect.isfunction(thing)}

# Each function's options, and its parameters that are none of them.
OPTIONS = {
    "train": (TrainOptions, "data out settings"),
    "inspect": (InspectOptions, "data out"),
    "Model.index": (
        ColumnOptions,
        "data keep_columns folder_labels prune dry_run include_held_out cache_dir out overwrite",
    ),
    "run": (TrainOptions, "data out on settings"),
    "compare": (SharedOptions, "data out methods seeds folds vary variants baseline on settings plugins"),
    "evaluate": (ColumnOptions, "run data on by out overwrite class_names report hide_names device cache_dir"),
    "predict": (ColumnOptions, "run data out level per_image overwrite device cache_dir"),
    "Model.cluster": (ColumnOptions, "data k out overwrite"),
    "Segmentation.train": (SegmentOptions, "masks settings resume"),
    "Segmentation.compare": (SegmentOptions, "masks out data sources classifiers on settings"),
    "Segmentation.predict": (ColumnOptions, "data out overlays probabilities overwrite"),
    "Segmentation.evaluate": (ColumnOptions, "data masks on cache_dir"),
}


def parameters_of(name):
    return {key: one for key, one in inspect.signature(FUNCTIONS[name]).parameters.items() if key != "self"}


def docstring_of(thing):
    return parse(inspect.getdoc(thing), DocstringStyle.GOOGLE)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_is_named_and_documented(name):
    parameters, docstring = parameters_of(name), docstring_of(FUNCTIONS[name])
    assert [key for key, one in parameters.items() if one.kind in (one.VAR_KEYWORD, one.VAR_POSITIONAL)] == []
    assert [one.arg_name for one in docstring.params if one.description] == list(parameters)
    assert docstring.short_description
    assert docstring.returns.description


def test_every_attribute_is_documented():
    for kind in (lookalike.Answer, lookalike.Explanation):
        assert [one.arg_name for one in docstring_of(kind).params] == [field.name for field in fields(kind)]
    assert all(member.__doc__ for member in MEMBERS.values() if isinstance(member, property | cached_property))


@pytest.mark.parametrize("name", OPTIONS)
def test_the_parameters_are_the_options_with_their_defaults(name):
    kind, own = OPTIONS[name]
    expected = {field.name: field.default for field in fields(kind)}
    if kind is SegmentOptions:
        expected["device"] = "same"
    assert {key: one.default for key, one in parameters_of(name).items() if key not in own.split()} == expected


def test_train_takes_values_in_their_python_forms(table, quick, tmp_path):
    forms = {"backbone": Path(quick["backbone"]), "image_size": (42, 56), "window": (40, 400), "label": None}
    model = lookalike.train(table, str(tmp_path / "run"), **quick | forms, cache_dir=str(tmp_path / "cache"), seed=3)
    written = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (written["views"]["image_size"], written["views"]["window"], written["seed"]) == ([42, 56], [40, 400], 3)
    assert sum(model.subspace_sizes) == quick["dim"]
    assert (tmp_path / "cache").is_dir()


def test_the_segmenter_takes_the_models_device_unless_told(monkeypatch):
    monkeypatch.setattr(
        "lookalike.commands.segment.train.train_segmenter", lambda run, masks, options, more, resume: options
    )
    segment = Segmentation(None, "cpu")
    assert segment.train(steps=3, overwrite=True) == SegmentOptions(steps=3, overwrite=True, device="cpu")
    assert [segment.train(device=device).device for device in ("cuda", None)] == ["cuda", None]
