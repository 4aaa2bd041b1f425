"""Each family of backbones against its own library, on tiny random weights."""

import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import planned
from torch import nn

import lookalike
from lookalike import parts
from lookalike.networks.backbones import own_module
from lookalike.networks.building import build_network, build_untrained
from lookalike.networks.encoder import TorchEncoder

MEAN, STD = [0.3, 0.5, 0.6], [0.2, 0.3, 0.4]
WIDE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
TOWER = WIDE | {"intermediate_size": 27}
TEXT = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
TEXT |= {"bos_token_id": 0, "eos_token_id": 2}
PYRAMID = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 2, 1, 1]}
# The class that is saved, its settings, and where the backbone lies in it.
PUBLISHED = {
    "registers": ("Dinov2WithRegistersModel", WIDE | {"num_register_tokens": 2}, ""),
    "dinov3": ("DINOv3ViTModel", TOWER | {"num_register_tokens": 2}, ""),
    "gated dinov3": ("DINOv3ViTModel", TOWER | {"use_gated_mlp": True, "hidden_act": "silu"}, ""),
    "vit": ("ViTForImageClassification", TOWER, "vit"),
    "clip": ("CLIPModel", {"vision_config": TOWER, "text_config": TEXT}, "vision_model"),
    "clip tower": ("CLIPVisionModel", TOWER, ""),
    "siglip": ("SiglipModel", {"vision_config": TOWER, "text_config": TEXT}, "vision_model"),
    "resnet": ("ResNetForImageClassification", PYRAMID, "resnet"),
    "basic resnet": ("ResNetModel", PYRAMID | {"layer_type": "basic"}, ""),
    "convnext": ("ConvNextForImageClassification", PYRAMID, "convnext"),
    "swin": (
        "SwinForImageClassification",
        {"embed_dim": 8, "depths": [2, 2, 1], "num_heads": [1, 2, 2], "window_size": 2},
        "swin",
    ),
}
SMALL = {"embed_dim": 32, "depth": 3, "num_heads": 2}
TIMM = [
    "vit_small_patch16_dinov3",
    "eva02_tiny_patch14_224",
    "vit_small_patch16_rope_mixed_224",
    "deit_tiny_distilled_patch16_224",
    "beit_base_patch16_224",
]


def shaken(model):
    """Fresh weights would hide a swapped norm or a lost bias."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "running_var" in name else tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()


def published(name, folder):
    kind, settings, place = PUBLISHED[name]
    kind = getattr(transformers, kind)
    whole = shaken(kind(kind.config_class(**settings)))
    whole.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return whole.get_submodule(place)


def from_timm(name, folder):
    model = shaken(timm.create_model(name, num_classes=0, **SMALL))
    timm.models._hub.save_for_hf(model, folder, model_args=SMALL, safe_serialization=True)
    return model


def outputs(folder, size):
    """The pixels as the library takes them; the last map (B, N, C), in part frozen; and the pooled vector."""
    plan = planned(
        {"views": {"image_size": size}, "backbone": {"name": str(folder), "stage": 0, "frozen": 2, "neck": 0}}
    )
    source, config = plan.find_backbone(), plan.config
    model, untrained = (
        build_network(plan.network, source.weights),
        build_untrained(source, config.backbone, config.views),
    )
    assert model.trainable.backbone_parameters() and model.frozen.fingerprint() == untrained.frozen.fingerprint()
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8))
    mean, std = torch.tensor(source.architecture.mean), torch.tensor(source.architecture.std)
    inputs = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
    return inputs, model.trainable.features(model.frozen(pixels)).positions, untrained(pixels).raw, source


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_agrees_with_transformers(name, tmp_path):
    reference = published(name, tmp_path)
    inputs, positions, pooled, source = outputs(tmp_path, [32, 64])
    assert (list(source.architecture.mean), list(source.architecture.std)) == (MEAN, STD)
    family = source.architecture.family
    expected = reference(inputs, **{"interpolate_pos_encoding": True} if family in ("vit", "clip", "siglip") else {})
    last = expected.last_hidden_state
    whole = last[:, 0] if family == "vit" else expected.pooler_output.flatten(1)
    torch.testing.assert_close(pooled, whole, atol=1e-4, rtol=1e-4)
    if family == "clip":  # transformers normalises only the class token.
        last = reference.post_layernorm(last)
    if family == "swin":  # Its last norm belongs to the pooling here, since it fits no earlier stage.
        positions = reference.layernorm(positions)
    last = last.flatten(2).transpose(1, 2) if last.ndim == 4 else last[:, -positions.shape[1] :]
    torch.testing.assert_close(positions, last, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", TIMM)
def test_it_agrees_with_timm(name, tmp_path):
    reference = from_timm(name, tmp_path)
    inputs, positions, pooled, _ = outputs(tmp_path, [224, 224])
    torch.testing.assert_close(pooled, reference(inputs), atol=1e-4, rtol=1e-4)
    last = getattr(reference, "fc_norm", nn.Identity())(reference.forward_features(inputs))
    torch.testing.assert_close(positions, last[:, reference.num_prefix_tokens :], atol=1e-4, rtol=1e-4)


def test_an_old_config_still_freezes_eva_whole(tmp_path):
    from_timm("eva02_tiny_patch14_224", tmp_path)
    backbone = {"by_blocks": False, "name": str(tmp_path), "stage": 2, "frozen": 2}
    plan = planned({"views": {"image_size": 28}, "backbone": backbone})
    assert not build_network(plan.network, plan.find_backbone().weights).trainable.backbone_parameters()


@pytest.mark.parametrize("name", ["dinov3", "siglip", "convnext", "swin", "vit_small_patch16_rope_mixed_224"])
def test_it_trains_explains_exports_and_loads_alone(name, table, pictures, tmp_path, command):
    (published if name in PUBLISHED else from_timm)(name, tmp_path / "weights")
    options = {"backbone": tmp_path / "weights", "image_size": "48x80", "steps": 2, "dim": 16}
    lookalike.train(table, tmp_path / "run", settings={"fall_back": False}, **options)
    shutil.rmtree(tmp_path / "weights")
    model = lookalike.load(tmp_path / "run/model")
    first, second = model.embed(pictures[:2])
    assert model.explain(*pictures[:2]).map_a.sum() == pytest.approx(first @ second, abs=1e-4)
    assert command("export", tmp_path / "run", "-o", tmp_path / "model.onnx").code == 0


@pytest.mark.parametrize("name", TIMM)
def test_it_explains_untrained(name, pictures, tmp_path):
    from_timm(name, tmp_path)
    model = lookalike.from_backbone(tmp_path, image_size=112)
    why = model.explain(*pictures[:2])
    assert why.map_a.sum() + why.whole_a == pytest.approx(np.dot(*model.embed(pictures[:2])), abs=1e-4)
    assert np.abs(why.map_a).sum() > 1e-3


def test_a_transformer_takes_any_size_though_its_file_calls_it_free(tmp_path):
    """As UNI's does."""
    from_timm("vit_small_patch16_224", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"]["fixed_input_size"] = False
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert outputs(tmp_path, [32, 48])[1].shape == (2, 6, 32)


def test_the_mean_features_of_swin_are_those_of_its_channels(tmp_path):
    shape = {"embed_dim": 8, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1]}
    config = {"architecture": "swin_tiny_patch4_window7_224", "model_args": shape}
    (tmp_path / "config.json").write_text(json.dumps(config))
    backbone = {"name": str(tmp_path), "pretrained": False, "stage": 4, "frozen": 3}
    encoder = TorchEncoder(build_network(planned({"views": {"image_size": 224}, "backbone": backbone}).network, None))
    assert encoder.encode_all([]).appearances.shape == (0, 32)


