"""The maths between a network and a proxy mask, and the rival sources of maps."""

import copy
import itertools

import pytest
import timm
import torch
from torch import nn

from lookalike.data.views import ViewSettings
from lookalike.metrics.overlap import dice
from lookalike.networks.detectors import fit_detectors
from lookalike.papers.mask_baselines import Arl, AttentionResidual, Edam, GradCam
from lookalike.segment.maps import along_colours, along_features
from lookalike.segment.proxies import proxy_masks
from lookalike.segment.unet import augmented, resized, stretched


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("inside", "outside"), [(200, 60), (60, 200)], ids=["bright", "dark"])
def test_spreading_finds_the_edges_of_two_objects_off_centre(inside, outside):
    truth = torch.zeros(1, 96, 128, dtype=torch.bool)
    truth[:, 6:36, 10:38] = truth[:, 58:90, 90:122] = True
    pixels = torch.where(truth, inside, outside)[..., None] + 4 * torch.randn(1, 96, 128, 3)
    blurred = stretched(nn.functional.adaptive_avg_pool2d(truth.float(), (6, 8)))
    before, after = (resized(one, (96, 128)) > 0.5 for one in (blurred, along_colours(blurred, pixels)))
    assert dice(before.numpy(), truth.numpy()) < 0.75 and dice(after.numpy(), truth.numpy()) > 0.9


def test_a_map_spreads_to_positions_with_like_features():
    kinds = torch.tensor([0, 1, 1, 2, 2, 2, 0, 1, 0, 2, 1, 0])
    seed = torch.zeros(1, 3, 4)
    seed[0, 0, 0] = 1
    spread = along_features(seed, (torch.randn(3, 32)[kinds] + 0.1 * torch.randn(12, 32))[None])
    assert (spread.flatten() > 0.5).tolist() == (kinds == 0).tolist()


def test_a_flat_map_marks_nothing():
    assert not along_colours(torch.full((1, 3, 4), 0.7), 255 * torch.rand(1, 30, 40, 3)).any()


@pytest.mark.parametrize("has_decoy", [False, True])
def test_evidence_picks_the_positions_that_the_background_class_lacks(has_decoy):
    """The decoy is a wide region that only tends to come with the object, as a level of the head does."""
    torch.manual_seed(0)
    features, attention, places = torch.randn(120, 40, 16) + 5, torch.rand(120, 40), torch.randint(20, (60,))
    features[range(60), places, :4] += 3
    attention[range(60), places] += 1
    features[:80, 20:, 8:] += 3 * has_decoy
    evidence = fit_detectors(features.clone(), attention, torch.arange(120)[:, None] < 60)[0][:, 0]
    assert ((features[:60] @ evidence[:-1]).argmax(dim=1) == places).float().mean() > 0.9
    assert (features @ evidence[:-1] + evidence[-1]).mean() == pytest.approx(0, abs=1e-4)


def test_a_proxy_mask_fades_only_near_the_threshold():
    values = torch.tensor([0, 0.3, 0.35, 0.4, 0.5, 1])
    assert proxy_masks(values, 0.4, 0.1).tolist() == pytest.approx([0, 0, 0.25, 0.5, 1, 1], abs=1e-6)
    assert proxy_masks(values, 0.38, 0).tolist() == [0, 0, 0, 1, 1, 1]
    assert proxy_masks(values, 0.02, 0.1)[0] == 0


def test_a_target_moves_with_its_image():
    targets = resized(torch.rand(8, 3, 4), (30, 40))
    pixels, moved = augmented(
        150 * targets[..., None].expand(-1, -1, -1, 3), targets, torch.rand(8) + 0.5, 0.3, ViewSettings()
    )
    assert stretched(pixels[..., 1]) == pytest.approx(stretched(moved), abs=1e-4)
    assert (moved - targets).abs().mean() > 0.05


def test_grad_cam_of_a_pooled_classifier_is_its_class_activation_map():
    baseline, features, labels = GradCam(nn.Identity(), 6, 3), torch.randn(2, 6, 4, 5), torch.tensor([2, 0])
    expected = torch.einsum("bc,bchw->bhw", baseline.logits.weight.detach()[labels], features).relu() / 20
    assert baseline.maps(features, labels) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["resnet10t", "resnet14t"])
def test_an_arl_block_is_its_equation(name):
    block = timm.create_model(name, zero_init_last=False).layer2[0].eval()
    inputs, arl = torch.randn(2, block.conv1.in_channels, 6, 4), AttentionResidual(block).requires_grad_(False)
    assert arl.alpha == pytest.approx(0.001)
    arl.alpha.zero_()
    assert torch.allclose(arl(inputs), block(inputs), atol=1e-6)
    arl.alpha.fill_(2)
    shortcut, residual, found = block.downsample(inputs), arl.residual(inputs), arl(inputs)
    for image, channel in itertools.product(range(2), range(3)):
        x, f = shortcut[image, channel], residual[image, channel]
        assert torch.allclose(found[image, channel], (x + f + 2 * f.exp() / f.exp().sum() * x).relu(), atol=1e-5)


def test_arl_learns_an_alpha_in_each_of_the_sixteen_blocks():
    with torch.device("meta"):
        baseline = Arl(timm.create_model("resnet50"), 2048, 2)
    assert sum(name.endswith("alpha") for name, _ in baseline.named_parameters()) == 16


@torch.no_grad()
def test_edam_attends_within_a_pair_and_with_a_transformer_for_each_class():
    edam, features = Edam(nn.Identity(), 8, 3).eval(), torch.randn(4, 8, 3, 2)
    raw, logits = edam.masks(features), edam.logits(features)
    expected = raw[:, 1].abs() / raw.square().sum(dim=1).sqrt()
    assert edam.maps(features, torch.ones(4, dtype=torch.long)) == pytest.approx(expected, abs=1e-6)
    changed = features.clone()
    changed[1] *= -3
    assert ((edam.logits(changed) - logits).abs().amax(dim=1) > 1e-5).tolist() == [True, True, False, False]
    other = copy.deepcopy(edam)
    other.transformers[2].linear2.bias.add_(1)
    assert ((other.logits(features) - logits).abs().amax(dim=0) > 1e-5).tolist() == [False, False, True]
