"""Upgrades of older stored formats. A file is upgraded to today's format as it is read."""

import copy
from collections.abc import Callable
from typing import Any

from lookalike.errors import without_names
from lookalike.settings import merge
from lookalike.storage.manifest import numbered

Content = dict[str, Any]
# The settings that release 0.2.0 added, at the values with which release 0.1.0 ran.
_SETTINGS_OF_0_1: Content = {
    "data": {"validation_folds": 0, "findings": False},
    "views": {"max_turn": 0, "colour_jitter": 0},
    "backbone": {"by_blocks": False},
    "embedding": {"appearance": 0},
    "optimiser": {"layer_decay": 1, "decay_norms_and_biases": True},
    "budget": {"live_views": False, "baseline_gallery": 0},
}
# Releases 0.1.0 and 0.2.0 looked for no groups, and read one frame of a file unless the file was part of a case.
_SETTINGS_OF_0_2: Content = {"data": {"find_groups": False, "case": "none"}}
# How those releases read scans and slides.
_READING_OF_0_2: Content = {
    "data": {"scan_rules": "0.2"},
    "views": {"sections": 0, "sequences": [], "slide_profiles": False},
}
# They never stopped a training early, sharpened a gate or undid a split, and had one way to draw DiVA's triplets.
_TRAINING_OF_0_2: Content = {
    "budget": {"patience": 0},
    "head": {"sharpness": 0.0},
    "objective": {"shared_triplets": "three-classes", "intra_triplets": "three-images"},
    "schedule": {"recovery_rounds": 0},
}
# The only part of each kind that has those settings.
_PARTS_WITH_NEW_SETTINGS = {"head": "gate", "objective": "diva", "schedule": "dynamic"}
_NOT_MEASURED_ON_QUERIES = ("split", "has_groups", "label_kind", "class_names", "warnings", "leaked_queries")
_COUNTS_LEFT_OUT = ("trained_images_left_out", "near_copies_left_out")


def upgraded(kind: str, version: int, content: Content) -> Content:
    """Return the content of a stored file, upgraded from format `version` to today's format of this `kind`.

    A version that has no entry in `_UPGRADES` differs from the next version only in optional fields.
    """
    for (upgrade_kind, old_version), upgrade in sorted(_UPGRADES.items()):
        if upgrade_kind == kind and old_version >= version:
            content = upgrade(content)
    return content


def _without_retired_settings(settings: Content) -> Content:
    """Return settings of release 0.1.0 or 0.2.0 without the values that selected faulty behaviour, now corrected."""
    settings = copy.deepcopy(settings)
    if isinstance(budget := settings.get("budget"), dict):
        budget.pop("equal_chances", None)
    if isinstance(objective := settings.get("objective"), dict) and objective.get("name") == "diva":
        if objective.get("decorrelation_dim") == 0:
            del objective["decorrelation_dim"]
        # Only the recipe of the paper keeps the weights of the released DiVA code, which let an embedding collapse.
        if settings.get("recipe") == "paper":
            objective.setdefault("dance_weights", "sum-to-1")
        elif objective.get("dance_weights") == "sum-to-1":
            del objective["dance_weights"]
    return settings


def _config_from_1(settings: Content) -> Content:
    has_gate = isinstance(head := settings.get("head"), dict) and head.get("name") == "gate"
    return merge(_SETTINGS_OF_0_1, {"head": {"settles_after": 0} if has_gate else None}, settings)


def _config_from_2(settings: Content) -> Content:
    had_slides = isinstance(data := settings.get("data"), dict) and data.get("whole_slides")
    implied = {"data": {"find_groups": False}} if had_slides else _SETTINGS_OF_0_2
    return merge(implied, _without_retired_settings(settings))


def _config_from_3(settings: Content) -> Content:
    other_parts = {
        kind: None
        for kind, name in _PARTS_WITH_NEW_SETTINGS.items()
        if not isinstance(part := settings.get(kind), dict) or part.get("name") != name
    }
    return merge(_READING_OF_0_2, _TRAINING_OF_0_2 | other_parts, settings)


