"""Reading a file of weights without running anything in it."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from lookalike.errors import LookalikeError


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, OSError, SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
        raise damaged(path) from error


def damaged(path: Path | None) -> LookalikeError:
    return LookalikeError(f"The weights {path} are missing or damaged. Restore or download them again.")
