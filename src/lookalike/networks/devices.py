"""Choosing the device and the precision to run at, and seeding random draws.

Every random draw derives from the run's seed and a position in the run, so that a run can be repeated and resumed.
"""

import zlib
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from lookalike.errors import LookalikeError
from lookalike.inference.backend import Precision

TOO_LARGE_FOR_THE_GPU = (
    "Even one image at a time does not fit in the GPU's memory. Lower --image-size, or raise --frozen."
)
_RESIDENT_SHARE = 0.25
# With PyTorch's higher default, the first steps overflow and are skipped, and a short run cannot spare those steps.
_FIRST_LOSS_SCALE = 2.0**12
# The lowest CUDA compute capabilities that have these features.
_FIRST_WITH_TENSOR_CORES, _FIRST_WITH_BFLOAT16 = (7, 0), (8, 0)
_SIGNS_OF_NO_MEMORY = "out of memory", "_STATUS_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED"
# A linear layer with fewer weights than this gains less time from oneDNN than oneDNN takes to set it up.
_FEWEST_WEIGHTS_FOR_ONEDNN = 128 * 128


@dataclass(frozen=True)
class Runtime:
    """A device, and the precision at which a network runs on it."""

    device: torch.device
    precision: Precision

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the enclosed code at this runtime's precision, with TF32 off and with oneDNN where that is faster."""
        is_exact, half = self.precision == "float32", torch.float16 if self.precision == "float16" else torch.bfloat16
        use_onednn = is_exact and self.device.type == "cpu" and not torch.is_grad_enabled() and gains_from_onednn()
        precision = torch.autocast(self.device.type, half, enabled=not is_exact)
        with without_tf32(), precision, OneDnnLinear() if use_onednn else nullcontext():
            yield

    def loss_scaler(self) -> torch.amp.GradScaler:
        """Return a loss scaler, which keeps small gradients from vanishing in float16 and does nothing otherwise."""
        return torch.amp.GradScaler(self.device.type, _FIRST_LOSS_SCALE, enabled=self.precision == "float16")

    def exact(self) -> "Runtime":
        """Return a runtime for the same device in float32."""
        return Runtime(self.device, "float32")

    def send(self, values: np.ndarray | Tensor) -> Tensor:
        """Copy values to the device.

        A copy to a GPU is made from pinned memory, so it does not wait for earlier work.
        """
        tensor = torch.as_tensor(values)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_cuda else tensor.to(self.device)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"


class ResidentTensors:
    """Keeps tensors on a GPU once they are sent, until they fill a quarter of the memory that was free."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._kept: dict[Hashable, Tensor] = {}
        self._room = _RESIDENT_SHARE * torch.cuda.mem_get_info(runtime.device)[0] if runtime.is_cuda else 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def get(self, key: Hashable, read: Callable[[Any], np.ndarray | Tensor]) -> Tensor:
        """Return the tensor for `key` on the device.

        If it is not kept there yet, call `read(key)` and send the result.
        """
        if (tensor := self._kept.get(key)) is None:
            tensor = self._runtime.send(read(key))
            if tensor.nbytes <= self._room:
                self._kept[key], self._room = tensor, self._room - tensor.nbytes
        return tensor


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off in the enclosed code, and restore the earlier setting afterwards.

    By default a GPU rounds float32 convolutions to 10 bits, and its embeddings would then not match a CPU's.
    """
    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):
        switches, name, off = (backends.cudnn.conv, backends.cuda.matmul), "fp32_precision", "ieee"
    else:  # PyTorch before 2.9 has other switches.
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
    """Return the name of the fastest device that is present: a CUDA GPU, then Apple's GPU, then the CPU."""
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def is_present(name: str) -> bool:
    """Return whether this machine has the named device, such as `cuda:1`."""
    device = torch.device(name)
    if device.type == "cuda":
        return torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()
    return device.type != "mps" or torch.backends.mps.is_available()


