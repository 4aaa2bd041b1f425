"""A trained U-Net in PyTorch, and how it is saved as `segmenter.json` and `weights.safetensors` and loaded offline."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from lookalike.errors import LookalikeError
from lookalike.inference.model_folder import WEIGHTS_FILE
from lookalike.networks.backbones.family import read_weights
from lookalike.networks.devices import choose_runtime, seeded, without_tf32
from lookalike.segment.prediction import (
    DESCRIPTION_FILE,
    Description,
    MaskPredictor,
    damaged,
    read_segmenter_description,
    segmenter_folder,
)
from lookalike.segment.unet import UNet, flips_of
from lookalike.storage.atomic import replacing_folder, write_bytes
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import write_json

EVIDENCE, PROBE = "evidence", "probe"


class Segmenter(MaskPredictor):
    def __init__(self, description: Description, unet: UNet, map_weights: dict[str, Tensor] | None = None) -> None:
        super().__init__(description)
        self.unet, self.map_weights = unet.eval(), map_weights or {}
        """The weights that made the proxy masks, under `EVIDENCE` and `PROBE`. The report needs them."""

    @torch.no_grad()
    @without_tf32()
    def _run(self, pixels: np.ndarray) -> np.ndarray:
        return self.over_flips(torch.from_numpy(pixels).to(self.unet.logit.weight.device)).cpu().numpy()

    def over_flips(self, pixels: Tensor) -> Tensor:
        """Return the probabilities, averaged over the flips of the images that the settings allow.

        They are (B, H, W) for one structure, and (B, K, H, W) for several.
        """
        flips = flips_of(self.description.views, self.description.settings.flips)[1:]
        logits = [
            self.unet(pixels),
            *(self.unet(pixels.flip(axes)).flip([axis + 1 for axis in axes]) for axes in flips),
        ]
        values, least = torch.stack(logits).sigmoid().mean(dim=0), self.description.record.least_peak
        if least > self.threshold:
            is_present = values.amax(dim=(1, 2, 3), keepdim=True) > least
            values = torch.where(is_present, values, values * (0.99 * self.threshold / least))
        return values.squeeze(1)


def save_segmenter(segmenter: Segmenter, folder: Path) -> None:
    description, encoder = segmenter.description.model_dump(mode="json"), segmenter.description.encoder
    if encoder:
        description["settings"]["encoder"] = encoder.name  # Store the name, and never a local path.
    tensors = segmenter.unet.state_dict() | segmenter.map_weights
    with replacing_folder(folder) as temporary:
        write_json(temporary / DESCRIPTION_FILE, "segmenter", description)
        write_bytes(temporary / WEIGHTS_FILE, save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}))


def open_segmenter(run: RunFolder, device: str | None) -> Segmenter:
    folder, runtime = segmenter_folder(run), choose_runtime(device)
    description, tensors = read_segmenter_description(folder), read_weights(folder / WEIGHTS_FILE)
    map_weights = {key: tensors.pop(key) for key in (EVIDENCE, PROBE) if key in tensors}
    try:
        assert description.views.image_size
        with seeded(0, "weights to replace"):
            unet = UNet(
                description.encoder,
                description.settings.width,
                description.views.image_size,
                outputs=len(description.structures) or 1,
            )
        unet.load_state_dict(tensors)
    except (AssertionError, LookalikeError, RuntimeError) as error:
        raise damaged(folder) from error
    return Segmenter(description, unet.to(runtime.device), map_weights)
