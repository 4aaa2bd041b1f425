"""Pretrained networks, as lists of stages that can be cut and frozen."""
