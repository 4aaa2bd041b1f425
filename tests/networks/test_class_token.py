import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from timm.layers import RmsNorm
from timm.models.vision_transformer import Block, ParallelScalingBlock, ParallelThingsBlock
from torch import nn

import lookalike
from lookalike.networks.backbones.timm_models import block_stages, set_fused_attention
from lookalike.networks.positions import patches_in_class_token


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "as on a CPU with bfloat16"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, RmsNorm])
@pytest.mark.parametrize(
    "kind", [Block, ParallelThingsBlock, ParallelScalingBlock, partial(ParallelScalingBlock, fuse_out_proj=True)]
)
@torch.no_grad()
def test_the_patches_give_all_of_a_class_token_that_brings_nothing(kind, norm, is_fused):
    torch.manual_seed(0)
    layers = nn.Sequential(kind(16, 2, init_values=1.0, norm_layer=norm, qk_norm=True), norm(16)).eval()
    set_fused_attention(layers, is_fused)
    for name, parameter in layers.named_parameters():
        # The query's own bias stays, so that the attention is not even.
        parameter.normal_(0, 0.5).mul_("bias" not in name or "q_norm" in name)
    tokens = torch.randn(2, 7, 16)
    tokens[:, 0] = 0
    parts = patches_in_class_token(SimpleNamespace(layers=layers), tokens, 6)
    assert {module.fused_attn for module in layers.modules() if hasattr(module, "fused_attn")} == {is_fused}
    torch.testing.assert_close(parts.sum(dim=1), layers(tokens)[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "vit_small_patch16_rope_224", "beit_base_patch16_224"])
@torch.no_grad()
def test_so_they_do_in_blocks_that_are_handed_positions(name):
    torch.manual_seed(0)
    model = timm.create_model(name, embed_dim=16, depth=1, num_heads=2, img_size=48, num_classes=0)
    stages = block_stages(model, (48, 48), own_pooling=False)
    layers, count = nn.Sequential(*stages.stages, stages.finish), stages.tokens.prefix + 9
    for key, parameter in layers.named_parameters():
        parameter.normal_(0, 0.5).mul_(not key.endswith("bias"))
    tokens = torch.randn(2, count, 16)
    tokens[:, : stages.tokens.prefix] = 0
    parts = patches_in_class_token(SimpleNamespace(layers=layers), tokens, 9)
    torch.testing.assert_close(parts.sum(dim=1), layers(tokens)[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vit_small_patch16_18x2_224", "vit_base_patch16_xp_224"])
def test_parallel_blocks_train_and_explain(name, table, pictures, tmp_path):
    shape = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 32}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "model_args": shape}))
    options = {"backbone": str(tmp_path), "pretrained": False, "image_size": 32, "steps": 2, "dim": 16}
    model = lookalike.train(table, tmp_path / "run", settings={"backbone.class_token": True}, **options)
    assert model.explain(*pictures[:2]).similarity == pytest.approx(np.dot(*model.embed(pictures[:2])), abs=1e-4)
