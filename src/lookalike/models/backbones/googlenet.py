"""torchvision's GoogLeNet, which timm lacks."""

from http.client import HTTPException
from pathlib import Path

import torch
from torch import nn
from torchvision.models import GoogLeNet, GoogLeNet_Weights

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.models.backbones.family import FAMILIES, BackboneFamily
from lookalike.models.backbones.stages import Stages
from lookalike.models.backbones.weights import read_weights

# The weights expect pixels from -1 to 1, which torchvision reaches by undoing the ImageNet statistics.
ARCHITECTURE = Architecture(
    name="googlenet", family="googlenet", arguments={}, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), multiple=1
)
_LAST_LAYERS = ("maxpool1", "conv3", "inception3b", "inception4e", "inception5b")
_CHANNELS = [192, 480, 832, 1024]


def download() -> Path:
    url = GoogLeNet_Weights.IMAGENET1K_V1.url
    path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
        except (HTTPException, OSError, RuntimeError) as error:
            raise LookalikeError(
                f"Cannot download GoogLeNet's weights. Try again, save {url} as {path}, or pass --no-pretrained."
            ) from error
    return path


@FAMILIES.register("googlenet")
class Googlenet(BackboneFamily):
    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        model = GoogLeNet(aux_logits=False, init_weights=weights is None)
        if weights:
            state = read_weights(weights)
            model.load_state_dict({key: value for key, value in state.items() if not key.startswith("aux")})
        parts, layers = [], []
        for name, layer in model.named_children():
            layers.append(layer)
            if name in _LAST_LAYERS:
                parts.append(nn.Sequential(*layers))
                layers = []
        return Stages(parts[0], list(parts[1:]), _CHANNELS, model.avgpool if own_pooling else nn.Identity())
