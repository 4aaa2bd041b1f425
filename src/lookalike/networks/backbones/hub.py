"""Fetching a backbone's description and weights from the Hugging Face hub. Code is never fetched."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

from lookalike.console import note
from lookalike.errors import LookalikeError

WEIGHT_FILES, CARD_FILE = ("model.safetensors", "pytorch_model.bin"), "README.md"
_SECONDS_TO_ANSWER = 10


def needed_file(repository: str, names: tuple[str, ...]) -> Path:
    """Return the local path of the first of these files that the repository has, and raise an error if it has none."""
    if path := hub_file(repository, names):
        return path
    raise LookalikeError(f"The backbone {repository!r} has no file {names[0]} on the hub. Choose another backbone.")


def hub_file(repository: str, names: tuple[str, ...]) -> Path | None:
    """Return the local path of the first of these files that the repository has, or None if it has none.

    A file is downloaded only if none of them is in the hub's local cache, which also remembers the files that a
    repository lacks.
    """
    try:
        cached = {name: try_to_load_from_cache(repository, name) for name in names}
    except (HFValidationError, OSError) as error:
        raise LookalikeError(f"Cannot look up the backbone {repository!r}: {error}. Check --backbone.") from error
    if cached_path := next((path for path in cached.values() if isinstance(path, str)), None):
        return Path(cached_path)
    for name in (name for name in names if cached[name] is None):
        note(f"Downloading {name} of {repository}.")
        if file := _download(repository, name):
            if name in WEIGHT_FILES:
                with suppress(LookalikeError):  # The model card is needed only for the name of the licence.
                    _download(repository, CARD_FILE)
            return file
    return None


def _download(repository: str, name: str) -> Path | None:
    """Download one file and return its local path, or None if the repository has no such file."""
    failure = f"Cannot download {name} of the backbone {repository!r}"
    try:
        return Path(hf_hub_download(repository, name, etag_timeout=_SECONDS_TO_ANSWER))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        raise LookalikeError(
            f"{failure}: the Hugging Face hub cannot be reached, or does not serve this file. "
            "Check the name and your connection, give --backbone a folder from `lookalike fetch`, "
            "or pass --no-pretrained."
        ) from error
    except GatedRepoError as error:
        raise LookalikeError(
            f"{failure}: the model is gated. Ask for access on its page at the Hugging Face hub. "
            "Once access is granted, sign in with `hf auth login` or set HF_TOKEN."
        ) from error
    except (HFValidationError, HfHubHTTPError) as error:
        raise LookalikeError(
            f"{failure} ({type(error).__name__}). Check the backbone's name, and that you have access to it."
        ) from error
    except Exception as error:  # The hub passes on the errors of its HTTP clients, which differ between its versions.
        cause = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
        raise LookalikeError(
            f"{failure}: the download broke off ({cause}). Check the network and the free disk space, and try again."
        ) from error
