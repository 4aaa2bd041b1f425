import pytest
from helpers import network_for
from torch import nn

from lookalike.config.settings import OptimiserSettings
from lookalike.training.optimiser import metric_learning_optimiser


class NoParameters(nn.Module):
    def parameter_groups(self):
        return []


def test_rates_fall_with_depth_and_only_matrices_decay(tiny_dinov2):
    backbone = {"name": str(tiny_dinov2), "stage": 3, "frozen": 0}
    trainable = network_for({"views": {"image_size": 28}, "backbone": backbone}).trainable
    settings = OptimiserSettings(rate=1, backbone_rate=0.1, layer_decay=0.5, decay_norms_and_biases=False)
    groups = metric_learning_optimiser(settings, trainable, NoParameters()).param_groups
    group_of = {parameter: group for group in groups for parameter in group["params"]}
    rates = [{group_of[one]["lr"] for one in layer.parameters()} for layer in trainable.branches[0].layers]
    assert [rate for (rate,) in rates] == pytest.approx([0.0125, 0.025, 0.05, 0.1, 0.1])
    assert {group_of[one]["lr"] for one in trainable.head.parameters()} == {1}
    for name, parameter in trainable.named_parameters():
        spared = "norm" in name or name.endswith(("bias", "gamma", "layers.4.weight"))
        assert group_of[parameter]["weight_decay"] == (0 if spared else 0.05), name
