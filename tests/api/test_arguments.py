"""The public functions name and document their arguments, and hand each to its command."""

import inspect
import subprocess
import sys
import tomllib
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import pytest
from docstring_parser import DocstringStyle, parse

import lookalike
from lookalike.api.segmentation import Segmentation
from lookalike.cli import app
from lookalike.config.options import DataOptions

MEMBERS = {
    f"{owner.__name__}.{name}": member
    for owner in (lookalike.Model, Segmentation, lookalike.Explanation)
    for name, member in vars(owner).items()
    if not name.startswith("_")
}
PUBLIC = {name: getattr(lookalike, name) for name in lookalike.__all__} | MEMBERS
FUNCTIONS = {name: thing for name, thing in PUBLIC.items() if inspect.isfunction(thing)}

COMMANDS = {
    **{name: name for name in ("inspect", "train", "run", "compare", "evaluate", "predict", "recalibrate")},
    **{f"Model.{name}": name for name in ("index", "cluster")},
    **{f"Segmentation.{name}": f"segment {name}" for name in ("train", "predict", "evaluate", "compare")},
}
"""The command of each function that takes shared options."""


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


def flags_of(command):
    group = app
    for word in command.split():
        group = group[word]
    arguments = group.assemble_argument_collection(parse_docstring=True)
    return {argument.field_info.name: argument for argument in arguments}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_function_has_the_options_of_its_command(name):
    flags, parameters = flags_of(COMMANDS[name]), parameters_of(name)
    # A method gets its run and its device from the model.
    assert set(flags) - set(parameters) <= {"json", "plugins", "run", "device"}
    assert set(parameters) - set(flags) == set()


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"Segmentation.train"}))
def test_the_data_options_have_the_same_help_everywhere(name):
    flags = flags_of(COMMANDS[name])
    documented = {one.arg_name: " ".join(one.description.split()) for one in docstring_of(FUNCTIONS[name]).params}
    assert documented["tile_size"] == "The side of a slide's tiles in pixels; 224 by default."
    for option in DataOptions.__annotations__:
        assert documented[option] == flags[option].parameter.help
        assert parameters_of(name)[option].default is None


@pytest.mark.parametrize("name", COMMANDS)
def test_a_misspelt_keyword_is_named(name):
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'lable'"):
        FUNCTIONS[name](lable="diagnosis")


def test_the_functions_that_use_a_model_import_no_pytorch_until_they_open_one():
    code = """
import sys, lookalike, lookalike.api.search, lookalike.api.queries
lookalike.Model, lookalike.load, lookalike.predict, lookalike.inspect
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_train_takes_values_in_their_python_forms(table, quick, tmp_path):
    forms = {"backbone": Path(quick["backbone"]), "image_size": (42, 56), "window": (40, 400), "label": None}
    model = lookalike.train(table, str(tmp_path / "run"), **quick | forms, cache_dir=str(tmp_path / "cache"), seed=3)
    written = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (written["views"]["image_size"], written["views"]["window"], written["seed"]) == ([42, 56], [40, 400], 3)
    assert sum(model.subspace_sizes) == quick["dim"]
    assert (tmp_path / "cache").is_dir()


def test_the_segmenter_takes_the_models_device_unless_told(monkeypatch):
    monkeypatch.setattr("lookalike.api.segmenter_training.train_segmenter", lambda *arguments: arguments[2:4])
    segment = Segmentation(None, "cpu")
    settings, job = segment.train(steps=3, overwrite=True)
    assert (settings, job) == ({"steps": 3}, {"device": "cpu", "cache_dir": None, "overwrite": True})
    assert [segment.train(device=device)[1]["device"] for device in ("cuda", None)] == ["cuda", None]