def _model_from_3(description: Content) -> Content:
    """Upgrade a model's description from version 3, so that the model reads scans and slides as it was trained to."""
    cases = {"scan_rules": "0.2"} | description.get("cases", {})
    return _without_slide_profiles(description) | {"cases": cases} if "backbone" in description else description


def _without_slide_profiles(description: Content) -> Content:
    """Make a model or a segmenter go on reading slides without their colour profiles."""
    return description | {"views": {"slide_profiles": False} | description["views"]}


def _model_from_1(description: Content) -> Content:
    """Upgrade a model's description from version 1, whose backbone lacked the setting `by_blocks`.

    The file of class names shares this format's version but has no backbone, so it is returned unchanged.
    """
    if not isinstance(backbone := description.get("backbone"), dict):
        return description
    return description | {"backbone": {"by_blocks": False} | backbone}


def _gallery_from_1(notes: Content) -> Content:
    """Version 1 recorded no reader versions. Its table gets the column `reader` when cases are next stored in it."""
    return {"has_readers": False, "checked_for_reader": 0, "has_stale_cases": False} | notes


def _with_key_renamed(content: Content, old: str, new: str) -> Content:
    return {new if key == old else key: value for key, value in content.items()}


def _rounds_from_1(rounds: list[Content]) -> list[Content]:
    """Rename each training round's `figures` to `metrics`, as version 1 of runs and checkpoints needs."""
    return [_with_key_renamed(past, "figures", "metrics") for past in rounds]


def _checkpoint_from_1(checkpoint: Content) -> Content:
    """Upgrade a checkpoint from version 1 by renaming its keys and dropping the optimiser's state.

    The optimiser must start afresh, because the releases that wrote version 1 grouped its parameters differently.
    """
    checkpoint = _with_key_renamed(checkpoint, "front", "frozen_fingerprint")
    if loop := _with_key_renamed(checkpoint.get("trainer") or {}, "rest", "model"):
        checkpoint["trainer"] = loop | {"history": _rounds_from_1(loop["history"]), "optimiser": None}
    if "replay" in checkpoint:
        checkpoint["replay"] = _rounds_from_1(checkpoint["replay"])
    return checkpoint


def _checkpoint_from_2(checkpoint: Content) -> Content:
    """Drop the optimiser's state of a model of cases, whose image gate now has a parameter group of its own."""
    loop = checkpoint.get("trainer") or {}
    has_gate = any(name.startswith("image_gate.") for name in loop.get("model") or ())
    return checkpoint | {"trainer": loop | {"optimiser": None}} if has_gate else checkpoint


def _with_upgraded_settings(content: Content) -> Content:
    return content | {key: _without_retired_settings(content[key]) for key in ("asked", "settled") if key in content}


def _run_from_1(manifest: Content) -> Content:
    """Upgrade a run's manifest from version 1, which releases 0.1.0 and 0.2.0 both wrote.

    Only 0.2.0 also stored a copy of each warning without file names, which is how the two releases are told apart.
    """
    hides_names = bool(manifest.get("hide_names") or manifest.get("asked", {}).get("data", {}).get("hide_names"))
    manifest = {"begun_by": "0.2.0", "warnings": []} | _with_upgraded_settings(manifest)
    manifest["history"] = _rounds_from_1(manifest.get("history", []))
    if "without_names" not in manifest:
        wordings = {warning: _before_names(warning) for warning in manifest.get("warnings", [])}
        manifest = manifest | {"begun_by": "0.1.0", "without_names": wordings}
        if hides_names:
            manifest["partly_hidden"] = True  # That release left names in some pages.
    return manifest | {"hide_names": True} if hides_names else manifest


def _before_names(warning: str) -> str:
    """Return a warning of release 0.1.0 without its file names, which always follow the first colon."""
    return warning.partition(":")[0].removesuffix(" They are").rstrip(".") + "."


