"""Augmented views give no label away, and suit the data."""

import numpy as np
import pytest
import torch
from helpers import scene

import lookalike
from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.data.split_file import read_split
from lookalike.data.views import ViewSettings, suitable_flips
from lookalike.networks.feature_cache import FeatureCache
from lookalike.networks.pixels import DRAWS, jittered
from lookalike.training.fitting import equal_chances, views_by_class


@pytest.mark.parametrize("per_image", [0.25, 1, 4])
def test_every_class_has_the_same_chance_and_rare_ones_get_more_views(per_image):
    labels = np.repeat([0, 1, 2], [4700, 800, 80])
    rows, rates = BalancedSampler(np.arange(len(labels)), labels, BatchSettings()).draw_rates()
    views = views_by_class(rows, labels, rates, round(per_image * len(rows)))
    chances = equal_chances(rows, labels, views)
    means = [chances[labels == label].mean() for label in range(3)]
    assert means == pytest.approx([means[0]] * 3) and means[0] > 0.1
    assert chances.max() <= 1 and not chances[~np.isin(rows, views[:, 0])].any()
    assert np.bincount(labels[views[:, 0]]) / len(views) == pytest.approx(np.bincount(labels, rates), abs=0.01)
    assert len(np.unique(views, axis=0)) == len(views)
    assert views_by_class(rows, labels, rates, 2 * len(views))[: len(views)].tolist() == views.tolist()


def test_a_training_draws_them_so(table, quick, tmp_path, monkeypatch):
    drawn, read = [], FeatureCache._read
    monkeypatch.setattr(FeatureCache, "_read", lambda self, at: drawn.append(self._stored[at, :2]) or read(self, at))
    settings = {"budget.extra_views": 1, "budget.rounds": 1, "batch.class_power": 0}
    lookalike.train(table, tmp_path, method="single", settings=settings, **quick | {"steps": 60})
    labels, (rows, numbers) = read_split(tmp_path / "split.csv").labels(), np.concatenate(drawn[:60]).T
    shares = [(numbers[labels[rows] == label] > 0).mean() for label in np.unique(labels)]
    assert shares == pytest.approx([0.5] * 4, abs=0.06)


def test_live_views_pass_the_frozen_stages_at_every_step(table, quick, tmp_path, monkeypatch):
    seen, compute = [], FeatureCache._compute
    monkeypatch.setattr(FeatureCache, "_compute", lambda self, pixels: seen.append(pixels) or compute(self, pixels))
    settings = {"budget.live_views": True, "views.max_turn": 180, "views.colour_jitter": 0.1}
    lookalike.train(table, tmp_path, method="single", settings=settings, **quick | {"steps": 3})
    assert len(torch.cat(seen[-3:]).unique(dim=0)) == 3 * 64


def test_a_turn_is_rigid_whatever_the_shape():
    pixels = torch.tensor(np.array(scene(0, (60, 40))))[None]
    draws = torch.zeros(1, DRAWS).index_fill(1, torch.tensor(0), 0.5)
    turned = jittered(pixels, draws, ViewSettings(max_turn=180))
    assert (turned[0, :, 10:50].int() - pixels[0, :, 10:50].rot90()).abs().max() <= 1


def test_colours_change_and_grey_stays_grey():
    colour = torch.tensor(np.array(scene(0)))
    pixels = torch.stack([colour, colour[..., :1].expand(-1, -1, 3)])
    draws, settings = torch.linspace(-1, 1, DRAWS).expand(2, -1), ViewSettings(colour_jitter=0.2)
    changed = jittered(pixels, draws, settings)
    assert (changed != pixels).float().mean() > 0.5
    assert (changed[1] == changed[1, ..., :1]).all()
    assert torch.equal(jittered(pixels, 0 * draws, settings), pixels)


def test_images_with_a_right_way_up_are_not_turned_over():
    rng, groups = np.random.default_rng(0), np.arange(200)
    noise, slope = rng.normal(size=(200, 8, 8)), np.linspace(-1, 1, 8)
    assert suitable_flips(noise, groups) == (True, True)
    assert suitable_flips(noise + slope[:, None], groups) == (True, False)
    assert suitable_flips(noise + slope, groups) == (False, True)
    # A second picture of one lesion is no sign of an orientation.
    assert suitable_flips(noise.repeat(2, axis=0), groups.repeat(2)) == (True, True)
    assert suitable_flips(np.ones((50, 8, 8)), groups[:50]) == (True, True)
