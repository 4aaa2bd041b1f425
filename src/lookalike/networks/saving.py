"""A model folder: `model.json` and `weights.safetensors`, which load alone and offline."""

from pathlib import Path

from safetensors.torch import save
from torch import nn

from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.networks.backbones.family import build_stages, read_weights
from lookalike.networks.devices import choose_runtime, seeded
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.settings import Table, parse_settings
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


def read_description(folder: Path) -> tuple[Description, Table]:
    """With the subspaces' `sizes` and `weights`."""
    content = read_json(folder / DESCRIPTION_FILE, "model")
    layout = content.pop("subspaces", {})
    try:
        return parse_settings(Description, content), layout
    except LookalikeError as error:
        raise LookalikeError(f"{folder / DESCRIPTION_FILE} is damaged. {error} Restore it from a copy.") from error


def load_network(folder: Path) -> Network:
    description, layout = read_description(folder)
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


def holds_model(path: Path) -> bool:
    """Whether it is a run, or a `model/` folder alone."""
    return RunFolder(path).marker.exists() or (path.expanduser() / DESCRIPTION_FILE).exists()


def model_folder(path: Path) -> Path:
    """Of a run, or that folder itself."""
    if (path.expanduser() / DESCRIPTION_FILE).exists():
        return path.expanduser()
    RunFolder(path).require_model()
    return RunFolder(path).model


def open_encoder(path: str | Path, device: str | None) -> TorchEncoder:
    return TorchEncoder(load_network(model_folder(Path(path))).to(choose_runtime(device).device))
