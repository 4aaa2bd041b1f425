"""Combining a recipe, an earlier run, a file and flags into one checked request."""

from pathlib import Path

from lookalike.config.options import UNTRAINED
from lookalike.config.recipes import ALL_METHODS, DEFAULT_METHODS
from lookalike.config.rules import MOST_APPEARANCE_DIMS
from lookalike.config.settings import Config, read_config, read_settings_file
from lookalike.console import note
from lookalike.data.inheriting import GROUPS_AND_PRIVACY, found_pattern, inherited_data
from lookalike.data.reading import has_unseen_classes
from lookalike.data.settings import PATH_SETTINGS, DataSettings, with_todays_defaults
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError, some_of
from lookalike.inference.description import Description
from lookalike.io.files import absolute
from lookalike.networks.heads import HEADS
from lookalike.networks.saving import model_folder, read_description
from lookalike.objectives import OBJECTIVES
from lookalike.objectives.supervised import LossOptions
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table, flatten, merge, parse_settings, updated
from lookalike.storage.run_folder import RunFolder

# --- The settings that a training takes over from the model that it starts from, and from that model's run.

_IN_EVERY_STORED_RUN = {"keep_columns", "hide_names", "split_seed", "unseen_classes"}


def method_of(start: str) -> str | None:
    method = read_description(model_folder(Path(start)))[0].method
    return None if method == UNTRAINED else method


def inherited_settings(overrides: Table) -> Table:
    """They lie between the recipe and the overrides. Another method keeps its own head and subspaces."""
    model, layout = read_description(model_folder(Path(start := str(overrides["start_from"]))))
    name = model.architecture.name
    if overrides.get("backbone", {}).get("name", name) != name:
        raise LookalikeError(f"--start-from goes on with the backbone of {start}, {name}. Leave out --backbone.")
    views = model.views.model_dump(mode="json", include={"image_size", "window", "evaluation"})
    # The backbone's last stages were not saved, so it cannot be fallen back on.
    settings = {"fall_back": False, "views": views, "backbone": {"name": name, "by_blocks": model.backbone.by_blocks}}
    if model.method != UNTRAINED:
        settings = merge(settings, {"backbone": model.backbone.model_dump(include={"stage", "neck"})})
    if model.method == overrides["method"] != UNTRAINED:
        looks, sizes = model.appearance, layout["sizes"]
        embedding: Table = {"dim": sum(sizes) + (looks.dim if looks else 0), "subspaces": len(sizes)}
        embedding["appearance"] = looks.share if looks else 0
        backbone = {"class_token": model.backbone.class_token}
        settings = merge(settings, {"head": model.head, "embedding": embedding, "backbone": backbone})
    return merge(settings)


def run_of(start: str | Path) -> RunFolder:
    """The run that was named, or whose `model/` folder was. For a model alone, its folder has no marker."""
    given = RunFolder(start)
    parent = RunFolder(given.path.absolute().parent)
    return parent if not given.marker.exists() and parent.marker.exists() and given.path.name == "model" else given


def data_settings_of(start: str | Path) -> DataSettings:
    """How a run read its data. Of a model alone, only its kind of labels and of cases is known."""
    if (run := run_of(start)).marker.exists():
        stored = with_todays_defaults(read_config(run.config).data.model_dump())
        return DataSettings(**stored | {"hide_names": run.hides_names})
    model = read_description(model_folder(run.path))[0]
    settings = DataSettings(source=str(run.path), case=model.cases.by, **model.label_kind.data_settings())
    return settings.for_model(model.label_kind, model.cases)


def inherited_data_settings(overrides: Table) -> Table:
    """All from the run to start from, and the groups and privacy from a run whose split is kept."""
    given, taken = overrides["data"], dict[str, object]()
    if given.keys() >= _IN_EVERY_STORED_RUN:
        return {}  # A run's own settings are complete. They must resume and repeat that run as it was.
    for earlier, only in ((overrides.get("start_from"), None), (given.get("split_from"), GROUPS_AND_PRIVACY)):
        if not earlier:
            continue
        is_run = run_of(earlier).marker.exists()
        if is_run or not only:
            taken |= inherited_data(given | taken, data_settings_of(earlier), only)
        if is_run:
            taken |= found_pattern(given | taken, read_split(run_of(earlier).split).cases)
    if names := [name.replace("_", "-") for name in taken]:
        note(f"Taking over these settings from the earlier run: {', '.join(names)}.")
    return taken


# --- From a recipe, a file and flags, in rising order of precedence, to one checked request.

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