def _metrics_from_1(metrics: Content) -> Content:
    """Upgrade metrics from version 1, whose top-level values included the leaked test images.

    The old top level moves under `with_leaks`, and the old protocol `without_leaks` becomes the top level. That
    protocol measured only search, so the metrics of the predictions are available only under `with_leaks`.
    """
    if not metrics.get("leaked_queries"):
        return metrics
    protocols = dict(metrics["protocols"])
    clean = protocols.pop("without_leaks", {"model": {"queries": 0, "queries_left_out": 0, "intervals": {}}})
    shared = {key: metrics[key] for key in (*_NOT_MEASURED_ON_QUERIES, *_COUNTS_LEFT_OUT) if key in metrics}
    with_leaks = {key: value for key, value in metrics.items() if key not in shared} | {"protocols": protocols}
    subspaces = [
        {key: subspace[key] for key in ("name", "size", "weight") if key in subspace}
        for subspace in metrics["subspaces"]
    ]
    regrouped = {"protocols": {"against_each_other": clean}, "subspaces": subspaces, "with_leaks": with_leaks}
    return clean["model"] | shared | regrouped


def _comparison_from_1(content: Content) -> Content:
    """Upgrade a comparison's record from version 1 by adding `implied` and `hide_names`.

    `implied` holds the settings that later releases added, at the values with which the comparison actually ran.
    """
    # Files of results and of a cell's costs share this format, and need no upgrade.
    if "asked" not in content:
        return content
    # Only release 0.2.0 stored `hide_names` here.
    implied = merge({} if "hide_names" in content else _SETTINGS_OF_0_1, _SETTINGS_OF_0_2)
    hides_names = content.get("hide_names") or content["asked"].get("data", {}).get("hide_names", False)
    return _with_upgraded_settings(content) | {"implied": implied, "hide_names": hides_names, "has_old_digest": True}


def _comparison_from_2(content: Content) -> Content:
    implied = merge(_READING_OF_0_2, _TRAINING_OF_0_2, content.get("implied", {}))
    return content | {"implied": implied} if "asked" in content else content


def _mask_metrics_from_1(metrics: Content) -> Content:
    """Upgrade mask metrics from version 1, which named the images without a usable mask and did not check for leaks.

    The paths are replaced by numbers, and a warning about leaks is added.
    """
    if "dice" not in metrics:
        return metrics | {"warnings": []}
    warning = (
        "An earlier release scored these masks, and did not leave out leaked images. If the split leaks, "
        "repeat `lookalike segment evaluate`."
    )
    return metrics | {"unusable_masks": numbered(metrics["unusable_masks"], "no usable mask"), "warnings": [warning]}


def _mask_metrics_from_2(metrics: Content) -> Content:
    """Upgrade mask metrics from version 2, when a segmenter learned only from the class labels of single images."""
    untaught = {"masks_learned_from": 0, "sharpened": 0, "probe": None, "cross_validation": None}
    return metrics | {"unit": "image", "training": untaught | metrics["training"]}


def _mask_comparison_from_1(content: Content) -> Content:
    """Upgrade a mask comparison from version 1 by removing any paths from the error messages of its failed rows."""
    if not content.get("failed"):
        return content
    failed = {title: without_names(cause) for title, cause in content["failed"].items()}
    return content | {"failed": failed, "pages_quote_errors": True}


_UPGRADES: dict[tuple[str, int], Callable[[Content], Content]] = {
    ("run", 1): _run_from_1,
    ("config", 1): _config_from_1,
    ("config", 2): _config_from_2,
    ("config", 3): _config_from_3,
    ("model", 1): _model_from_1,
    ("model", 3): _model_from_3,
    ("segmenter", 2): _without_slide_profiles,
    ("checkpoint", 1): _checkpoint_from_1,
    ("checkpoint", 2): _checkpoint_from_2,
    ("gallery", 1): _gallery_from_1,
    ("metrics", 1): _metrics_from_1,
    ("comparison", 1): _comparison_from_1,
    ("comparison", 2): _comparison_from_2,
    ("mask metrics", 1): _mask_metrics_from_1,
    ("mask metrics", 2): _mask_metrics_from_2,
    ("mask comparison", 1): _mask_comparison_from_1,
}
"""A map from a format and one of its versions to the function that upgrades that version to the next."""
