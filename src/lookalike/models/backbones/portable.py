"""A backbone as a folder that can be carried to a machine with no network."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.settings import parse_settings
from lookalike.storage.atomic import replacing_folder
from lookalike.storage.versions import read_json, write_json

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
