"""Finding a model's folder and reading its description, neither of which needs PyTorch."""

from pathlib import Path

from lookalike.errors import LookalikeError
from lookalike.inference.description import Description
from lookalike.settings import Table, parse_settings
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

DESCRIPTION_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"


def holds_model(path: Path) -> bool:
    """Return whether the path is a run's folder, or a `model/` folder that was copied out of a run."""
    return RunFolder(path).marker.exists() or (path.expanduser() / DESCRIPTION_FILE).exists()


def model_folder(path: Path) -> Path:
    """Return the `model/` folder of the run at this path, or the path itself if it is already a model folder."""
    if (path.expanduser() / DESCRIPTION_FILE).exists():
        return path.expanduser()
    RunFolder(path).require_model()
    return RunFolder(path).model


def read_description(folder: Path) -> tuple[Description, Table]:
    """Return the description in a model folder, and a table with the `sizes` and `weights` of its subspaces."""
    content = read_json(folder / DESCRIPTION_FILE, "model")
    layout = content.pop("subspaces", {})
    try:
        return parse_settings(Description, content), layout
    except LookalikeError as error:
        raise LookalikeError(f"{folder / DESCRIPTION_FILE} is damaged. {error} Restore it from a copy.") from error
