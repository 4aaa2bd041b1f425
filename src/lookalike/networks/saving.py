"""Saving and loading a model folder, whose `model.json` and `weights.safetensors` need no other file or download."""

from pathlib import Path

from safetensors.torch import save
from torch import nn

from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.inference.model_folder import DESCRIPTION_FILE, WEIGHTS_FILE, model_folder, read_description
from lookalike.networks.backbones.family import build_stages, read_weights
from lookalike.networks.devices import choose_runtime, seeded
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.storage.atomic import atomic_path, write_bytes
from lookalike.storage.versions import write_json

# Maps each attribute of a `Network` to the prefix that its tensors have in the weights file.
_STORED_NAMES = {"frozen": "front", "trainable": "rest", "appearance": "appearance", "learners": "learners"}


def save_network(network: Network, folder: Path) -> None:
    description = network.description.model_dump(mode="json")
    # The backbone may have been given as a folder, and a local path must not be stored in a model that can be shared.
    for part in (description, *(learner["description"] for learner in description["learners"])):
        part["backbone"]["name"] = part["architecture"]["name"]
    layout = {"sizes": network.trainable.sizes, "weights": network.trainable.weights}
    tensors = {
        key: tensor.detach().cpu().contiguous().clone() for key, tensor in _as_stored(network).state_dict().items()
    }
    with atomic_path(folder) as temporary:
        write_json(temporary / DESCRIPTION_FILE, "model", description | {"subspaces": layout})
        write_bytes(temporary / WEIGHTS_FILE, save(tensors))


def load_network(folder: Path) -> Network:
    description, layout = read_description(folder)
    network, learners = _with_random_weights(description), description.learners
    network.add_learners(learners, [_with_random_weights(added.description) for added in learners if added.weight])
    try:
        _as_stored(network).load_state_dict(read_weights(folder / WEIGHTS_FILE))
        network.trainable.set_layout(layout["sizes"], layout["weights"])
    except (KeyError, RuntimeError) as error:
        raise LookalikeError(
            f"The weights in {folder} do not match the {DESCRIPTION_FILE} beside them. Restore the folder from a copy."
        ) from error
    return network


def _with_random_weights(description: Description) -> Network:
    assert description.views.image_size is not None
    with seeded(0, "weights to replace"):
        stages = build_stages(description.architecture, description.views.image_size, None, description.head is None)
        return Network(description, stages)


def _as_stored(network: Network) -> nn.Module:
    """Return a module that holds the network's parts under the names that the weights file uses."""
    return nn.ModuleDict({stored: getattr(network, name) for name, stored in _STORED_NAMES.items()})


def open_encoder(path: str | Path, device: str | None) -> TorchEncoder:
    """Load the model of a run or a model folder onto a device, and return an encoder for it."""
    return TorchEncoder(load_network(model_folder(Path(path))).to(choose_runtime(device).device))
