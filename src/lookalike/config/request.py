"""Building a request, which holds the validated settings of a training before the data are read.

The settings come from the method's recipe, an earlier run, a config file and flags. Each of these overrides the sources
before it.
"""

from pathlib import Path

from lookalike.config.ancestors import inherited_data_settings, method_of
from lookalike.config.options import UNTRAINED
from lookalike.config.recipes import ALL_METHODS, DEFAULT_METHODS
from lookalike.config.settings import MOST_APPEARANCE_DIMS, Config, read_settings_file
from lookalike.data.layouts import recognise
from lookalike.data.reading import has_unseen_classes
from lookalike.data.settings import PATH_SETTINGS, DataSettings, with_todays_defaults
from lookalike.errors import LookalikeError, some_of
from lookalike.inference.description import Description
from lookalike.inference.model_folder import model_folder, read_description
from lookalike.io.files import absolute
from lookalike.networks.heads import HEADS
from lookalike.objectives import OBJECTIVES
from lookalike.objectives.supervised import LossOptions
from lookalike.schedules import SCHEDULES
from lookalike.settings import Table, flatten, merge, parse_settings, updated

# The budget settings that each give the length of a training, in different units.
LENGTHS = ("minutes", "epochs", "steps", "round_steps")
# The top-level settings that hold a single value or a list. All other top-level settings are tables.
_PLAIN_KEYS = ("method", "recipe", "seed", "fall_back", "tensorboard", "start_from", "learners")


def inherited_settings(overrides: Table) -> Table:
    """Return the network settings that a training takes over from the model that `--start-from` names.

    They override the recipe, and the user's settings override them. The head and the subspaces are taken over only if
    the method stays the same.
    """
    model, layout = read_description(model_folder(Path(start := str(overrides["start_from"]))))
    name = model.architecture.name
    if overrides.get("backbone", {}).get("name", name) != name:
        raise LookalikeError(
            f"--start-from continues to train the backbone of {start}, which is {name}, so you cannot choose another. "
            "Leave out --backbone."
        )
    views = model.views.model_dump(mode="json", include={"image_size", "window", "evaluation", "sections"})
    # The earlier model did not save the backbone's last stages, so the training cannot fall back on the untrained
    # backbone.
    settings: Table = {"fall_back": False, "views": views}
    settings["backbone"] = {"name": name, "by_blocks": model.backbone.by_blocks}
    if model.method != UNTRAINED:
        settings = merge(settings, {"backbone": model.backbone.model_dump(include={"stage", "neck"})})
    if model.method == overrides["method"] != UNTRAINED:
        appearance, sizes = model.appearance, layout["sizes"]
        trained = sum(sizes) + sum(learner.dim for learner in model.learners)
        # Appearance gets at most half of the dimensions, and the trained ones must keep their number to be taken over.
        dim = trained + (min(appearance.dim, trained) if appearance else 0)
        embedding: Table = {"dim": dim, "subspaces": len(sizes)}
        settings["learners"] = [learner.description.architecture.name for learner in model.learners]
        embedding["appearance"] = appearance.share if appearance else 0
        backbone = {"class_token": model.backbone.class_token}
        # Whether to sharpen a gate depends on the data, so that is decided again.
        head = {key: value for key, value in (model.head or {}).items() if not (key == "sharpness" and value)}
        head.pop("detectors", None)
        settings = merge(settings, {"head": head, "embedding": embedding, "backbone": backbone})
    return merge(settings)


def overrides_of(flags: Table, file: str | Path | None) -> Table:
    """Return all the settings that the user gave: the config file's settings, overridden by the flags."""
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
    """Merge two layers of settings so that `later` overrides `earlier`, and adjust the settings that depend on each
    other.

    For example, a new training length replaces the earlier length in any unit, and a new learning rate rescales the
    backbone's rate.
    """
    for layer in (earlier, later):
        _check_sections(layer)
    earlier = merge(earlier)
    if any(key in later.get("budget", {}) for key in LENGTHS):
        stale = (*LENGTHS, "rounds") if "round_steps" in earlier.get("budget", {}) else LENGTHS
        earlier["budget"] = {key: value for key, value in earlier.get("budget", {}).items() if key not in stale}
        if isinstance(learners := earlier.get("learners"), list):
            earlier["learners"] = [
                {key: value for key, value in item.items() if key not in LENGTHS} if isinstance(item, dict) else item
                for item in learners
            ]
    old_rates = [earlier.get("optimiser", {}).get(key) for key in ("rate", "backbone_rate")]
    rate = later.get("optimiser", {}).get("rate")
    if all(isinstance(value, int | float) and value > 0 for value in (rate, *old_rates)) and rate != old_rates[0]:
        earlier["optimiser"]["backbone_rate"] *= rate / old_rates[0]
    device, hardware = later.get("hardware", {}).get("device"), earlier.get("hardware", {})
    if device and hardware.get("device") not in (None, device) and hardware.get("precision") != "float32":
        # Another device might have to emulate the earlier GPU's half precision, which is slow.
        hardware.pop("precision", None)
    for key, replaced in (("group", "group_pattern"), ("group_pattern", "group")):
        if later.get("data", {}).get(key):
            earlier.get("data", {}).pop(replaced, None)
    return merge(earlier, later)


