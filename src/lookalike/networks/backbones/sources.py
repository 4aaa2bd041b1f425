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

DESCRIPTION_FILE = "backbone.json"
DEFAULT_BACKBONE = "facebook/dinov2-small"
_ORIGINAL_DINOV2 = "facebook/dinov2-"
_APACHE_DINOV2 = re.compile(r"facebook/dinov2-(with-registers-)?(small|base|large|giant)")
_CONFIG_FILE, _PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"


@dataclass(frozen=True)
class Source:
    """A backbone's architecture, and the file with its weights. The file is None if there are no weights to load."""

    architecture: Architecture
    weights: Path | None


def locate(name: str, pretrained: bool, by_blocks: bool = True) -> Source:
    """Find the backbone that `name` stands for: a folder, a timm model, a model on the hub, or a user's class.

    A local folder takes precedence over a published model of the same name.
    """
    folder = Path(name).expanduser()
    if (folder / DESCRIPTION_FILE).is_file():
        return read_backbone(folder, pretrained)
    source = _locate_published(name, folder, pretrained, by_blocks)
    # Weights that another library put into the hub's cache have no model card beside them.
    known = "apache-2.0" if _APACHE_DINOV2.fullmatch(source.architecture.name) and not folder.is_dir() else None
    if source.weights and (licence := _licence_beside(source.weights) or known):
        return Source(updated(source.architecture, licence=licence), source.weights)
    return source


def write_backbone(source: Source, folder: Path) -> None:
    """Write a backbone's description and weights to a folder that can be copied to an offline machine."""
    assert source.weights
    name = f"weights{source.weights.suffix}"
    with replacing_folder(folder) as temporary:
        write_json(temporary / DESCRIPTION_FILE, "backbone", source.architecture.model_dump(mode="json"))
        shutil.copyfile(source.weights, temporary / name)


def read_backbone(folder: Path, pretrained: bool) -> Source:
    """Read a folder that `write_backbone` wrote."""
    architecture = parse_settings(Architecture, read_json(folder / DESCRIPTION_FILE, "backbone"))
    weights = min(folder.glob("weights.*"), default=None)
    if pretrained and weights is None:
        raise LookalikeError(
            f"The weights file is missing from {folder}. Copy the whole folder that `lookalike fetch` wrote."
        )
    return Source(architecture, weights if pretrained else None)


def _licence_beside(weights: Path) -> str | None:
    """Return the licence that the model card beside a weights file names, or None if there is no card or licence."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        header = metadata_load(weights.with_name(CARD_FILE)) or {}
        return str(header.get("license_name") or header.get("license") or "") or None
    return None


def _locate_published(name: str, folder: Path, pretrained: bool, by_blocks: bool) -> Source:
    """Find any backbone other than a folder that `lookalike fetch` wrote."""
    if (folder / _CONFIG_FILE).is_file():
        return _from_folder(folder, pretrained, by_blocks)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return _from_hub(name.partition(":")[2], pretrained, by_blocks)
    if re.fullmatch(r"[\w.]+:[\w.<>]+(#\w+)?", name):
        return Source(own_module.architecture_of(name), None)
    if name == "googlenet":
        return Source(inception.GOOGLENET, inception.download_googlenet() if pretrained else None)
    if name == inception.INCEPTION_BN.name:
        return Source(inception.INCEPTION_BN, inception.inception_bn_weights() if pretrained else None)
    if "/" not in name.removeprefix("timm/") and timm.is_model(name.removeprefix("timm/")):
        return _from_timm(name.removeprefix("timm/"), pretrained, by_blocks)
    if name.startswith("dinov2-"):
        name = f"facebook/{name}"
    if folder.is_dir() or name.startswith(("/", ".", "~")):
        raise LookalikeError(f"{folder} is not a folder with a config.json and a model.safetensors. Check --backbone.")
    if name.count("/") != 1:
        close = difflib.get_close_matches(
            name, [*list_models(), "googlenet", inception.INCEPTION_BN.name, "dinov2-small"]
        )
        raise LookalikeError(
            f"Unknown backbone {name!r}. {'Did you mean ' + ' or '.join(close) + '? ' if close else ''}"
            f"Give a timm name such as resnet18, a hub name such as {DEFAULT_BACKBONE}, or a folder of weights."
        )
    return _from_hub(name, pretrained, by_blocks)


def _from_hub(repository: str, pretrained: bool, by_blocks: bool) -> Source:
    # A download moves the hub's cache to the newest revision, and files that were found before it may belong to an
    # older revision. In that case, all files are looked up a second time.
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
    """Return the repository's `preprocessor_config.json`, which holds the colour statistics, or None if it has none."""
    try:
        return hub_file(repository, (_PREPROCESSOR_FILE,))
    except LookalikeError:
        # The file is not needed for random weights, nor for the original DINOv2, which uses ImageNet's statistics.
        if not pretrained or repository.startswith(_ORIGINAL_DINOV2):
            return None
        raise


