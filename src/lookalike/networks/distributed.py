"""Working together with the other processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed

from lookalike.errors import LookalikeError
from lookalike.networks.devices import best_device

# --- The ranks that `torchrun` starts. A process on its own is a group of one.
#
# All ranks draw the same batch and compute the same loss. Each passes only its shard of the images through the network.

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    connected: bool = False

    @property
    def is_rank_zero(self) -> bool:
        """Rank 0 alone measures, decides and writes."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Rank 0's value, for every rank."""
        box = [value]
        if self.connected:
            distributed.broadcast_object_list(box)
        return box[0]

    def gather(self, own: T) -> list[T]:
        """Each rank's value, for rank 0 alone."""
        found = [own] * self.world_size if self.is_rank_zero else None
        if self.connected:
            distributed.gather_object(own, found)
        return found or []

    def any_rank(self, flag: bool) -> bool:
        """Also a barrier. It goes through the CPU, so a GPU works on."""
        return bool(self._summed(torch.tensor(int(flag))))

    def shard(self, count: int) -> slice:
        return slice(-(-count * self.rank // self.world_size), -(-count * (self.rank + 1) // self.world_size))

    def all_gather(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows from each rank's shard of them, with the gradient."""
        if not self.connected:
            return own
        # A sum of zeros and shards, since PyTorch's all-gather needs shards of one size.
        whole, shard = own.new_zeros(count, *own.shape[1:]), self.shard(count)
        whole[shard] = own.detach()
        # Every rank has the whole loss, and so its rows' whole gradient. DDP averages where we need a sum.
        self._summed(whole)[shard] += self.world_size * (own - own.detach())
        return whole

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


# --- Joining the other processes that `torchrun` started.

# The others wait while rank 0 reads all images.
_LONGEST_WAIT = timedelta(hours=24)


def is_worker() -> bool:
    """Whether this is any rank but 0."""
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
    elif "cpu:" not in distributed.get_backend_config():
        raise LookalikeError(
            'The process group cannot exchange tensors on the CPU. Start it with the backend "cpu:gloo,cuda:nccl", '
            "or leave that to lookalike."
        )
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
