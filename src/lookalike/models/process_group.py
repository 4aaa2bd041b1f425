"""The processes that `torchrun` starts, as one team. A process on its own is a team of one.

All members draw the same batch and compute the same loss. Each passes only its share of the images through the network.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from lookalike.errors import LookalikeError
from lookalike.models.devices import best_device

T = TypeVar("T")

# The others wait while the leader reads all images.
_LONGEST_WAIT = timedelta(hours=24)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    connected: bool = False

    @property
    def is_rank_zero(self) -> bool:
        """The leader alone measures, decides and writes."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The leader's value, for every member."""
        box = [value]
        if self.connected:
            distributed.broadcast_object_list(box)
        return box[0]

    def any_rank(self, flag: bool) -> bool:
        """Also a meeting point. It goes through the CPU, so a GPU works on."""
        return bool(self._summed(torch.tensor(int(flag))))

    def shard(self, count: int) -> slice:
        return slice(-(-count * self.rank // self.world_size), -(-count * (self.rank + 1) // self.world_size))

    def all_gather(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows from each member's share of them, with the gradient."""
        return _Gather.apply(own, count, self) if self.connected else own

    def all_reduce_mean(self, tensors: list[Tensor]) -> None:
        """In place."""
        for tensor in tensors if self.connected else []:
            self._summed(tensor).div_(self.world_size)

    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.connected else []:
            distributed.broadcast(tensor, 0)

    def check_can_shard(self, count: int, what: str) -> None:
        if count < self.world_size:
            raise LookalikeError(
                f"{self.world_size} processes cannot share {what} of {count} images. Start fewer of them."
            )

    def _summed(self, tensor: Tensor) -> Tensor:
        if self.connected:
            distributed.all_reduce(tensor)
        return tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, count: int, process_group: ProcessGroup) -> Tensor:
        # A sum of zeros and shares, since an all-gather needs shares of one size.
        whole = own.new_zeros(count, *own.shape[1:])
        context.share, context.size = process_group.shard(count), process_group.world_size
        whole[context.share] = own
        return process_group._summed(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Every member has the whole loss, and so its rows' whole gradient. DDP averages where we need a sum.
        return gradient[context.share] * context.size, None, None


def is_follower() -> bool:
    return distributed.is_torchelastic_launched() and os.environ["RANK"] != "0"


@contextmanager
def init_process_group(device: str | None) -> Iterator[ProcessGroup]:
    """Join the other processes, if `torchrun` started this one. An existing process group is used as it is."""
    if not distributed.is_torchelastic_launched():
        yield ProcessGroup()
        return
    ours = not distributed.is_initialized()
    if ours:
        on_gpus = (device or best_device()).startswith("cuda")
        if on_gpus:
            _take_own_gpu(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_LONGEST_WAIT)
    process_group = ProcessGroup(distributed.get_rank(), distributed.get_world_size(), connected=True)
    yield process_group
    process_group.any_rank(False)
    if ours:
        distributed.destroy_process_group()


def _take_own_gpu(device: str | None) -> None:
    processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if device not in (None, "cuda"):
        raise LookalikeError("Under torchrun each process takes its own GPU. Pass --device cuda, with no number.")
    if processes > gpus:
        raise LookalikeError(f"{processes} processes need a GPU each, and there are {gpus}. Lower --nproc-per-node.")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
