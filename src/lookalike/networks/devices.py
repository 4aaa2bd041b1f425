"""The device and precision to run on, and the seeding of random draws."""

import zlib
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from lookalike.errors import LookalikeError

# --- Linear layers in float32 through oneDNN.
#
# PyTorch gives them to MKL, which on AMD's processors does not use AVX-512, and so takes nearly twice as long.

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


# --- Which device to use, and at which precision.

Precision = Literal["float32", "bfloat16", "float16"]
TOO_LARGE_FOR_THE_GPU = "Even one image at a time does not fit the GPU. Lower --image-size, or raise --frozen."
_RESIDENT_SHARE = 0.25
# Lower than PyTorch's, whose first steps overflow and are skipped. A short run would miss them.
_FIRST_LOSS_SCALE = 2.0**12
_FIRST_WITH_TENSOR_CORES, _FIRST_WITH_BFLOAT16 = (7, 0), (8, 0)
_SIGNS_OF_NO_MEMORY = "out of memory", "_STATUS_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED"


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: Precision

    @contextmanager
    def autocast(self) -> Iterator[None]:
        is_exact, half = self.precision == "float32", torch.float16 if self.precision == "float16" else torch.bfloat16
        quicker = is_exact and self.device.type == "cpu" and not torch.is_grad_enabled() and gains_from_onednn()
        precision = torch.autocast(self.device.type, half, enabled=not is_exact)
        with without_tf32(), precision, OneDnnLinear() if quicker else nullcontext():
            yield

    def loss_scaler(self) -> torch.amp.GradScaler:
        """Small gradients vanish in float16. At any other precision this does nothing."""
        return torch.amp.GradScaler(self.device.type, _FIRST_LOSS_SCALE, enabled=self.precision == "float16")

    def exact(self) -> "Runtime":
        return Runtime(self.device, "float32")

    def send(self, values: np.ndarray | Tensor) -> Tensor:
        """To the device. From pinned memory, a copy to a GPU does not wait for its earlier work."""
        tensor = torch.as_tensor(values)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_cuda else tensor.to(self.device)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"


class Resident:
    """Tensors that stay on a GPU once they are sent, until they fill a share of its free memory."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._kept: dict[Hashable, Tensor] = {}
        self._room = _RESIDENT_SHARE * torch.cuda.mem_get_info(runtime.device)[0] if runtime.is_cuda else 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def get(self, key: Hashable, read: Callable[[Any], np.ndarray | Tensor]) -> Tensor:
        if (tensor := self._kept.get(key)) is None:
            tensor = self._runtime.send(read(key))
            if tensor.nbytes <= self._room:
                self._kept[key], self._room = tensor, self._room - tensor.nbytes
        return tensor


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default a GPU rounds float32 convolutions to 10 bits, and its vectors would not match a CPU's."""
    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):
        switches, name, off = (backends.cudnn.conv, backends.cuda.matmul), "fp32_precision", "ieee"
    else:  # Before PyTorch 2.9.
        switches, name, off = (backends.cudnn, backends.cuda.matmul), "allow_tf32", False  # type: ignore[assignment]
    before = [getattr(switch, name) for switch in switches]
    for switch in switches:
        setattr(switch, name, off)
    try:
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            setattr(switch, name, value)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def is_present(name: str) -> bool:
    device = torch.device(name)
    if device.type == "cuda":
        return torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()
    return device.type != "mps" or torch.backends.mps.is_available()


def device_for_a_second_thread(name: str | None) -> str | None:
    """Apple's GPU aborts the process when two threads use it at once, so there a second thread takes the CPU."""
    return "cpu" if (name or best_device()).startswith("mps") else name


def choose_runtime(
    name: str | None = None, precision: Precision | None = None, fits_float16: Callable[[], bool] = lambda: False
) -> Runtime:
    """By default the best device, at the lowest precision that it runs natively.

    Some networks, such as DINOv3, overflow in float16. A card without bfloat16 therefore runs in float32, unless
    `fits_float16` says that the caller's network is safe.
    """
    name = name or best_device()
    try:
        device = torch.device(name)
        torch.ones(1, device=device).add(1).item()
    except (AssertionError, ImportError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise LookalikeError(
            f"The device {name!r} cannot be used here: {_cause(name, error)}. To go on without it, pass --device cpu."
        ) from error
    if precision is None:
        native = _native_precision(device)
        precision = "float32" if native == "float16" and not fits_float16() else native
    return Runtime(device, precision)


def _native_precision(device: torch.device) -> Precision:
    """PyTorch's own checks for bfloat16 also say yes to slow emulation, or ask the current GPU and not this one."""
    if device.type != "cuda":
        is_native = device.type == "cpu" and any(map(cpu_has, ("avx512_bf16", "amx_bf16", "bf16")))
        return "bfloat16" if is_native else "float32"
    if (card := torch.cuda.get_device_capability(device)) >= _FIRST_WITH_BFLOAT16:
        return "bfloat16"
    return "float16" if card >= _FIRST_WITH_TENSOR_CORES else "float32"


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only PyTorch's CUDA allocator raises the class. The driver, cuBLAS, cuDNN and MPS say it in words."""
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def _cause(name: str, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if name.startswith("cuda") and "no kernel image" in cause:
        (major, minor), built = torch.cuda.get_device_capability(name), ", ".join(torch.cuda.get_arch_list())
        return (
            f"the GPU is sm_{major}{minor}, and PyTorch {torch.__version__} was built for {built}. "
            "Install a build that covers it"
        )
    return cause


def cpu_has(feature: str) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    # Older PyTorch can tell only this one, which every CPU with AMX has too.
    return feature == "avx512_bf16" and torch.cpu._is_avx512_bf16_supported()


# --- Every random draw derives from the seed and a position, so that a run can be repeated and resumed.


@contextmanager
def seeded(seed: int, purpose: str, position: int = 0) -> Iterator[np.random.Generator]:
    """Seed PyTorch's generators for the block, and yield a NumPy generator to match. The caller's draws are unmoved."""
    torch_seed, rng = seeds_of(seed, purpose, position)
    states = [(generator, generator.get_state()) for generator in _generators()]
    try:
        reseed_torch(torch_seed)
        yield rng
    finally:
        for generator, state in states:
            generator.set_state(state)


def seeds_of(seed: int, purpose: str, position: int) -> tuple[int, np.random.Generator]:
    """What `seeded` gives to PyTorch, and what it yields."""
    rng = np.random.default_rng([seed, zlib.crc32(purpose.encode()), position])
    return int(rng.integers(2**63)), rng


def reseed_torch(seed: int) -> None:
    """For use within `seeded`."""
    for generator in _generators():
        generator.manual_seed(seed)


def _generators() -> list[torch.Generator]:
    """Only those in use. `torch.manual_seed` records a stack trace for each kind of device that is not."""
    if torch.cuda.is_initialized():
        return [torch.default_generator, *torch.cuda.default_generators]
    return [torch.default_generator, *([torch.mps._get_default_mps_generator()] if torch.mps.is_available() else [])]
