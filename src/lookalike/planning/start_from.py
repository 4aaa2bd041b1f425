"""The settings that a training takes over from the model that it starts from, and from that model's run."""

from pathlib import Path

from lookalike.console import note
from lookalike.data.inheriting import GROUPS_AND_PRIVACY, found_pattern, inherited_data
from lookalike.data.settings import DataSettings, with_todays_defaults
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.models.saving import model_folder, read_description
from lookalike.planning.config import read_config
from lookalike.planning.options import UNTRAINED
from lookalike.settings import Table, merge
from lookalike.storage.run_folder import RunFolder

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