def _warn_of_assumed_colours(architecture: Architecture, preprocessor: Path | None) -> None:
    if architecture.family == "timm" or architecture.name.startswith(_ORIGINAL_DINOV2):
        return
    if not preprocessor or not stated_colours(_read_json(preprocessor)):
        origin = "its model family" if FAMILIES[architecture.family].colours else "ImageNet"
        warn(
            f"The backbone {architecture.name} has no {_PREPROCESSOR_FILE} with colour statistics, so images are "
            f"normalised with the usual mean and standard deviation of {origin}. If it was trained with other "
            "statistics, give --backbone a folder that holds that file beside the weights."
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
        pretrained_config = get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise LookalikeError(
            f"Unknown backbone {name!r}. timm has weights for this model under these names: {tags}."
        ) from error
    settings = pretrained_config.to_dict() if pretrained_config else {}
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
    """Return the name of the backbone family that reads this `config.json`, or None if there is none."""
    return next((name for name in FAMILIES if config.get("model_type") in FAMILIES[name].model_types), None)


def _described_by(config_file: Path, preprocessor: Path | None, name: str, by_blocks: bool) -> Architecture:
    """Return the architecture that a `config.json` in transformers' or timm's format describes."""
    config = _read_json(config_file)
    try:
        if family := _family_of(config):
            return described(name, family, config, _read_json(preprocessor) if preprocessor else {})
        if timm.is_model(config.get("architecture", "")):
            settings, model_args = config.get("pretrained_cfg", config), config.get("model_args", {})
            # Weights that have layer scales, as UNI's do, fit the architecture only if it gets `init_values`.
            model_args = {key: config[key] for key in ["init_values"] if key in config and by_blocks} | model_args
            return timm_models.architecture_of(name, config["architecture"], settings, model_args, by_blocks)
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise LookalikeError(f"Cannot read the backbone's description {config_file}: {error!r}.") from error
    known = ", ".join(kind for family_name in FAMILIES for kind in FAMILIES[family_name].model_types)
    raise LookalikeError(
        f"The backbone {name!r} has the model type {config.get('model_type')!r}, which lookalike cannot build, and "
        "code from a model's repository is never run. Choose a timm model, register a backbone family for this type, "
        f"or choose a model of one of these types: {known}."
    )


def described(name: str, family: str, config: dict[str, Any], preprocessor: dict[str, Any]) -> Architecture:
    """Return the architecture of a model in transformers' format, from the contents of its two configuration files."""
    adapter = FAMILIES[family]()
    arguments, patch = adapter.describe(config)
    usual = {"image_mean": adapter.colours[0], "image_std": adapter.colours[1]} if adapter.colours else {}
    colours = stated_colours(usual) | stated_colours(preprocessor)
    return Architecture(
        name=name, family=family, arguments=arguments, multiple=patch or 16, cuts_patches=bool(patch), **colours
    )
