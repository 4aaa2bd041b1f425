"""The alternative that other benchmarks compare with: what a user could write in ten lines.

It embeds each image as the class token of DINOv2-S from transformers, to be compared by cosine.
"""

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

NAME = "facebook/dinov2-small"


@torch.inference_mode()
def embed(paths, size):
    """`size` is a height and a width."""
    model, shape = AutoModel.from_pretrained(NAME).eval(), dict(zip(("height", "width"), size, strict=True))
    processor, tokens = AutoImageProcessor.from_pretrained(NAME, size=shape, do_center_crop=False), []
    for start in range(0, len(paths), 32):
        images = [Image.open(path).convert("RGB") for path in paths[start : start + 32]]
        tokens.append(model(**processor(images, return_tensors="pt")).pooler_output.numpy())
    return np.concatenate(tokens)
