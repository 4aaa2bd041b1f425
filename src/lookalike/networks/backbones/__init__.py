"""Pretrained networks as lists of stages that can be cut and frozen. Importing a family's module registers it."""

from lookalike.networks.backbones import inception, own_module, pyramids, timm_models, transformers  # noqa: F401
from lookalike.networks.backbones.family import FAMILIES, BackboneFamily

__all__ = ["FAMILIES", "BackboneFamily"]