def test_a_variant_that_would_be_misread_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "resnet", "downsample_in_bottleneck": True}))
    with pytest.raises(lookalike.LookalikeError, match="downsample_in_bottleneck"):
        planned({"backbone": {"name": str(tmp_path), "pretrained": False}})


def small_network():
    return nn.Sequential(*(layer for width in (3, 8, 8, 8) for layer in (nn.Conv2d(width, 8, 3, 2), nn.ReLU())))


def test_a_module_of_ones_own_is_left_as_it_was_and_is_needed_again(table, pictures, tmp_path, monkeypatch):
    module = small_network()
    before = {key: value.clone() for key, value in module.state_dict().items()}
    model = lookalike.train(table, tmp_path, backbone=module, image_size=64, steps=4, method="single")
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert "stage = 3\nfrozen = 2" in (tmp_path / "config.toml").read_text()
    lookalike.from_backbone(nn.Sequential(*(nn.Tanh() if type(one) is nn.ReLU else one for one in module)))
    np.testing.assert_array_equal(lookalike.load(tmp_path).embed(pictures[0]), model.embed(pictures[0]))
    monkeypatch.setattr(own_module, "_GIVEN", {})
    with pytest.raises(lookalike.LookalikeError, match="backbone="):
        lookalike.load(tmp_path)
    np.testing.assert_array_equal(
        lookalike.load(tmp_path, backbone=small_network()).embed(pictures[0]), model.embed(pictures[0])
    )
    with pytest.raises(lookalike.LookalikeError, match="Flatten"):
        lookalike.train(table, tmp_path / "flat", backbone=module.append(nn.Flatten()), steps=1)


def test_a_stored_name_calls_nothing_but_a_modules_class(monkeypatch):
    called = []
    monkeypatch.setattr(sys.modules[__name__], "trap", lambda: called.append(1), raising=False)
    with pytest.raises(lookalike.LookalikeError, match="your own module"):
        planned({"backbone": {"name": f"{__name__}:trap"}})
    assert not called


def test_a_family_of_ones_own(tmp_path):
    @parts.register_backbone("narrow")
    class Narrow(parts.BackboneFamily):
        model_types = ("narrow",)

        def build(self, architecture, size, weights, own_pooling):
            width = architecture.arguments["width"]
            finish = nn.AdaptiveAvgPool2d(1) if own_pooling else nn.Identity()
            return parts.Stages(nn.Identity(), [nn.Conv2d(3, width, 8, 8)], [width], finish)

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "narrow", "width": 5}))
    plan = planned({"views": {"image_size": 32}, "backbone": {"name": str(tmp_path), "pretrained": False, "neck": 0}})
    assert build_network(plan.network, None)(torch.zeros(1, 32, 32, 3, dtype=torch.uint8)).feature.shape == (1, 5)
