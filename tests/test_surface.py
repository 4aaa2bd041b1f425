"""The first promise: every public name keeps working. A line of `public-surface.txt` is never removed or changed."""

import dataclasses
import inspect
import shutil

from helpers import ROOT

import lookalike
from lookalike import parts
from lookalike.api.segmentation import Segmentation
from lookalike.cli.commands import app
from lookalike.data.synthetic import CLASS_SHARES
from lookalike.objectives.losses import LOSSES
from lookalike.planning.config import Config
from lookalike.planning.methods import ALL_METHODS
from lookalike.planning.options import ColumnOptions, InspectOptions, SegmentOptions, TrainOptions
from lookalike.planning.segmenter import SegmentSettings
from lookalike.server.app import create_app

_KEYWORDS = {"train": TrainOptions, "inspect": InspectOptions, "segment": SegmentOptions, "columns": ColumnOptions}


def arguments_of(name, function):
    yield f"python {name}"
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name != "self" and one.kind != one.VAR_KEYWORD:
            how = "by name" if one.kind == one.KEYWORD_ONLY else f"at {place}"
            yield f"python {name} {one.name} {how}{', required' if one.default is one.empty else ''}"


def python_names():
    public = {name: getattr(lookalike, name) for name in lookalike.__all__} | {"Model.segment": Segmentation}
    for name, thing in (public | {f"parts.{name}": getattr(parts, name) for name in parts.__all__}).items():
        if not inspect.isclass(thing):
            yield from arguments_of(name, thing)
            continue
        yield f"python {name}"
        members = {key: value for key, value in vars(thing).items() if not key.startswith(("_", "model_"))}
        fields = [key for key in getattr(thing, "__dataclass_fields__", ()) if not key.startswith("_")]
        for key, value in (members | dict.fromkeys(fields)).items():
            yield from arguments_of(f"{name}.{key}", value) if inspect.isfunction(value) else [f"python {name}.{key}"]
    yield from (f"keyword {name} {own.name}" for name, kind in _KEYWORDS.items() for own in dataclasses.fields(kind))


def flags(command=app, name="command"):
    if command.default_command:
        for argument in command.assemble_argument_collection():
            if argument.index is not None:
                yield f"{name} {argument.index} {argument.field_info.name}"
            elif not argument.children:
                yield from (f"{name} {flag}{', required' if argument.required else ''}" for flag in argument.names)
    for own in command:
        if not own.startswith("-"):
            yield from flags(command[own], f"{name} {own}")


def settings_of(name, kind):
    for key, field in kind.model_fields.items():
        nested = hasattr(field.annotation, "model_fields")
        yield from settings_of(f"{name}{key}.", field.annotation) if nested else [f"setting {name}{key}"]


def settings():
    yield from (*settings_of("", Config), *settings_of("segment ", SegmentSettings))
    yield from (f"method {name}" for name in ALL_METHODS)
    registries = {"head": parts.HEADS, "objective": parts.OBJECTIVES, "schedule": parts.SCHEDULES, "loss": LOSSES}
    for kind, registry in registries.items():
        for name in registry:
            if registry[name].__module__.startswith("lookalike."):
                yield from (f"{kind} {name}", *settings_of(f"{kind} {name} ", registry[name].Options))


def routes():
    description = create_app(None, None).openapi()
    for path, methods in description["paths"].items():
        for method, route in methods.items():
            yield f"route {method} {path}"
            yield from (f"route {method} {path} {one['name']}" for one in route.get("parameters", ()))
    for name, schema in description["components"]["schemas"].items():
        yield from (f"answer {name} {key}" for key in schema["properties"] if "Validation" not in name)


def keys_of(name, value):
    """Two levels deep. Deeper ones repeat them, or are named by the data."""
    for item in value if isinstance(value, list) else [value]:
        for key, own in item.items() if isinstance(item, dict) else ():
            if key.removeprefix("p_") not in CLASS_SHARES:
                yield f"json {name} {key}"
                yield from keys_of(f"{name} {key}", own) if name.count(" ") == 0 and key != "kinds" else ()


def json_keys(command, run, table, masks, pictures, backbone, out):
    command("embed", run, table, "-o", out / "own.npz")
    calls = {
        "inspect": [table],
        "evaluate": [run, "--no-report"],
        "audit": [run],
        "score": [out / "own.npz", table],
        "compare": [table, "-o", out / "grid", "--methods", "single", "--seeds", 1, "--steps", 2, *backbone],
        "index": [run, table, "--dry-run"],
        "search": [run, pictures[0]],
        "remove": [run, "--case", pictures[0], "--dry-run"],
        "predict": [run, pictures[0]],
        "explain": [run, *pictures[:2]],
        "cluster": [run, table, "-k", 2],
        "fetch": backbone[1:],
        "cache-list": [],
        "segment-predict": [run, pictures[0], "-o", out / "masks"],
        "segment-evaluate": [run, "--masks", masks],
    }
    for name, arguments in calls.items():
        yield from keys_of(name, command(*name.split("-"), *arguments, "--json").json())


def test_the_public_surface_is_as_listed(command, segmented_run, table, masks, pictures, tiny_dinov2, tmp_path):
    run = shutil.copytree(segmented_run, tmp_path / "run")
    printed = json_keys(command, run, table, masks, pictures, ["--backbone", tiny_dinov2], tmp_path)
    now = {*python_names(), *flags(), *settings(), *routes(), *printed}
    (tmp_path / "public-surface.txt").write_text("".join(f"{line}\n" for line in sorted(now)))
    listed = set((ROOT / "tests/public-surface.txt").read_text().splitlines())
    assert sorted(listed - now) == [], "Programs written against a release would break."
    assert sorted(now - listed) == [], f"If these are to be kept for good, copy the new list from {tmp_path}."
