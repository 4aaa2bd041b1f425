"""Nested training state as one safetensors file, with no pickle."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import write_bytes
from lookalike.storage.migrations import upgraded
from lookalike.storage.versions import FORMAT_VERSIONS, check_version

_MOST_SECONDS_BETWEEN_CHECKPOINTS = 600


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            key = str(len(tensors))
            tensors[key] = torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
            return {"tensor" if isinstance(value, torch.Tensor) else "array": key}
        if isinstance(value, dict):
            # As pairs, since an optimiser's keys are numbers.
            return {"items": [[key, outline(item)] for key, item in value.items()]}
        return [outline(item) for item in value] if isinstance(value, list | tuple) else value

    metadata = {"format_version": str(FORMAT_VERSIONS["checkpoint"]), "state": json.dumps(outline(state))}
    write_bytes(path, save(tensors, metadata))


def read_checkpoint(path: Path) -> dict[str, Any]:
    def filled(value: Any) -> Any:
        match value:
            case {"tensor": key}:
                return file.get_tensor(key).clone()
            case {"array": key}:
                return file.get_tensor(key).numpy().copy()
            case {"items": items}:
                return {key: filled(item) for key, item in items}
        return [filled(item) for item in value] if isinstance(value, list) else value

    try:
        with safe_open(path, "pt") as file:
            check_version("checkpoint", version := int(file.metadata()["format_version"]), path)
            return upgraded("checkpoint", version, filled(json.loads(file.metadata()["state"])))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise LookalikeError(f"The checkpoint {path} is damaged. Delete it, and --resume starts anew.") from error


class Checkpoints:
    """Where a training saves its state, with the `facts` that its caller needs to go on."""

    def __init__(self, path: Path, started: float, facts: dict[str, Any]) -> None:
        """`started` is on the clock of `time.monotonic`, less the seconds of any earlier attempts."""
        self._path, self._started, self._facts, self._saved = path, started, facts, time.monotonic()

    @property
    def are_due(self) -> bool:
        return time.monotonic() - self._saved > _MOST_SECONDS_BETWEEN_CHECKPOINTS

    def save(self, loop_state: dict[str, Any]) -> None:
        write_checkpoint(
            self._path, {"trainer": loop_state, **self._facts, "seconds": time.monotonic() - self._started}
        )
        self._saved = time.monotonic()
