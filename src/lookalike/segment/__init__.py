"""Masks from class labels: maps, proxy masks, and a U-Net that learns from those."""
