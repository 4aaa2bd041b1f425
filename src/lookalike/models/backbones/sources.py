"""From a backbone's name or folder to its architecture and weights file."""

import difflib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
import yaml
from huggingface_hub import hf_hub_download, metadata_load, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from timm.models import get_pretrained_cfg, list_models

from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.models.backbones import dinov2, googlenet
from lookalike.models.backbones.portable import DESCRIPTION_FILE, Source, read_backbone
from lookalike.models.backbones.stages import Architecture
from lookalike.settings import updated

DEFAULT_BACKBONE = "facebook/dinov2-small"
_ORIGINAL_DINOV2 = "facebook/dinov2-"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_CONFIG_FILE, _PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
_CARD_FILE = "README.md"
_SECONDS_TO_ANSWER = 10


def locate(name: str, pretrained: bool) -> Source:
    """Find a folder, a timm model or a model on the Hugging Face hub. Local files are used before the network."""
    folder = Path(name).expanduser()
    if (folder / DESCRIPTION_FILE).is_file():
        return read_backbone(folder, pretrained)
    source = _published(name, folder, pretrained)
    if source.weights and (licence := _licence_beside(source.weights)):
        return Source(updated(source.architecture, licence=licence), source.weights)
    return source


def _licence_beside(weights: Path) -> str | None:
    """From the header of a model card, if there is one."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        header = metadata_load(weights.with_name(_CARD_FILE)) or {}
        return str(header.get("license_name") or header.get("license") or "") or None
    return None


def _published(name: str, folder: Path, pretrained: bool) -> Source:
    if (folder / _CONFIG_FILE).is_file():
        return _from_folder(folder, pretrained)
    if name == "googlenet":
        return Source(googlenet.ARCHITECTURE, googlenet.download() if pretrained else None)
    if "/" not in name.removeprefix("timm/") and timm.is_model(name.removeprefix("timm/")):
        return _from_timm(name.removeprefix("timm/"), pretrained)
    if name.startswith("dinov2-"):
        name = f"facebook/{name}"
    if folder.is_dir() or name.startswith(("/", ".", "~")):
        raise LookalikeError(f"{folder} is not a folder with a config.json and a model.safetensors. Check --backbone.")
    if name.count("/") != 1:
        close = difflib.get_close_matches(name, [*list_models(), "googlenet", "dinov2-small"])
        raise LookalikeError(
            f"Unknown backbone {name!r}. {'Did you mean ' + ' or '.join(close) + '? ' if close else ''}"
            f"Give a timm name such as resnet18, a hub name such as {DEFAULT_BACKBONE}, or a folder of weights."
        )
    return _from_hub(name, pretrained)


def _from_hub(repository: str, pretrained: bool) -> Source:
    # A download moves the cache on to the newest revision, which the files found before it may not belong to.
    for _ in range(2):
        config_file = _needed_file(repository, (_CONFIG_FILE,))
        is_dinov2 = _read_json(config_file).get("model_type") == "dinov2"
        preprocessor = _preprocessor_of(repository, pretrained) if is_dinov2 else None
        architecture = _described_by(config_file, preprocessor, repository)
        weights = _needed_file(repository, _WEIGHT_FILES) if pretrained else None
        if all(file.parent == config_file.parent for file in (preprocessor, weights) if file):
            break
    if pretrained:
        _warn_of_assumed_colours(architecture, preprocessor)
    return Source(architecture, weights)


def _preprocessor_of(repository: str, pretrained: bool) -> Path | None:
    """The file with a DINOv2's colour statistics, if the repository has one."""
    try:
        return _hub_file(repository, (_PREPROCESSOR_FILE,))
    except LookalikeError:
        # Random weights expect no statistics, and the original ones expect ImageNet's.
        if not pretrained or repository.startswith(_ORIGINAL_DINOV2):
            return None
        raise


def _warn_of_assumed_colours(architecture: Architecture, preprocessor: Path | None) -> None:
    if architecture.family != "dinov2" or architecture.name.startswith(_ORIGINAL_DINOV2):
        return
    if not preprocessor or not dinov2.colours(_read_json(preprocessor)):
        warn(
            f"The backbone {architecture.name} has no {_PREPROCESSOR_FILE} with colour statistics, so ImageNet's are "
            "used. If it was trained with others, give a folder that holds that file beside its weights."
        )


