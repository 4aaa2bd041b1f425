"""GoogLeNet and Inception with BatchNorm (Ioffe and Szegedy, 2015), which the papers use and timm lacks."""

from http.client import HTTPException
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import GoogLeNet, GoogLeNet_Weights

from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.networks.backbones.family import FAMILIES, BackboneFamily, Stages, read_weights

# GoogLeNet's weights expect pixels from -1 to 1. torchvision gets there by undoing ImageNet's normalisation.
GOOGLENET = Architecture(
    name="googlenet", family="googlenet", arguments={}, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), multiple=1
)
_GOOGLENET_STAGE_ENDS = ("maxpool1", "conv3", "inception3b", "inception4e", "inception5b")
_GOOGLENET_CHANNELS = [192, 480, 832, 1024]

# Inception-BN's weights come from Caffe, and expect pixels from 0 to 255 with their mean subtracted.
INCEPTION_BN = Architecture(
    name="inception-bn",
    family="inception-bn",
    arguments={},
    mean=(128 / 255, 117 / 255, 104 / 255),
    std=(1 / 255,) * 3,
    multiple=32,
)
_BN_WEIGHTS_FILE, _BN_FIRST_LAYER = "bn_inception-52deb4733.pth", "conv1_7x7_s2"
# Each block lists the channels of its 1×1 path, its 3×3 reduction, its 3×3 path, its double 3×3 reduction, its double
# 3×3 path and its pooled path.
# A block without a 1×1 path halves the feature map, and passes on its pooled input unchanged.
_BN_STAGES = (
    {"3a": (64, 64, 64, 64, 96, 32), "3b": (64, 64, 96, 64, 96, 64)},
    {
        "3c": (0, 128, 160, 64, 96, 0),
        "4a": (224, 64, 96, 96, 128, 128),
        "4b": (192, 96, 128, 96, 128, 128),
        "4c": (160, 128, 160, 128, 160, 128),
        "4d": (96, 128, 192, 160, 192, 128),
    },
    {"4e": (0, 128, 192, 192, 256, 0), "5a": (352, 192, 320, 160, 224, 128), "5b": (352, 192, 320, 192, 224, 128)},
)


def download_googlenet() -> Path:
    """Return the path of GoogLeNet's weights in PyTorch's cache, and download them first if they are not there."""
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
    """torchvision's GoogLeNet, without its auxiliary classifiers."""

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
            if name in _GOOGLENET_STAGE_ENDS:
                parts.append(nn.Sequential(*layers))
                layers = []
        return Stages(parts[0], list(parts[1:]), _GOOGLENET_CHANNELS, model.avgpool if own_pooling else nn.Identity())


def inception_bn_weights() -> Path:
    """Return the path at which the package pretrainedmodels keeps Inception-BN's weights, which no model hub has."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / _BN_WEIGHTS_FILE
    if not path.exists():
        raise LookalikeError(
            "Inception-BN's weights cannot be downloaded automatically, because no model hub has them. "
            f"Get the weights file of the package pretrainedmodels and save it as {path}, or pass --no-pretrained."
        )
    return path


@FAMILIES.register(INCEPTION_BN.family)
class InceptionBn(BackboneFamily):
    def build(
        self, architecture: Architecture, size: tuple[int, int], weights: Path | None, own_pooling: bool
    ) -> Stages:
        stem = nn.Sequential(_Convolution(_BN_FIRST_LAYER, 3, 64, 7, 2), _halving())
        first = nn.Sequential(_Convolution("conv2_3x3_reduce", 64, 64, 1), _Convolution("conv2_3x3", 64, 192, 3))
        stages, channels = [first], [192]
        for blocks in _BN_STAGES:
            stage, width = nn.Sequential(*([_halving()] if len(stages) == 1 else [])), channels[-1]
            for name, widths in blocks.items():
                stage.append(block := _Block(name, width, *widths))
                width = block.channels
            stages.append(stage)
            channels.append(width)
        if weights:
            _load_published_weights(nn.Sequential(stem, *stages), read_weights(weights))
        return Stages(stem, list(stages), channels, nn.AdaptiveAvgPool2d(1) if own_pooling else nn.Identity())


class _Convolution(nn.Module):
    """A convolution with BatchNorm and ReLU. `published_name` is the layer's name in the published weights."""

    def __init__(self, published_name: str, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.published_name = published_name
        self.conv, self.norm = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.BatchNorm2d(outputs)

    def forward(self, grid: Tensor) -> Tensor:
        return self.norm(self.conv(grid)).relu_()


class _Block(nn.Module):
    """An Inception block, whose parallel paths are concatenated. The numbers of channels are as in `_BN_STAGES`."""

    def __init__(
        self, name: str, inputs: int, ones: int, reduced: int, threes: int, narrow: int, doubles: int, pooled: int
    ) -> None:
        super().__init__()

        def conv(part: str, *shape: int) -> _Convolution:
            return _Convolution(f"inception_{name}_{part}", *shape)

        stride, pool = 1 if ones else 2, (nn.MaxPool2d if name == "5b" else nn.AvgPool2d)(3, 1, 1)
        paths = [
            *([conv("1x1", inputs, ones, 1)] if ones else []),
            nn.Sequential(conv("3x3_reduce", inputs, reduced, 1), conv("3x3", reduced, threes, 3, stride)),
            nn.Sequential(
                conv("double_3x3_reduce", inputs, narrow, 1),
                conv("double_3x3_1", narrow, doubles, 3),
                conv("double_3x3_2", doubles, doubles, 3, stride),
            ),
            nn.Sequential(pool, conv("pool_proj", inputs, pooled, 1)) if ones else _halving(),
        ]
        self.paths, self.channels = nn.ModuleList(paths), ones + threes + doubles + (pooled or inputs)

    def forward(self, grid: Tensor) -> Tensor:
        return torch.cat([path(grid) for path in self.paths], dim=1)


def _halving() -> nn.Module:
    return nn.MaxPool2d(3, 2, ceil_mode=True)


@torch.no_grad()
def _load_published_weights(model: nn.Module, published: dict[str, Tensor]) -> None:
    # Caffe orders the colour channels as blue, green, red.
    published[f"{_BN_FIRST_LAYER}.weight"] = published[f"{_BN_FIRST_LAYER}.weight"].flip(1)
    for layer in model.modules():
        if isinstance(layer, _Convolution):
            for part, name in ((layer.conv, layer.published_name), (layer.norm, f"{layer.published_name}_bn")):
                for key, tensor in part.state_dict().items():
                    if key != "num_batches_tracked":
                        tensor.copy_(published[f"{name}.{key}"].reshape(tensor.shape))