def choose_runtime(
    name: str | None = None, precision: Precision | None = None, fits_float16: Callable[[], bool] = lambda: False
) -> Runtime:
    """Check that a device works, and return a runtime for it.

    The default is the best device, at the lowest precision that it runs natively. Some networks, such as DINOv3,
    overflow in float16. A GPU without bfloat16 therefore runs in float32, unless `fits_float16` says that the caller's
    network is safe.
    """
    name = name or best_device()
    try:
        device = torch.device(name)
        torch.ones(1, device=device).add(1).item()
    except (AssertionError, ImportError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise LookalikeError(
            f"The device {name!r} cannot be used here: {_cause_of_failure(name, error)}. "
            "To run on the CPU instead, pass --device cpu."
        ) from error
    if precision is None:
        native = _native_precision(device)
        precision = "float32" if native == "float16" and not fits_float16() else native
    return Runtime(device, precision)


def _native_precision(device: torch.device) -> Precision:
    """Return the lowest precision that the device's hardware supports.

    PyTorch's checks for bfloat16 are not used, because they also accept slow emulation, or ask the current GPU instead
    of this device.
    """
    if device.type != "cuda":
        is_native = device.type == "cpu" and any(map(cpu_has, ("avx512_bf16", "amx_bf16", "bf16")))
        return "bfloat16" if is_native else "float32"
    if (card := torch.cuda.get_device_capability(device)) >= _FIRST_WITH_BFLOAT16:
        return "bfloat16"
    return "float16" if card >= _FIRST_WITH_TENSOR_CORES else "float32"


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether an error means that the device ran out of memory.

    Only PyTorch's CUDA allocator raises `OutOfMemoryError`. The driver, cuBLAS, cuDNN and MPS say so only in the
    error's text.
    """
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def _cause_of_failure(name: str, error: Exception) -> str:
    """Return a clause for an error message that says why the named device did not work."""
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if name.startswith("cuda") and "no kernel image" in cause:
        (major, minor), built = torch.cuda.get_device_capability(name), ", ".join(torch.cuda.get_arch_list())
        return (
            f"the GPU is sm_{major}{minor}, and PyTorch {torch.__version__} was built for {built}. "
            "Install a build of PyTorch that supports this GPU"
        )
    return cause


def cpu_has(feature: str) -> bool:
    """Return whether the CPU supports an instruction set, such as `avx512_bf16`."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    # Older PyTorch can detect only avx512_bf16, which every CPU with AMX has too.
    return feature == "avx512_bf16" and torch.cpu._is_avx512_bf16_supported()


def gains_from_onednn() -> bool:
    """Return whether this CPU has AVX-512 and PyTorch has oneDNN, so that `OneDnnLinear` is worth using."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class OneDnnLinear(TorchFunctionMode):
    """A context in which float32 linear layers on a CPU run through oneDNN.

    PyTorch normally gives them to MKL, which does not use AVX-512 on AMD's processors and so takes nearly twice as
    long. oneDNN's operator has no gradient, so it is used only while gradients are off.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is linear and len(args) == 3 and not torch.is_grad_enabled() and _suits_onednn(*args[:2]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    is_plain = inputs.dtype == weight.dtype == torch.float32 and inputs.ndim > 1 and weight.ndim == 2
    return is_plain and weight.is_contiguous() and weight.numel() >= _FEWEST_WEIGHTS_FOR_ONEDNN and inputs.numel() > 0


@contextmanager
def seeded(seed: int, purpose: str, position: int = 0) -> Iterator[np.random.Generator]:
    """Seed PyTorch's generators within the block, and yield a NumPy generator that is seeded from the same values.

    The generators' states are restored afterwards, so the block does not change the caller's random draws.
    """
    torch_seed, rng = seeds_of(seed, purpose, position)
    states = [(generator, generator.get_state()) for generator in _generators_in_use()]
    try:
        reseed_torch(torch_seed)
        yield rng
    finally:
        for generator, state in states:
            generator.set_state(state)


def seeds_of(seed: int, purpose: str, position: int) -> tuple[int, np.random.Generator]:
    """Return the seed for PyTorch and the NumPy generator that belong to this seed, purpose and position."""
    rng = np.random.default_rng([seed, zlib.crc32(purpose.encode()), position])
    return int(rng.integers(2**63)), rng


def reseed_torch(seed: int) -> None:
    """Seed PyTorch's generators. Call this only within a `seeded` block, which restores their states afterwards."""
    for generator in _generators_in_use():
        generator.manual_seed(seed)


def _generators_in_use() -> list[torch.Generator]:
    """Return PyTorch's random generators for the CPU and for any GPU that is in use.

    `torch.manual_seed` is avoided, because it records a stack trace for each kind of device that is not in use.
    """
    if torch.cuda.is_initialized():
        return [torch.default_generator, *torch.cuda.default_generators]
    return [torch.default_generator, *([torch.mps._get_default_mps_generator()] if torch.mps.is_available() else [])]
