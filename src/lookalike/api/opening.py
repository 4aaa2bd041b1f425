"""Models that need no training: a stored one, or a backbone as it is."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from lookalike.api.arguments import AnyPath
from lookalike.api.model import Model
from lookalike.data.views import ViewSettings, round_size
from lookalike.models.backbones.building import BackboneSettings
from lookalike.models.backbones.own_module import remember
from lookalike.models.backbones.sources import DEFAULT_BACKBONE, locate
from lookalike.models.building import build_fallback
from lookalike.models.devices import choose_runtime
from lookalike.models.encoder import Encoder
from lookalike.models.saving import open_encoder
from lookalike.settings import parse_settings, updated
from lookalike.storage.run_folder import RunFolder


def load(path: AnyPath, *, device: str | None = None, backbone: nn.Module | None = None) -> Model:
    """Open a trained model. This makes no connection.

    Args:
        path: A run, or its `model/` folder alone, which has no gallery to search.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        backbone: If the model was trained on a module of your own, one like it. Its weights do not matter.

    Returns:
        The model, on that device.
    """
    if backbone is not None:
        remember(backbone, for_its_class=True)
    return Model(open_encoder(path, device), RunFolder(Path(path).expanduser().absolute()))


def from_backbone(
    backbone: AnyPath | nn.Module | None = None,
    *,
    image_size: int | Sequence[int] | str = 224,
    window: Sequence[float] | str | None = None,
    device: str | None = None,
) -> Model:
    """A pretrained backbone as it is, with no training and no run. It embeds, explains and clusters.

    The embedding is its class token, or else the mean of its last features. To search, use `run` without labels.

    Args:
        backbone: As in `train`; by default DINOv2-S.
        image_size: What the network sees: `224`, or height and width as `(168, 224)` or `"168x224"`.
        window: The centre and width of the values to show, such as `(40, 400)`, for DICOM and deep grey images.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.

    Returns:
        The model, on that device.
    """
    name = remember(backbone) if isinstance(backbone, nn.Module) else str(backbone or DEFAULT_BACKBONE)
    views, runtime = parse_settings(ViewSettings, {"image_size": image_size, "window": window}), choose_runtime(device)
    source = locate(name, pretrained=True)
    if views.image_size and source.architecture.cuts_patches:
        views = updated(views, image_size=round_size(views.image_size, source.architecture.multiple))
    network = build_fallback(source, BackboneSettings(name=name), views, [])
    return Model(Encoder(network.to(runtime.device)), None)
