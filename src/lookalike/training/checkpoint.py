"""Checkpoints, which store the nested state of a training in one safetensors file and use no pickle."""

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

    def to_json(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            key = str(len(tensors))
            tensors[key] = torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
            return {"tensor" if isinstance(value, torch.Tensor) else "array": key}
        if isinstance(value, dict):
            # A dict is stored as pairs, because an optimiser's keys are numbers and JSON would turn them into text.
            return {"items": [[key, to_json(item)] for key, item in value.items()]}
        return [to_json(item) for item in value] if isinstance(value, list | tuple) else value

    metadata = {"format_version": str(FORMAT_VERSIONS["checkpoint"]), "state": json.dumps(to_json(state))}
    write_bytes(path, save(tensors, metadata))


def read_checkpoint(path: Path) -> dict[str, Any]:
    def from_json(value: Any) -> Any:
        match value:
            case {"tensor": key}:
                return file.get_tensor(key).clone()
            case {"array": key}:
                return file.get_tensor(key).numpy().copy()
            case {"items": items}:
                return {key: from_json(item) for key, item in items}
        return [from_json(item) for item in value] if isinstance(value, list) else value

    try:
        with safe_open(path, "pt") as file:
            check_version("checkpoint", version := int(file.metadata()["format_version"]), path)
            return upgraded("checkpoint", version, from_json(json.loads(file.metadata()["state"])))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise LookalikeError(
            f"The checkpoint {path} is damaged. Delete it and repeat the command with --resume, which then trains from "
            "the beginning."
        ) from error


class Checkpoints:
    """Saves the state of a training loop to one file, together with any further state that is needed to resume."""

    def __init__(self, path: Path, started: float, extra_state: dict[str, Any]) -> None:
        """`started` is the `time.monotonic` at which the training began, moved back by the duration of any earlier
        attempts, so that a checkpoint records the total training time."""
        self._path, self._started, self._extra_state, self._last_saved = path, started, extra_state, time.monotonic()

    @property
    def are_due(self) -> bool:
        """Whether so much time has passed since the last checkpoint that the next should be saved, even in
        mid-round."""
        return time.monotonic() - self._last_saved > _MOST_SECONDS_BETWEEN_CHECKPOINTS

    def save(self, loop_state: dict[str, Any]) -> None:
        write_checkpoint(
            self._path, {"trainer": loop_state, **self._extra_state, "seconds": time.monotonic() - self._started}
        )
        self._last_saved = time.monotonic()
