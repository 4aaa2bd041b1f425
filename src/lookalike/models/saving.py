"""A model folder: `model.json` and `weights.safetensors`, which load alone and offline."""

from pathlib import Path

import torch
from safetensors.torch import save

from lookalike.errors import LookalikeError
from lookalike.models.backbones.building import build_stages
from lookalike.models.backbones.weights import read_weights
from lookalike.models.network import Description, Network
from lookalike.settings import parse_settings
from lookalike.storage.atomic import atomic_path, write_bytes
from lookalike.storage.versions import read_json, write_json

DESCRIPTION_FILE = "model.json"
_WEIGHTS_FILE = "weights.safetensors"


def save_network(network: Network, folder: Path) -> None:
    description = network.description.model_dump(mode="json")
    description["backbone"]["name"] = description["architecture"]["name"]  # A folder's path stays on its machine.
    layout = {"sizes": network.rest.sizes, "weights": network.rest.weights}
    tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in network.state_dict().items()}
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
        network.load_state_dict(read_weights(folder / _WEIGHTS_FILE))
        network.rest.set_layout(layout["sizes"], layout["weights"])
    except (KeyError, RuntimeError) as error:
        raise LookalikeError(f"The weights in {folder} do not fit its description. Restore it from a copy.") from error
    return network
