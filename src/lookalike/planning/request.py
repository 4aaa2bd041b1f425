"""From a recipe, a file and flags, in rising order of precedence, to one checked request."""

from pathlib import Path

from lookalike.data.images.files import absolute
from lookalike.data.reading import has_unseen_classes
from lookalike.data.settings import PATH_SETTINGS, DataSettings, with_todays_defaults
from lookalike.errors import LookalikeError, some_of
from lookalike.inference.description import Description
from lookalike.models.heads import HEADS
from lookalike.objectives import OBJECTIVES
from lookalike.objectives.metric import LossOptions
from lookalike.planning.config import Config, read_settings_file
from lookalike.planning.methods import ALL_METHODS, DEFAULT_METHODS
from lookalike.planning.rules.embedding import MOST_APPEARANCE_DIMS
from lookalike.planning.start_from import inherited_data_settings, inherited_settings, method_of
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table, flatten, merge, parse_settings, updated

LENGTHS = ("minutes", "epochs", "steps", "round_steps")
_PLAIN_KEYS = ("method", "recipe", "seed", "fall_back", "tensorboard", "start_from")


def overrides_of(flags: Table, file: str | Path | None) -> Table:
    """All that the user asked for."""
    from_file = read_settings_file(Path(file)) if file else {}
    for key in ("method", "recipe"):
        if key in flags and from_file.get(key, flags[key]) != flags[key]:
            raise LookalikeError(f"{file} is for the {key} {from_file[key]}, not {flags[key]}. Leave out --{key}.")
    overrides = layered(from_file, flags)
    sources = {absolute(path) for layer in (from_file, flags) if (path := layer.get("data", {}).get("source"))}
    if len(sources) > 1:
        return layered(from_file | {"data": with_todays_defaults(from_file["data"])}, flags)
    return overrides


def layered(earlier: Table, later: Table) -> Table:
    """Merge. A new length of training replaces the old one in any unit, and the backbone's rate follows a new rate."""
    for layer in (earlier, later):
        _check_sections(layer)
    earlier = merge(earlier)
    if any(key in later.get("budget", {}) for key in LENGTHS):
        stale = (*LENGTHS, "rounds") if "round_steps" in earlier.get("budget", {}) else LENGTHS
        earlier["budget"] = {key: value for key, value in earlier.get("budget", {}).items() if key not in stale}
    old_rates = [earlier.get("optimiser", {}).get(key) for key in ("rate", "backbone_rate")]
    rate = later.get("optimiser", {}).get("rate")
    if all(isinstance(one, int | float) and one > 0 for one in (rate, *old_rates)) and rate != old_rates[0]:
        earlier["optimiser"]["backbone_rate"] *= rate / old_rates[0]
    device, hardware = later.get("hardware", {}).get("device"), earlier.get("hardware", {})
    if device and hardware.get("device") not in (None, device) and hardware.get("precision") != "float32":
        hardware.pop("precision", None)  # The half precision of a GPU would be emulated slowly on another device.
    for key, replaced in (("group", "group_pattern"), ("group_pattern", "group")):
        if later.get("data", {}).get(key):
            earlier.get("data", {}).pop(replaced, None)
    return merge(earlier, later)


