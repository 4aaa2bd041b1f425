"""A trained U-Net, and how it is saved as `segmenter.json` and `weights.safetensors` and loaded offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save
from torch import Tensor

from lookalike.config.segmenter import SegmentSettings
from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.io.pictures import Picture
from lookalike.networks.backbones.family import read_weights
from lookalike.networks.devices import choose_runtime, seeded, without_tf32
from lookalike.segment.simple import SimpleRules
from lookalike.segment.unet import UNet, at_size, flips_of, frames_of
from lookalike.settings import Settings, parse_settings
from lookalike.storage.atomic import replacing_folder, write_bytes
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

_DESCRIPTION_FILE, _WEIGHTS_FILE, _EVIDENCE = "segmenter.json", "weights.safetensors", "evidence"


class Record(Settings):
    """A record of how much data the segmenter's training used, and which thresholds it chose."""

    masks_seen: int
    """The number of validation images whose masks were read."""
    proxies: int
    """The number of training images that got a proxy mask."""
    steps: int
    threshold: float
    """The threshold that turned the attention maps into proxy masks."""
    chosen_by: Literal["masks", "setting", "halfway", "otsu"]
    output_threshold: float = 0.5
    """The probability above which the U-Net's output counts as foreground."""
    curve: list[float] | None = None
    """The mean Dice of the thresholded maps against the true validation masks, at each of `THRESHOLDS`."""
    validation_dice: float | None = None


class Description(Settings):
    settings: SegmentSettings
    encoder: Architecture | None
    views: ViewSettings
    record: Record
    simple_rules: SimpleRules


class Segmenter:
    def __init__(self, description: Description, unet: UNet, evidence: Tensor | None = None) -> None:
        self.description, self.unet, self.evidence = description, unet.eval(), evidence
        self.views, self.threshold = Views(description.views), description.record.output_threshold

    @torch.no_grad()
    @without_tf32()
    def probabilities(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return each pixel's probability of being foreground, as (B, h, w) at the U-Net's image size."""
        pixels = frames_of(images, (self.views.height, self.views.width)).to(self.unet.logit.weight.device)
        return self.over_flips(pixels).cpu().numpy()

    def over_flips(self, pixels: Tensor) -> Tensor:
        """Return the foreground probabilities, averaged over the flips of the images that the settings allow."""
        flips = flips_of(self.description.views, self.description.settings.flips)[1:]
        logits = [self.unet(pixels), *(self.unet(pixels.flip(axes)).flip(axes) for axes in flips)]
        return torch.stack(logits).sigmoid().mean(dim=0)

    def probability(self, picture: Picture) -> np.ndarray:
        """Return each pixel's probability of being foreground, as (H, W) at the picture's original size."""
        return at_size(self.probabilities([picture.reduced])[0], picture.size[::-1]).clip(0, 1)


def save_segmenter(segmenter: Segmenter, folder: Path) -> None:
    description, encoder = segmenter.description.model_dump(mode="json"), segmenter.description.encoder
    if encoder:
        description["settings"]["encoder"] = encoder.name  # Store the name, and never a local path.
    tensors = segmenter.unet.state_dict() | ({} if segmenter.evidence is None else {_EVIDENCE: segmenter.evidence})
    with replacing_folder(folder) as temporary:
        write_json(temporary / _DESCRIPTION_FILE, "segmenter", description)
        write_bytes(
            temporary / _WEIGHTS_FILE, save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()})
        )


def load_segmenter(folder: Path, device: torch.device) -> Segmenter:
    content, tensors = read_json(folder / _DESCRIPTION_FILE, "segmenter"), read_weights(folder / _WEIGHTS_FILE)
    try:
        description, evidence = parse_settings(Description, content), tensors.pop(_EVIDENCE, None)
        assert description.views.image_size
        with seeded(0, "weights to replace"):
            unet = UNet(description.encoder, description.settings.width, description.views.image_size)
        unet.load_state_dict(tensors)
    except (AssertionError, LookalikeError, RuntimeError) as error:
        raise LookalikeError(
            f"{folder} is damaged. Restore the folder from a backup, or run `lookalike segment train` with --overwrite."
        ) from error
    return Segmenter(description, unet.to(device), evidence)


def open_segmenter(run: RunFolder, device: str | None) -> Segmenter:
    run.require_model()
    if not run.segmenter.exists():
        raise LookalikeError(f"{run.path} has no segmenter yet. Make one with `lookalike segment train`.")
    return load_segmenter(run.segmenter, choose_runtime(device).device)
