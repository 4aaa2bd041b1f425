"""Files from the Hugging Face hub: descriptions and weights, and never code."""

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
    if found := hub_file(repository, names):
        return found
    raise LookalikeError(f"The backbone {repository!r} has no {names[0]}. Choose another.")


def hub_file(repository: str, names: tuple[str, ...]) -> Path | None:
    """The first of these files that the repository has. The cache also remembers those that it lacks."""
    try:
        cached = {name: try_to_load_from_cache(repository, name) for name in names}
    except (HFValidationError, OSError) as error:
        raise LookalikeError(f"Cannot look up the backbone {repository!r}: {error}. Check --backbone.") from error
    if found := next((path for path in cached.values() if isinstance(path, str)), None):
        return Path(found)
    for name in (name for name in names if cached[name] is None):
        note(f"Downloading {name} of {repository}.")
        if file := _download(repository, name):
            if name in WEIGHT_FILES:
                with suppress(LookalikeError):  # It only names the licence.
                    _download(repository, CARD_FILE)
            return file
    return None


def _download(repository: str, name: str) -> Path | None:
    failure = f"Cannot download {name} of the backbone {repository!r}"
    try:
        return Path(hf_hub_download(repository, name, etag_timeout=_SECONDS_TO_ANSWER))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        raise LookalikeError(
            f"{failure}: the hub is out of reach, or does not serve it. Check the name and the network, "
            "give --backbone a folder from `lookalike fetch`, or pass --no-pretrained."
        ) from error
    except GatedRepoError as error:
        raise LookalikeError(
            f"{failure}: it is gated. Ask for access on its page at the Hugging Face hub, and once that is granted, "
            "sign in with `hf auth login` or set HF_TOKEN."
        ) from error
    except (HFValidationError, HfHubHTTPError) as error:
        raise LookalikeError(f"{failure} ({type(error).__name__}). Check its name and your access.") from error
    except Exception as error:  # The hub passes on the errors of its HTTP clients, which differ between its versions.
        cause = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
        raise LookalikeError(
            f"{failure}: the download broke off ({cause}). Check the network and the free disk space, and try again."
        ) from error
