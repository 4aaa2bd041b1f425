"""Every method and ablation learns classes that its backbone hides behind far larger differences."""

import tomllib

import numpy as np
import pytest
from helpers import ROOT, history
from PIL import Image
from torch import nn

import lookalike
from lookalike.config.recipes import METHODS
from lookalike.networks.devices import seeded
from lookalike.settings import flatten

CASES = {method: {"method": method} for method in METHODS}
for name in ("heads", "diva-ablations"):
    rows = tomllib.loads((ROOT / f"benchmarks/{name}.toml").read_text(encoding="utf-8"))
    CASES |= {f"{name}: {row}": flatten(own) for row, own in rows.items() if own not in CASES.values()}
CASES["adsl, margin loss"] = {"method": "adsl", "objective.loss.name": "margin"}
CASES["a-grouping, contrastive loss"] = {"method": "a-grouping", "objective.loss.name": "contrastive"}
CASES["a-grouping, binomial loss"] = {"method": "a-grouping", "objective.loss.name": "binomial", "budget.steps": 400}
SMALL = {"backbone.neck": 32, "batch.classes": 8, "optimiser.rate": 0.01, "optimiser.backbone_rate": 0.01}
SMALL |= {"budget.steps": 130, "budget.rounds": 2, "budget.extra_views": 1, "fall_back": False}
LEARNED = 0.8
"""MAP@R on validation."""


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """The class is a small step in green. Red and blue vary widely, and mean nothing."""
    folder, rng = tmp_path_factory.mktemp("tinted"), np.random.default_rng(0)
    for number in range(160):
        split, label = ("val", "test", "train", "train", "train")[number % 5], number % 4
        colour = rng.uniform(40, 215), 90 + 20 * label, rng.uniform(40, 215)
        (own := folder / split / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.normal(colour, 12, (16, 16, 3)).clip(0, 255).astype(np.uint8)).save(own / f"{number}.png")
    return folder


def learned(data, out, settings):
    with seeded(0, "test"):
        backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU())
    lookalike.train(data, out, backbone=backbone, image_size=16, stage=0, frozen=1, dim=64, settings=SMALL | settings)
    return history(out)[-1]["metrics"]["map_at_r"]


@pytest.mark.parametrize("case", CASES)
def test_it_learns(case, tinted, tmp_path):
    assert learned(tinted, tmp_path, CASES[case]) > LEARNED


def test_a_grouping_with_one_group_learns_about_as_well_as_single(tinted, tmp_path):
    # The training is short, because after a long one both would be perfect.
    settings = {"embedding.subspaces": 1, "budget.steps": 40}
    single, grouping = (learned(tinted, tmp_path / m, settings | {"method": m}) for m in ("single", "a-grouping"))
    assert single > LEARNED / 2
    assert grouping == pytest.approx(single, abs=0.1)


def test_neither_the_backbone_nor_a_collapsed_embedding_would_pass(tinted, tmp_path):
    assert learned(tinted, tmp_path / "begun", {"method": "single", "budget.steps": 2}) < LEARNED / 2
    # The decorrelation then has its full weight on these subspaces of 16 dimensions, which is far too much.
    unscaled = {"objective.decorrelation_dim": 16, "objective.dance_weights": "sum-to-1"}
    assert learned(tinted, tmp_path / "collapsed", CASES["diva-ablations: triplet loss"] | unscaled) < LEARNED / 2
