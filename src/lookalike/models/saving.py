"""A model folder: `model.json` and `weights.safetensors`, which load alone and offline."""

from pathlib import Path

from safetensors.torch import save
from torch import nn

from lookalike.errors import LookalikeError
from lookalike.models.backbones.building import build_stages
from lookalike.models.backbones.weights import read_weights
from lookalike.models.devices import choose_runtime
from lookalike.models.encoder import Encoder
from lookalike.models.network import Description, Network
from lookalike.models.randomness import seeded
from lookalike.settings import parse_settings
from lookalike.storage.atomic import atomic_path, write_bytes
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

DESCRIPTION_FILE = "model.json"
_WEIGHTS_FILE = "weights.safetensors"
# A part of the network → its prefix in the file.
_STORED_NAMES = {"frozen": "front", "trainable": "rest", "appearance": "appearance"}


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
    with seeded(0, "weights to replace"):
        stages = build_stages(description.architecture, description.views.image_size, None, description.head is None)
        network = Network(description, stages)
    try:
        _as_stored(network).load_state_dict(read_weights(folder / _WEIGHTS_FILE))
        network.trainable.set_layout(layout["sizes"], layout["weights"])
    except (KeyError, RuntimeError) as error:
        raise LookalikeError(f"The weights in {folder} do not fit its description. Restore it from a copy.") from error
    return network


def _as_stored(network: Network) -> nn.Module:
    return nn.ModuleDict({stored: getattr(network, name) for name, stored in _STORED_NAMES.items()})


def open_encoder(path: str | Path, device: str | None) -> Encoder:
    """From a run, or from its `model/` folder alone."""
    folder = Path(path).expanduser()
    if not (folder / DESCRIPTION_FILE).exists():
        RunFolder(folder).require_model()
        folder = RunFolder(folder).model
    return Encoder(load_network(folder).to(choose_runtime(device).device))
