"""Segmentation learned from class labels: attention maps become proxy masks, on which a U-Net is trained."""