def make_request(overrides: Table) -> Config:
    """Apply the user's settings on top of the method's recipe, and return the validated result.

    Values that depend on the data or on the hardware are still None.
    """
    method = DEFAULT_METHODS["paper" if overrides.get("recipe") == "paper" else "default"]
    if start := overrides.get("start_from"):
        overrides = overrides | {"start_from": str(absolute(start))}
        method = method_of(overrides["start_from"]) or method
    overrides = merge({"method": method, "recipe": "default"}, overrides)
    if str(overrides["method"]) not in ALL_METHODS:
        raise LookalikeError(f"Unknown method {overrides['method']!r}. Choose from: {', '.join(ALL_METHODS)}.")
    if "source" not in overrides["data"]:
        raise LookalikeError(
            "No data were given. Name a folder of images or a table, or pass an earlier run's config.toml to --config."
        )
    overrides["data"] |= inherited_data_settings(overrides)
    if "unseen_classes" not in overrides["data"] and has_unseen_classes(str(overrides["data"]["source"])):
        overrides["data"]["unseen_classes"] = True
    recipe = _recipe_for(overrides)
    if (
        overrides["method"] == "auto"
        and "splitting" in overrides.get("schedule", {})
        and "name" not in overrides["schedule"]
    ):
        raise LookalikeError(
            "The default method never splits its embedding into more subspaces, so the setting 'splitting' does not "
            "apply to it. To use a method that splits, add --method adsl."
        )
    recipe = merge(_drop_conflicts(recipe, overrides), inherited_settings(overrides) if start else {})
    config = parse_settings(Config, layered(recipe, overrides))
    paths = {key: str(absolute(path)) for key in PATH_SETTINGS if (path := getattr(config.data, key))}
    parts = {part.kind: part.complete(getattr(config, part.kind)) for part in (HEADS, OBJECTIVES, SCHEDULES)}
    _check_parts_are_compatible(config)
    return updated(config, data=updated(config.data, **paths), **parts)


def request_for_model(model: Description, data: DataSettings) -> Config:
    """Build substitute settings for a model that was copied without its run, and therefore has no `config.toml`."""
    backbone = {"name": model.architecture.name}
    data = data.for_model(model.label_kind, model.cases)
    return make_request(
        {"method": model.method, "data": data.model_dump(), "views": model.views.model_dump(), "backbone": backbone}
    )


def refuse_other_settings(now: Table, asked: Table, resolved: Table, run: Path) -> None:
    """Raise an error if the settings of a command with `--resume` differ from the settings that the run began with.

    Each value in `now` must equal either the value that the first command `asked` for, or the value that was `resolved`
    from it.
    """
    earlier = flatten(asked), flatten(resolved)
    if changed := [key for key, value in flatten(now).items() if all(value != table.get(key) for table in earlier)]:
        raise LookalikeError(
            f"The run {run} began with other settings: {some_of(changed)}. A resumed run cannot change its settings, "
            "so leave these out, or start again with --overwrite."
        )


def _recipe_for(overrides: Table) -> Table:
    """Return the settings of the method's recipe, which for a paper's recipe may depend on the public data set."""
    method, recipe, data = ALL_METHODS[overrides["method"]], overrides["recipe"], overrides["data"]
    known = recognise(absolute(str(data["source"]))) if recipe == "paper" and method.paper_by_data_set else None
    return method.settings(recipe, bool(data.get("unseen_classes")), known.layout.name if known else "")


def _check_parts_are_compatible(config: Config) -> None:
    objective, schedule = config.objective["name"], config.schedule["name"]
    if OBJECTIVES[objective].needs_every_subspace and SCHEDULES[schedule].trains_one_at_a_time:
        raise LookalikeError(
            f"The {objective} objective trains all subspaces at each step, but the {schedule} schedule trains them one "
            "at a time. Use --schedule fixed, or --objective metric."
        )
    if config.batch.classes < 2 and _has_a_loss(objective):
        raise LookalikeError("A metric loss needs at least two classes in a batch. Set batch.classes to 2 or more.")


def _drop_conflicts(recipe: Table, overrides: Table) -> Table:
    """Remove the recipe's settings that conflict with the user's objective, loss, schedule or subspaces."""
    schedule, objective = (merge(recipe, overrides)[part]["name"] for part in ("schedule", "objective"))
    if SCHEDULES[str(schedule)].adds_subspaces:
        recipe["objective"].pop("diversity", None)
    if SCHEDULES[str(schedule)].adds_subspaces or objective != recipe["objective"]["name"]:
        recipe.get("embedding", {}).pop("subspaces", None)
    if "subspaces" in overrides.get("embedding", {}):
        recipe.get("embedding", {}).pop("appearance", None)
    if "dim" in recipe.get("embedding", {}) and merge(recipe, overrides)["embedding"].get("appearance"):
        # A recipe's `dim` counts only the trained dimensions, so the appearance subspace is added to it.
        recipe["embedding"]["dim"] += MOST_APPEARANCE_DIMS
    if "miner" in recipe["objective"]:
        # The recipe's miner belongs to the recipe's loss, and some other losses take no miner.
        loss = merge(recipe, overrides)["objective"].get("loss")
        if not isinstance(loss, dict) or loss.get("name") != recipe["objective"]["loss"]["name"]:
            del recipe["objective"]["miner"]
    if objective != recipe["objective"]["name"] and "loss" in recipe["objective"] and _has_a_loss(str(objective)):
        recipe["objective"] = {"name": objective, "loss": recipe["objective"]["loss"]}
    return recipe


def _has_a_loss(objective: str) -> bool:
    return issubclass(OBJECTIVES[objective].Options, LossOptions)


def _check_sections(table: Table) -> None:
    for key, value in table.items():
        if key in Config.model_fields and key not in _PLAIN_KEYS and not isinstance(value, dict):
            example = f"{key}.name = {value!r}" if key in ("backbone", "head", "objective", "schedule") else f"[{key}]"
            raise LookalikeError(
                f"The setting {key} must be a TOML table, not the single value {value!r}. Write it as {example}."
            )
