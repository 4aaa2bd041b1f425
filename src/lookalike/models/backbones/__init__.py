"""Pretrained networks, as lists of stages that can be cut and frozen."""

from lookalike.models.backbones import dinov2, dinov3, googlenet, inception_bn, own_module, pyramids, timm_models, vits
from lookalike.models.backbones.family import FAMILIES, BackboneFamily

__all__ = [
    "FAMILIES",
    "BackboneFamily",
    "dinov2",
    "dinov3",
    "googlenet",
    "inception_bn",
    "own_module",
    "pyramids",
    "timm_models",
    "vits",
]
