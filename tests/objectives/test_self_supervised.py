"""DiVA's other fourth tasks, against plain loops."""

import math

import numpy as np
import pytest
import torch
from helpers import planned, summary
from torch.nn.functional import normalize

import lookalike
from lookalike.networks.feature_cache import FeatureCache
from lookalike.networks.pixels import turned_by_quarters
from lookalike.networks.stages import Output
from lookalike.objectives import Batch
from lookalike.objectives.base import TrainingSet
from lookalike.objectives.self_supervised import DeepCluster, InstanceDiscrimination, RotNet

RNG = np.random.default_rng(0)
# Eight of ten images train, and their features lie in two tight clusters.
ROWS, IMAGES = torch.tensor([0, 1, 2, 3, 5, 6, 7, 9]), torch.tensor([1, 9, 5])
VECTORS = normalize(torch.tensor(RNG.normal(size=(11, 6))).float())
TRAINING = TrainingSet(ROWS, torch.eye(2).repeat_interleave(4, dim=0), [VECTORS[:8]])
BATCH = Batch(Output.of(VECTORS[8:], [6], VECTORS[8:], None), torch.zeros(3), IMAGES)


def mean_loss(candidates, right):
    terms = [[math.exp(z @ one / 0.2) for one in candidates] for z in VECTORS[8:]]
    return np.mean([-math.log(own[index] / sum(own)) for own, index in zip(terms, right, strict=True)])


def test_deepcluster_tells_the_clusters_of_the_features_by_their_centres():
    task = DeepCluster(0, 6, 10, 0.2)
    task.start_round(3, lambda: TRAINING, RNG)
    centres = [normalize(half.mean(dim=0), dim=0) for half in VECTORS[:8].split(4)]
    assert task(BATCH).item() == pytest.approx(mean_loss(centres, [0, 1, 1]), rel=1e-5)


def test_instance_discrimination_tells_an_images_entry_from_all_others_and_moves_it():
    task = InstanceDiscrimination(0, 6, 10, 0.2)
    task.start_round(0, lambda: TRAINING, RNG)
    assert task(BATCH).item() == pytest.approx(mean_loss(VECTORS[:8], [1, 7, 4]), rel=1e-5)
    task.after_step()
    torch.testing.assert_close(task.bank[IMAGES], normalize(VECTORS[[1, 7, 4]] + VECTORS[8:]))
    assert torch.equal(task.bank[0], VECTORS[0])


def test_a_turn_takes_the_middle_square():
    pixels = torch.tensor(RNG.integers(256, size=(4, 6, 10, 3), dtype=np.uint8))
    square, quarters = pixels[:, :, 2:8], np.arange(4)
    expected = torch.tensor(np.stack([np.rot90(square[count].numpy(), count) for count in quarters]))
    assert torch.equal(turned_by_quarters(square, quarters), expected)
    assert torch.equal(turned_by_quarters(pixels, quarters)[:, :, 0], expected[:, :, 0])


def test_rotnet_is_asked_for_the_turn_that_its_view_got(table, quick, tmp_path, monkeypatch):
    """Views that were not turned are blanked, so they show in the output."""
    turned, forward, drawn, asked = FeatureCache.turned, RotNet.forward, [], []

    def marked(self, rows, quarters, *more):
        drawn.append(quarters)
        return turned(self, rows, quarters, *more) * torch.tensor(quarters > 0)[:, None, None]

    def watched(self, batch):
        output, quarters = batch._turned
        blank = output.raw[quarters == 0]
        asked.append(quarters.numpy())
        assert blank.std(dim=0).max() < 1e-5 < batch.output.raw[quarters == 0].std(dim=0).max()
        return forward(self, batch)

    monkeypatch.setattr(FeatureCache, "turned", marked)
    monkeypatch.setattr(RotNet, "forward", watched)
    settings = {"objective.tasks": ["discriminative", "rotnet"], "backbone.token_share": 1}
    lookalike.train(table, tmp_path, method="diva", settings=settings, **quick | {"steps": 2})
    np.testing.assert_array_equal(asked, drawn)
    assert set(np.ravel(asked)) == {0, 1, 2, 3}


def test_rotnet_gets_no_vertical_flips(tiny_dinov2):
    asked = {"method": "diva", "backbone": {"name": str(tiny_dinov2)}}
    plans = (planned(asked | {"objective": {"tasks": [task]}}, summary()) for task in ("rotnet", "dance"))
    assert [plan.config.views.vertical_flip for plan in plans] == [False, True]
