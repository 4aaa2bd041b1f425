"""Linear layers in float32 through oneDNN.

PyTorch gives them to MKL, which on AMD's processors does not use AVX-512, and so takes nearly twice as long.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

# Smaller products gain less than oneDNN takes to set them up.
_FEWEST_WEIGHTS = 128 * 128


def gains_from_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class OneDnnLinear(TorchFunctionMode):
    """For a CPU. That operator has no gradient, so a training step stays as it is."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is linear and len(args) == 3 and not torch.is_grad_enabled() and _suits(*args[:2]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    is_plain = inputs.dtype == weight.dtype == torch.float32 and inputs.ndim > 1 and weight.ndim == 2
    return is_plain and weight.is_contiguous() and weight.numel() >= _FEWEST_WEIGHTS and inputs.numel() > 0