def make_request(overrides: Table) -> Config:
    """The method's recipe under the overrides. What depends on the data or the hardware is still open."""
    method = DEFAULT_METHODS["paper" if overrides.get("recipe") == "paper" else "default"]
    if start := overrides.get("start_from"):
        overrides = overrides | {"start_from": str(absolute(start))}
        method = method_of(overrides["start_from"]) or method
    overrides = merge({"method": method, "recipe": "default"}, overrides)
    if str(overrides["method"]) not in ALL_METHODS:
        raise LookalikeError(f"Unknown method {overrides['method']!r}. Choose from: {', '.join(ALL_METHODS)}.")
    if "source" not in overrides["data"]:
        raise LookalikeError("No data were given. Name a folder of images or a table, or a run's --config.")
    overrides["data"] |= inherited_data_settings(overrides)
    if "unseen_classes" not in overrides["data"] and has_unseen_classes(str(overrides["data"]["source"])):
        overrides["data"]["unseen_classes"] = True
    recipe = ALL_METHODS[overrides["method"]].settings(
        overrides["recipe"], bool(overrides["data"].get("unseen_classes"))
    )
    if (
        overrides["method"] == "auto"
        and "splitting" in overrides.get("schedule", {})
        and "name" not in overrides["schedule"]
    ):
        raise LookalikeError("The default method never splits its embedding. For one that does, add --method adsl.")
    recipe = merge(_drop_conflicts(recipe, overrides), inherited_settings(overrides) if start else {})
    config = parse_settings(Config, layered(recipe, overrides))
    paths = {key: str(absolute(path)) for key in PATH_SETTINGS if (path := getattr(config.data, key))}
    parts = {part.kind: part.complete(getattr(config, part.kind)) for part in (HEADS, OBJECTIVES, SCHEDULES)}
    _check_mixture(config)
    return updated(config, data=updated(config.data, **paths), **parts)


def request_for_model(model: Description, data: DataSettings) -> Config:
    """What stands in for the settings of a model that came without its run."""
    backbone = {"name": model.architecture.name}
    data = data.for_model(model.label_kind, model.cases)
    return make_request(
        {"method": model.method, "data": data.model_dump(), "views": model.views.model_dump(), "backbone": backbone}
    )


def refuse_other_settings(now: Table, asked: Table, resolved: Table, run: Path) -> None:
    """A resumed command may repeat what the first one asked for, or what that was resolved to."""
    earlier = flatten(asked), flatten(resolved)
    if changed := [key for key, value in flatten(now).items() if all(value != one.get(key) for one in earlier)]:
        raise LookalikeError(
            f"{run} began with other settings: {some_of(changed)}. Omit them, or start anew with --overwrite."
        )


def _check_mixture(config: Config) -> None:
    objective, schedule = config.objective["name"], config.schedule["name"]
    if OBJECTIVES[objective].needs_every_subspace and SCHEDULES[schedule].trains_one_at_a_time:
        raise LookalikeError(
            f"The {objective} objective teaches all subspaces at each step, but the {schedule} schedule trains one "
            "at a time. Use the fixed schedule, or the metric objective."
        )
    if config.batch.classes < 2 and _has_a_loss(objective):
        raise LookalikeError("A metric loss needs two classes in a batch. Raise batch.classes.")


def _drop_conflicts(recipe: Table, overrides: Table) -> Table:
    """The recipe without those of its settings that a part from another method rules out."""
    schedule, objective = (merge(recipe, overrides)[part]["name"] for part in ("schedule", "objective"))
    if SCHEDULES[str(schedule)].adds_subspaces:
        recipe["objective"].pop("diversity", None)
    if SCHEDULES[str(schedule)].adds_subspaces or objective != recipe["objective"]["name"]:
        recipe.get("embedding", {}).pop("subspaces", None)
    if "subspaces" in overrides.get("embedding", {}):
        recipe.get("embedding", {}).pop("appearance", None)
    if "dim" in recipe.get("embedding", {}) and merge(recipe, overrides)["embedding"].get("appearance"):
        recipe["embedding"]["dim"] += MOST_APPEARANCE_DIMS  # A recipe counts the trained ones alone.
    if objective != recipe["objective"]["name"] and "loss" in recipe["objective"] and _has_a_loss(str(objective)):
        recipe["objective"] = {"name": objective, "loss": recipe["objective"]["loss"]}
    return recipe


def _has_a_loss(objective: str) -> bool:
    return issubclass(OBJECTIVES[objective].Options, LossOptions)


def _check_sections(table: Table) -> None:
    for key, value in table.items():
        if key in Config.model_fields and key not in _PLAIN_KEYS and not isinstance(value, dict):
            example = f"{key}.name = {value!r}" if key in ("backbone", "head", "objective", "schedule") else f"[{key}]"
            raise LookalikeError(f"The setting {key} is a table, not {value!r}. Write it as {example}.")