def _from_folder(folder: Path, pretrained: bool) -> Source:
    preprocessor = folder / _PREPROCESSOR_FILE if (folder / _PREPROCESSOR_FILE).is_file() else None
    architecture = _described_by(folder / _CONFIG_FILE, preprocessor, folder.resolve().name)
    weights = next((folder / file for file in _WEIGHT_FILES if (folder / file).is_file()), None)
    if pretrained and weights is None:
        raise LookalikeError(f"{folder} holds no {_WEIGHT_FILES[0]}. Copy the weights there.")
    if pretrained:
        _warn_of_assumed_colours(architecture, preprocessor)
    return Source(architecture, weights if pretrained else None)


def _from_timm(name: str, pretrained: bool) -> Source:
    try:
        found = get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise LookalikeError(f"Unknown backbone {name!r}. Its weights exist as: {tags}.") from error
    settings = found.to_dict() if found else {}
    if pretrained and not settings.get("hf_hub_id"):
        raise LookalikeError(f"timm has no weights for {name!r}. Choose another backbone, or pass --no-pretrained.")
    weights = _needed_file(settings["hf_hub_id"], _WEIGHT_FILES) if pretrained else None
    full_name = f"{name}.{settings['tag']}" if settings.get("tag") and "." not in name and pretrained else name
    return Source(_timm_architecture(full_name, name.partition(".")[0], settings, {}), weights)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LookalikeError(f"Cannot read the backbone's description {file}: {error!r}.") from error


def _described_by(config_file: Path, preprocessor: Path | None, name: str) -> Architecture:
    config = _read_json(config_file)
    try:
        if config.get("model_type") == "dinov2":
            return dinov2.architecture(name, config, _read_json(preprocessor) if preprocessor else {})
        if timm.is_model(config.get("architecture", "")):
            settings = config.get("pretrained_cfg", config)
            return _timm_architecture(name, config["architecture"], settings, config.get("model_args", {}))
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise LookalikeError(f"Cannot read the backbone's description {config_file}: {error!r}.") from error
    raise LookalikeError(f"The backbone {name!r} is neither a timm model nor a DINOv2. Choose one of those.")


def _timm_architecture(name: str, model: str, settings: dict[str, Any], model_args: dict[str, Any]) -> Architecture:
    with torch.device("meta"):
        patches = getattr(timm.create_model(model, **model_args), "patch_embed", None)
    patch_size = getattr(patches, "patch_size", None)
    patch = patch_size[0] if isinstance(patch_size, tuple) and patch_size[0] >= 8 else 0
    arguments = {"model": model, "model_args": model_args}
    if settings.get("fixed_input_size"):
        arguments["native_size"] = list(settings["input_size"][1:])
    colours = {key: settings[key] for key in ("mean", "std") if len(settings.get(key, ())) == 3}
    return Architecture(
        name=name,
        family="timm",
        arguments=arguments,
        multiple=patch or 16,
        cuts_patches=bool(patch),
        licence=settings.get("license"),
        **colours,
    )


def _needed_file(repository: str, names: tuple[str, ...]) -> Path:
    if found := _hub_file(repository, names):
        return found
    raise LookalikeError(f"The backbone {repository!r} has no {names[0]}. Choose a timm model or a DINOv2.")


def _hub_file(repository: str, names: tuple[str, ...]) -> Path | None:
    """The first of these files that the repository has. The cache also remembers those that it lacks."""
    try:
        cached = {name: try_to_load_from_cache(repository, name) for name in names}
    except (HFValidationError, OSError) as error:
        raise LookalikeError(f"Cannot look up the backbone {repository!r}: {error}. Check --backbone.") from error
    if found := next((path for path in cached.values() if isinstance(path, str)), None):
        return Path(found)
    for name in (name for name in names if cached[name] is None):
        note(f"Downloading {name} of {repository}.")
        if file := _download(repository, name):
            if name in _WEIGHT_FILES:
                with suppress(LookalikeError):  # It only names the licence.
                    _download(repository, _CARD_FILE)
            return file
    return None


def _download(repository: str, name: str) -> Path | None:
    failure = f"Cannot download {name} of the backbone {repository!r}"
    try:
        return Path(hf_hub_download(repository, name, etag_timeout=_SECONDS_TO_ANSWER))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        raise LookalikeError(
            f"{failure}: the hub is out of reach, or does not serve it. Check the name and the network, "
            "give --backbone a folder from `lookalike fetch`, or pass --no-pretrained."
        ) from error
    except (HFValidationError, HfHubHTTPError) as error:
        raise LookalikeError(f"{failure} ({type(error).__name__}). Check its name and your access.") from error
    except Exception as error:  # The hub passes on the errors of its HTTP clients, which differ between its versions.
        cause = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
        raise LookalikeError(
            f"{failure}: the download broke off ({cause}). Check the network and the free disk space, and try again."
        ) from error
