"""The settings that a training takes over from the model that it starts from."""

from pathlib import Path

from lookalike.errors import LookalikeError
from lookalike.models.saving import model_folder, read_description
from lookalike.planning.options import UNTRAINED
from lookalike.settings import Table, merge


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
