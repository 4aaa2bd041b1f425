"""Finding a backbone's architecture and weights from its name or folder."""

import difflib
import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import yaml
from huggingface_hub import metadata_load
from timm.models import get_pretrained_cfg, list_models

from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.networks.backbones import FAMILIES, inception, own_module, timm_models
from lookalike.networks.backbones.hub import CARD_FILE, WEIGHT_FILES, hub_file, needed_file
from lookalike.networks.backbones.transformers import stated_colours
from lookalike.settings import parse_settings, updated
from lookalike.storage.atomic import replacing_folder
from lookalike.storage.versions import read_json, write_json

# --- A backbone as a folder that can be carried to a machine with no network.

DESCRIPTION_FILE = "backbone.json"


@dataclass(frozen=True)
class Source:
    architecture: Architecture
    weights: Path | None


def write_backbone(source: Source, folder: Path) -> None:
    assert source.weights
    name = f"weights{source.weights.suffix}"
    with replacing_folder(folder) as temporary:
        write_json(temporary / DESCRIPTION_FILE, "backbone", source.architecture.model_dump(mode="json"))
        shutil.copyfile(source.weights, temporary / name)


def read_backbone(folder: Path, pretrained: bool) -> Source:
    architecture = parse_settings(Architecture, read_json(folder / DESCRIPTION_FILE, "backbone"))
    weights = min(folder.glob("weights.*"), default=None)
    if pretrained and weights is None:
        raise LookalikeError(f"{folder} has lost its weights. Copy the whole folder that `lookalike fetch` wrote.")
    return Source(architecture, weights if pretrained else None)


# --- From a backbone's name or folder to its architecture and weights file.

DEFAULT_BACKBONE = "facebook/dinov2-small"
_ORIGINAL_DINOV2 = "facebook/dinov2-"
_CONFIG_FILE, _PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"


def locate(name: str, pretrained: bool, by_blocks: bool = True) -> Source:
    """Find a folder, a timm model, a model on the Hugging Face hub, or a user's class. Local files come first."""
    folder = Path(name).expanduser()
    if (folder / DESCRIPTION_FILE).is_file():
        return read_backbone(folder, pretrained)
    source = _published(name, folder, pretrained, by_blocks)
    if source.weights and (licence := _licence_beside(source.weights)):
        return Source(updated(source.architecture, licence=licence), source.weights)
    return source


