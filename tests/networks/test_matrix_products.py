import pytest
import torch
from torch import nn

from lookalike.networks.devices import OneDnnLinear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[:, 1:], lambda x: x[:, 0], lambda x: x.transpose(0, 1), lambda x: x[:0]]
)
def test_onednn_gives_the_product_of_any_view(bias, view):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(160, 130, bias), view(torch.randn(3, 7, 160))
    with torch.no_grad(), OneDnnLinear():
        found = layer(inputs)
    expected = inputs.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
    torch.testing.assert_close(found, expected.detach().float(), atol=1e-5, rtol=1e-5)


def test_gradients_still_flow():
    layer = nn.Linear(160, 130)
    with OneDnnLinear():
        layer(torch.ones(2, 160)).sum().backward()
    assert (layer.weight.grad == 2).all()
