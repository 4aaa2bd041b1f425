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
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from timm.models import get_pretrained_cfg, list_models

from lookalike.console import note
from lookalike.errors import LookalikeError
from lookalike.models.backbones import dinov2, googlenet
from lookalike.models.backbones.portable import DESCRIPTION_FILE, Source, read_backbone
from lookalike.models.backbones.stages import Architecture
from lookalike.settings import updated

DEFAULT_BACKBONE = "facebook/dinov2-small"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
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
    if (folder / "config.json").is_file():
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
    architecture = _described_by(_hub_file(name, ("config.json",)), name)
    return Source(architecture, _hub_file(name, _WEIGHT_FILES) if pretrained else None)


def _from_folder(folder: Path, pretrained: bool) -> Source:
    architecture = _described_by(folder / "config.json", folder.resolve().name)
    weights = next((folder / file for file in _WEIGHT_FILES if (folder / file).is_file()), None)
    if pretrained and weights is None:
        raise LookalikeError(f"{folder} holds no {_WEIGHT_FILES[0]}. Copy the weights there.")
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
    weights = _hub_file(settings["hf_hub_id"], _WEIGHT_FILES) if pretrained else None
    full_name = f"{name}.{settings['tag']}" if settings.get("tag") and "." not in name and pretrained else name
    return Source(_timm_architecture(full_name, name.partition(".")[0], settings, {}), weights)


def _described_by(config_file: Path, name: str) -> Architecture:
    try:
        config = json.loads(config_file.read_bytes())
        if config.get("model_type") == "dinov2":
            preprocessor = config_file.with_name("preprocessor_config.json")
            return dinov2.architecture(
                name, config, json.loads(preprocessor.read_bytes()) if preprocessor.exists() else {}
            )
        if timm.is_model(config.get("architecture", "")):
            settings = config.get("pretrained_cfg", config)
            return _timm_architecture(name, config["architecture"], settings, config.get("model_args", {}))
    except (OSError, ValueError, KeyError, AttributeError) as error:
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


def _hub_file(repository: str, names: tuple[str, ...]) -> Path:
    """The first of these files that the repository has."""
    try:
        for name in names:
            if isinstance(cached := try_to_load_from_cache(repository, name), str):
                return Path(cached)
        for name in names:
            note(f"Downloading {name} of {repository}.")
            try:
                found = Path(hf_hub_download(repository, name, etag_timeout=_SECONDS_TO_ANSWER))
            except RemoteEntryNotFoundError:
                continue
            if name == "config.json" and '"dinov2"' in found.read_text():
                # It lands beside the config, and holds the colour statistics.
                hf_hub_download(repository, "preprocessor_config.json", etag_timeout=_SECONDS_TO_ANSWER)
            if name in _WEIGHT_FILES:
                with suppress(RemoteEntryNotFoundError, LocalEntryNotFoundError):
                    hf_hub_download(repository, _CARD_FILE, etag_timeout=_SECONDS_TO_ANSWER)
            return found
    except LocalEntryNotFoundError as error:
        raise LookalikeError(
            f"Cannot download the backbone {repository!r}: the hub is out of reach, or does not serve it. Check the "
            "name and the network, give --backbone a folder from `lookalike fetch`, or pass --no-pretrained."
        ) from error
    except (HFValidationError, OSError) as error:
        raise LookalikeError(
            f"Cannot download the backbone {repository!r} ({type(error).__name__}). Check its name and your access."
        ) from error
    raise LookalikeError(f"The backbone {repository!r} has no {names[0]}. Choose a timm model or a DINOv2.")
