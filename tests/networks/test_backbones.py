import numpy as np
import pytest
import timm
import torch
from helpers import network_for, planned
from transformers import Dinov2Config, Dinov2Model

import lookalike
from lookalike.networks.building import build_network, build_untrained


def networks(name, size, **backbone):
    plan = planned({"views": {"image_size": size}, "backbone": {"name": str(name), **backbone}})
    source, config = plan.find_backbone(), plan.config
    return build_network(plan.network, source.weights), build_untrained(source, config.backbone, config.views)


def pixels(height, width):
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, height, width, 3), dtype=np.uint8))


def normalised(batch):
    return ((batch / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(
        0, 3, 1, 2
    )


@pytest.mark.parametrize("swiglu", [False, True])
def test_dinov2_agrees_with_transformers(swiglu, tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
    reference = Dinov2Model(Dinov2Config(**shape, use_swiglu_ffn=swiglu)).eval()
    for parameter in reference.parameters():
        parameter.data.normal_(0, 0.2)
    reference.save_pretrained(tmp_path)
    model, untrained = networks(tmp_path, [42, 70], stage=0, neck=0)
    batch = pixels(42, 70)
    expected = reference(normalised(batch)).last_hidden_state
    torch.testing.assert_close(untrained(batch).raw, expected[:, 0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        model.trainable.features(model.frozen(batch)).positions, expected[:, 1:], atol=1e-4, rtol=1e-4
    )
    assert model.frozen.fingerprint() == untrained.frozen.fingerprint()


def test_a_timm_folder_is_cut_at_the_chosen_stage(tmp_path):
    reference = timm.create_model("resnet10t").eval()
    timm.models._hub.save_for_hf(reference, tmp_path, safe_serialization=True)
    model, untrained = networks(tmp_path, [64, 48], stage=3, frozen=1, neck=0)
    batch = pixels(64, 48)
    stages = reference.forward_intermediates(normalised(batch), intermediates_only=True)
    torch.testing.assert_close(model.trainable.features(model.frozen(batch)).grid, stages[3], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(untrained(batch).raw, stages[4].mean(dim=(2, 3)), atol=1e-4, rtol=1e-4)
    assert not any(parameter.requires_grad for parameter in model.frozen.parameters())


@pytest.mark.parametrize(
    "name",
    [
        "test_efficientnet",
        "test_convnext",
        "test_vit",
        "swin_tiny_patch4_window7_224",
        "mobilevit_xxs",
        "hrnet_w18_small",
        "googlenet",
        "inception-bn",
    ],
)
def test_other_families_give_a_feature_map(name):
    model, untrained = networks(name, [64, 64], pretrained=False, frozen=1)
    batch = pixels(64, 64)
    output = model(batch)
    assert output.raw.shape == (2, 128)
    assert min(output.attention.shape[2:]) > 1
    assert untrained(batch).raw.isfinite().all()


def test_inception_bn_has_the_published_size_and_says_where_its_weights_go(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    asked = {"recipe": "paper", "method": "diva", "backbone": {"name": "inception-bn", "pretrained": False}}
    network = network_for(asked)
    assert sum(one.numel() for one in network.trainable.backbone_parameters()) == 10_270_240
    assert network.trainable.features(network.frozen(pixels(224, 224))).grid.shape == (2, 1024, 7, 7)
    with pytest.raises(lookalike.LookalikeError, match=r"checkpoints/bn_inception.*--no-pretrained"):
        network_for(asked | {"backbone": {"name": "inception-bn"}})


def test_the_papers_resnet_gives_their_map():
    network = network_for({"recipe": "paper", "backbone": {"pretrained": False}})
    assert network.frozen.is_empty
    assert network.trainable.features(network.frozen(pixels(224, 224))).grid.shape == (2, 1024, 14, 14)
    norms = [m for m in network.trainable.train().modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert all(not norm.training and norm.weight.requires_grad for norm in norms)


def test_a_size_that_would_lose_its_edge_is_rounded_to_whole_patches(table, quick, tmp_path):
    lookalike.train(table, tmp_path, **quick | {"image_size": 45, "steps": 1})
    assert "image_size = [\n    42,\n    42," in (tmp_path / "config.toml").read_text()