def _licence_beside(weights: Path) -> str | None:
    """From the header of a model card, if there is one."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        header = metadata_load(weights.with_name(CARD_FILE)) or {}
        return str(header.get("license_name") or header.get("license") or "") or None
    return None


def _published(name: str, folder: Path, pretrained: bool, by_blocks: bool) -> Source:
    if (folder / _CONFIG_FILE).is_file():
        return _from_folder(folder, pretrained, by_blocks)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return _from_hub(name.partition(":")[2], pretrained, by_blocks)
    if re.fullmatch(r"[\w.]+:[\w.<>]+(#\w+)?", name):
        return Source(own_module.architecture_of(name), None)
    if name == "googlenet":
        return Source(inception.GOOGLENET, inception.download_googlenet() if pretrained else None)
    if name == inception.NAME:
        return Source(inception.INCEPTION_BN, inception.inception_bn_weights() if pretrained else None)
    if "/" not in name.removeprefix("timm/") and timm.is_model(name.removeprefix("timm/")):
        return _from_timm(name.removeprefix("timm/"), pretrained, by_blocks)
    if name.startswith("dinov2-"):
        name = f"facebook/{name}"
    if folder.is_dir() or name.startswith(("/", ".", "~")):
        raise LookalikeError(f"{folder} is not a folder with a config.json and a model.safetensors. Check --backbone.")
    if name.count("/") != 1:
        close = difflib.get_close_matches(name, [*list_models(), "googlenet", inception.NAME, "dinov2-small"])
        raise LookalikeError(
            f"Unknown backbone {name!r}. {'Did you mean ' + ' or '.join(close) + '? ' if close else ''}"
            f"Give a timm name such as resnet18, a hub name such as {DEFAULT_BACKBONE}, or a folder of weights."
        )
    return _from_hub(name, pretrained, by_blocks)


def _from_hub(repository: str, pretrained: bool, by_blocks: bool) -> Source:
    # A download moves the cache on to the newest revision, which the files found before it may not belong to.
    for _ in range(2):
        config_file = needed_file(repository, (_CONFIG_FILE,))
        preprocessor = _preprocessor_of(repository, pretrained) if _family_of(_read_json(config_file)) else None
        architecture = _described_by(config_file, preprocessor, repository, by_blocks)
        weights = needed_file(repository, WEIGHT_FILES) if pretrained else None
        if all(file.parent == config_file.parent for file in (preprocessor, weights) if file):
            break
    if pretrained:
        _warn_of_assumed_colours(architecture, preprocessor)
    return Source(architecture, weights)


def _preprocessor_of(repository: str, pretrained: bool) -> Path | None:
    """The file with the colour statistics, if the repository has one."""
    try:
        return hub_file(repository, (_PREPROCESSOR_FILE,))
    except LookalikeError:
        # Random weights expect no statistics, and the original ones expect ImageNet's.
        if not pretrained or repository.startswith(_ORIGINAL_DINOV2):
            return None
        raise


def _warn_of_assumed_colours(architecture: Architecture, preprocessor: Path | None) -> None:
    if architecture.family == "timm" or architecture.name.startswith(_ORIGINAL_DINOV2):
        return
    if not preprocessor or not stated_colours(_read_json(preprocessor)):
        whose = "its family's" if FAMILIES[architecture.family].colours else "ImageNet's"
        warn(
            f"The backbone {architecture.name} has no {_PREPROCESSOR_FILE} with colour statistics, so {whose} are "
            "used. If it was trained with others, give a folder that holds that file beside its weights."
        )


def _from_folder(folder: Path, pretrained: bool, by_blocks: bool) -> Source:
    preprocessor = folder / _PREPROCESSOR_FILE if (folder / _PREPROCESSOR_FILE).is_file() else None
    architecture = _described_by(folder / _CONFIG_FILE, preprocessor, folder.resolve().name, by_blocks)
    weights = next((folder / file for file in WEIGHT_FILES if (folder / file).is_file()), None)
    if pretrained and weights is None:
        raise LookalikeError(f"{folder} holds no {WEIGHT_FILES[0]}. Copy the weights there.")
    if pretrained:
        _warn_of_assumed_colours(architecture, preprocessor)
    return Source(architecture, weights if pretrained else None)


def _from_timm(name: str, pretrained: bool, by_blocks: bool) -> Source:
    try:
        found = get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise LookalikeError(f"Unknown backbone {name!r}. Its weights exist as: {tags}.") from error
    settings = found.to_dict() if found else {}
    if pretrained and not settings.get("hf_hub_id"):
        raise LookalikeError(f"timm has no weights for {name!r}. Choose another backbone, or pass --no-pretrained.")
    weights = needed_file(settings["hf_hub_id"], WEIGHT_FILES) if pretrained else None
    full_name = f"{name}.{settings['tag']}" if settings.get("tag") and "." not in name and pretrained else name
    return Source(timm_models.architecture_of(full_name, name.partition(".")[0], settings, {}, by_blocks), weights)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LookalikeError(f"Cannot read the backbone's description {file}: {error!r}.") from error


def _family_of(config: dict[str, Any]) -> str | None:
    return next((name for name in FAMILIES if config.get("model_type") in FAMILIES[name].model_types), None)


def _described_by(config_file: Path, preprocessor: Path | None, name: str, by_blocks: bool) -> Architecture:
    config = _read_json(config_file)
    try:
        if family := _family_of(config):
            return described(name, family, config, _read_json(preprocessor) if preprocessor else {})
        if timm.is_model(config.get("architecture", "")):
            settings, model_args = config.get("pretrained_cfg", config), config.get("model_args", {})
            # Without this, weights that have layer scales, as UNI's do, would not fit the plain architecture.
            model_args = {key: config[key] for key in ["init_values"] if key in config and by_blocks} | model_args
            return timm_models.architecture_of(name, config["architecture"], settings, model_args, by_blocks)
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise LookalikeError(f"Cannot read the backbone's description {config_file}: {error!r}.") from error
    known = ", ".join(kind for one in FAMILIES for kind in FAMILIES[one].model_types)
    raise LookalikeError(
        f"The backbone {name!r} is of the type {config.get('model_type')!r}, and a repository's own code is never run. "
        f"Choose a timm model or one of these types, or add a family of your own: {known}."
    )


def described(name: str, family: str, config: dict[str, Any], preprocessor: dict[str, Any]) -> Architecture:
    """From the files of transformers' format."""
    adapter = FAMILIES[family]()
    arguments, patch = adapter.describe(config)
    usual = {"image_mean": adapter.colours[0], "image_std": adapter.colours[1]} if adapter.colours else {}
    colours = stated_colours(usual) | stated_colours(preprocessor)
    return Architecture(
        name=name, family=family, arguments=arguments, multiple=patch or 16, cuts_patches=bool(patch), **colours
    )
