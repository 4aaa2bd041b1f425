"""The `fetch` command."""

from pathlib import Path

from lookalike.errors import LookalikeError
from lookalike.models.backbones.portable import DESCRIPTION_FILE, write_backbone
from lookalike.models.backbones.sources import DEFAULT_BACKBONE, locate


def fetch(name: str | None, out: Path | None, overwrite: bool) -> dict[str, str | None]:
    """Without `out`, the weights stay in the download cache, where any later command finds them."""
    out = out and out.expanduser()
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        ours = (out / DESCRIPTION_FILE).exists()
        if not ours or any(entry.name != DESCRIPTION_FILE and entry.stem != "weights" for entry in out.iterdir()):
            raise LookalikeError(f"{out} already exists and holds more than a fetched backbone. Choose another -o.")
        if not overwrite:
            raise LookalikeError(f"{out} already exists. Choose another -o, or pass --overwrite.")
    source = locate(name or DEFAULT_BACKBONE, pretrained=True)
    if source.weights is None:
        raise LookalikeError(f"{name} is your own module, and has nothing to fetch.")
    if out:
        write_backbone(source, out.resolve())
    architecture = source.architecture
    return {"name": architecture.name, "licence": architecture.licence, "path": str(out or source.weights)}
