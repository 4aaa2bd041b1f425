"""A model folder: `model.json` and `weights.safetensors`, which load alone and offline."""

from pathlib import Path

import torch
from safetensors.torch import save
from torch import nn

from lookalike.errors import LookalikeError
from lookalike.models.backbones.building import build_stages
from lookalike.models.backbones.weights import read_weights
from lookalike.models.network import Description, Network
from lookalike.settings import parse_settings
from lookalike.storage.atomic import atomic_path, write_bytes
from lookalike.storage.versions import read_json, write_json

DESCRIPTION_FILE = "model.json"
_WEIGHTS_FILE = "weights.safetensors"
# A part of the network → its prefix in the file.
_STORED_NAMES = {"frozen": "front", "trainable": "rest"}


def save_network(network: Network, folder: Path) -> None:
    description = network.description.model_dump(mode="json")
    description["backbone"]["name"] = description["architecture"]["name"]  # A folder's path stays on its machine.
    layout = {"sizes": network.trainable.sizes, "weights": network.trainable.weights}
    tensors = {
        key: tensor.detach().cpu().contiguous().clone() for key, tensor in _as_stored(network).state_dict().items()
    }
    with atomic_path(folder) as temporary:
        write_json(temporary / DESCRIPTION_FILE, "model", description | {"subspaces": layout})
        write_bytes(temporary / _WEIGHTS_FILE, save(tensors))


def load_network(folder: Path) -> Network:
    content = read_json(folder / DESCRIPTION_FILE, "model")
    layout = content.pop("subspaces", {})
    try:
        description = parse_settings(Description, content)
    except LookalikeError as error:
        raise LookalikeError(f"{folder / DESCRIPTION_FILE} is damaged. {error} Restore it from a copy.") from error
    assert description.views.image_size is not None
    # Building draws random weights, which must not move the caller's generator.
    with torch.random.fork_rng(devices=[]):
        stages = build_stages(description.architecture, description.views.image_size, None, description.head is None)
        network = Network(description, stages)
    try:
        _as_stored(network).load_state_dict(read_weights(folder / _WEIGHTS_FILE))
        network.trainable.set_layout(layout["sizes"], layout["weights"])
    except (KeyError, RuntimeError) as error:
        raise LookalikeError(f"The weights in {folder} do not fit its description. Restore it from a copy.") from error
    return network


def _as_stored(network: Network) -> nn.Module:
    return nn.ModuleDict({stored: network.get_submodule(name) for name, stored in _STORED_NAMES.items()})
