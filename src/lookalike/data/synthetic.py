"""A small generated data set with groups and masks, for the demo."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from lookalike.storage.atomic import atomic_path
from lookalike.storage.spreadsheet import write_csv

# The classes differ in size, as in clinical data. Only a spot's texture shows its class, not its colour, size or place.
_CLASS_SHARES = {"plain": 0.4, "striped": 0.25, "dotted": 0.2, "ringed": 0.15}
_HEIGHT, _WIDTH = 72, 96


def generate(folder: Path, cases: int = 400, seed: int = 0) -> Path:
    """Write two images with masks for each synthetic case, unless `folder` exists. Return the path of their table."""
    if not folder.exists():
        with atomic_path(folder) as temporary:
            _write_cases(temporary, cases, np.random.default_rng(seed))
    return folder / "cases.csv"


def _write_cases(folder: Path, cases: int, rng: np.random.Generator) -> None:
    (folder / "images").mkdir(parents=True)
    (folder / "masks").mkdir()
    labels = [label for label, share in _CLASS_SHARES.items() for _ in range(round(share * cases))]
    rows = []
    for case, label in enumerate(labels):
        skin = rng.uniform([190, 140, 120], [240, 190, 170])
        spot = rng.uniform([70, 40, 30], [170, 110, 110])
        radius, period, contrast = rng.uniform(14, 24), rng.uniform(7, 12), rng.uniform(4, 40)
        for shot in "ab":
            name = f"case{case:03d}{shot}"
            mask, texture = _spot(label, radius, period, rng)
            cover = gaussian_filter(mask.astype(float), 1)[..., None]
            pixels = (1 - cover) * skin + cover * (spot + contrast * texture[..., None])
            pixels += 60 * gaussian_filter(rng.normal(size=mask.shape), 3)[..., None] + rng.normal(0, 5, pixels.shape)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "images" / f"{name}.png")
            Image.fromarray(mask.astype(np.uint8) * 255).save(folder / "masks" / f"{name}_mask.png")
            rows.append({"path": f"images/{name}.png", "label": label, "group": f"case{case:03d}"})
    write_csv(folder / "cases.csv", rows)


def _spot(label: str, radius: float, period: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of a spot at a random place and angle, and its class's texture with values from -1 to 1."""
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    centre = complex(rng.uniform(radius, _WIDTH - radius), rng.uniform(radius, _HEIGHT - radius))
    offset = (x + 1j * y - centre) * np.exp(2j * np.pi * rng.random())
    mask = np.abs(offset) < radius * (1 + 0.12 * np.sin(3 * np.angle(offset)) + 0.06 * np.sin(5 * np.angle(offset)))
    phase = 2 * np.pi * offset / period
    textures = {
        "plain": np.zeros(mask.shape),
        "striped": np.sin(phase.real),
        "dotted": 2.0 * (np.sin(phase.real) + np.sin(phase.imag) > 1) - 1,
        "ringed": np.sin(np.abs(phase)),
    }
    return mask, textures[label]
