"""SAM 2.1, which turns a box or a few clicks into a mask. It needs the extra `sam`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from lookalike.data.views import Box
from lookalike.errors import LookalikeError, Message
from lookalike.segment.prediction import whole_frames

if TYPE_CHECKING:
    from torch import Tensor

SAM_VARIABLE, DEFAULT_SAM = "LOOKALIKE_SAM", "facebook/sam2.1-hiera-tiny"
SIDE = 512
"""SAM was published for 1,024 pixels. At half of that it is five times as fast."""
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STRIDES = 4, 8, 16

Click = tuple[float, float, bool]
"""A point as fractions of the image's width and height, and whether it lies inside the object."""
Embedding = list["Tensor"]


@dataclass(frozen=True)
class Prompt:
    """What the user has said about one object. Places are fractions of the image."""

    box: Box | None = None
    clicks: Sequence[Click] = ()


def sam_is_installed() -> bool:
    return bool(find_spec("transformers") and find_spec("torch"))


def require_sam() -> None:
    if not sam_is_installed():
        raise LookalikeError(
            Message('Outlining by a box or a click needs SAM. In lookalike\'s folder, run: pip install ".[sam]"')
        )


class Sam:
    """The model that the variable `LOOKALIKE_SAM` names, as a folder or on the hub, or else the smallest SAM 2.1."""

    def __init__(self, device: str | None) -> None:
        require_sam()
        import transformers

        from lookalike.networks.backbones.family import read_weights
        from lookalike.networks.devices import choose_runtime, seeded

        name, self._runtime = os.environ.get(SAM_VARIABLE) or DEFAULT_SAM, choose_runtime(device)
        config_file, weights_file = _files_of(name)
        try:
            published = json.loads(config_file.read_bytes())
            parts = {key: published[key] for key in ("vision_config", "prompt_encoder_config", "mask_decoder_config")}
            parts["prompt_encoder_config"]["image_size"] = SIDE
            parts["vision_config"]["backbone_feature_sizes"] = [[SIDE // stride] * 2 for stride in _STRIDES]
            with seeded(0, "weights to replace"):
                self._model: Any = transformers.Sam2Model(transformers.Sam2Config(**parts))
            weights = read_weights(weights_file)  # The file also holds the parts that follow objects through a video.
            self._model.load_state_dict({key: weights[key] for key in self._model.state_dict()})
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise LookalikeError(f"{name} is no SAM 2 in the format of transformers. Check {SAM_VARIABLE}.") from error
        self._model.to(self._runtime.device).eval()

    def embed(self, image: Image.Image) -> Embedding:
        """Do the slow part of the work, which any number of prompts on this image can share."""
        import torch

        pixels = ((whole_frames([image], (SIDE, SIDE)) / 255 - _MEAN) / _DEVIATION).astype(np.float32)
        with torch.no_grad(), self._runtime.autocast():
            levels = self._model.get_image_embeddings(self._runtime.send(pixels).permute(0, 3, 1, 2))
        return [level.float() for level in levels]

    def outline(self, embedding: Embedding, prompt: Prompt) -> np.ndarray:
        """Return the logits (h, w) of the object's mask."""
        import torch

        send, inputs = self._runtime.send, {}
        if prompt.box:
            inputs["input_boxes"] = send(SIDE * np.array([[prompt.box]], np.float32))
        if prompt.clicks:
            inputs["input_points"] = send(SIDE * np.array([[[click[:2] for click in prompt.clicks]]], np.float32))
            inputs["input_labels"] = send(np.array([[[click[2] for click in prompt.clicks]]], np.int64))
        # One click may mean a part or the whole, so SAM makes three masks, and the most confident is taken.
        is_ambiguous = not prompt.box and len(prompt.clicks) == 1
        with torch.no_grad(), self._runtime.exact().autocast():
            output = self._model(image_embeddings=embedding, multimask_output=is_ambiguous, **inputs)
        return np.asarray(output.pred_masks[0, 0, output.iou_scores[0, 0].argmax()].cpu())


def _files_of(name: str) -> tuple[Path, Path]:
    from lookalike.networks.backbones.hub import hub_file

    folder, advice = (
        Path(name).expanduser(),
        f"Set {SAM_VARIABLE} to a folder with SAM's config.json and model.safetensors.",
    )
    is_local = folder.is_dir() or folder.is_absolute() or name.startswith(".")
    try:
        config, weights = (
            folder / file if is_local else hub_file(name, (file,)) for file in ("config.json", "model.safetensors")
        )
    except LookalikeError as error:
        raise LookalikeError(
            f"{str(error).split('. ')[0].replace('the backbone ', '').rstrip('.')}. {advice}"
        ) from error
    if not (config and weights and config.is_file() and weights.is_file()):
        raise LookalikeError(f"{name} does not hold SAM's files. {advice}")
    return config, weights
