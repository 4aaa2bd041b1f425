"""Which device to use, and at which precision."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from lookalike.errors import LookalikeError
from lookalike.settings import Settings


class HardwareSettings(Settings):
    device: str | None = None
    precision: Literal["float32", "bfloat16"] | None = None


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: Literal["float32", "bfloat16"]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def exact(self) -> "Runtime":
        return Runtime(self.device, "float32")


def choose_runtime(settings: HardwareSettings) -> Runtime:
    present = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(settings.device or present)
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise LookalikeError(f"The device {settings.device!r} cannot be used here. Pass --device {present}.") from error
    return Runtime(device, settings.precision or ("bfloat16" if _has_real_bfloat16(device) else "float32"))


def _has_real_bfloat16(device: torch.device) -> bool:
    """PyTorch's usual checks also say yes to slow emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
