"""Working together with the other processes, or ranks, that `torchrun` starts.

All ranks draw the same batch and compute the same loss, but each passes only its shard of the images through the
network.
"""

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

T = TypeVar("T")
# The timeout is long because the other ranks wait while rank 0 reads all images.
_LONGEST_WAIT = timedelta(hours=24)


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that work on one command together. A process that runs without `torchrun` is a group of one."""

    rank: int = 0
    world_size: int = 1
    connected: bool = False

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process is rank 0, which alone evaluates, makes decisions and writes files."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        box = [value]
        if self.connected:
            distributed.broadcast_object_list(box)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks on rank 0, and an empty list on every other rank."""
        values = [value] * self.world_size if self.is_rank_zero else None
        if self.connected:
            distributed.gather_object(value, values)
        return values or []

    def any_rank(self, flag: bool) -> bool:
        """Wait until every rank has made this call, and return whether any of them passed a true flag.

        The flags are exchanged on the CPU, so work that is queued on a GPU continues meanwhile.
        """
        return bool(self._summed(torch.tensor(int(flag))))

    def shard(self, count: int) -> slice:
        """Return the slice of `count` items that this rank works on."""
        return slice(-(-count * self.rank // self.world_size), -(-count * (self.rank + 1) // self.world_size))

    def all_gather(self, local_rows: Tensor, count: int) -> Tensor:
        """Join every rank's shard of rows into one tensor of `count` rows. Gradients flow back to this rank's shard."""
        if not self.connected:
            return local_rows
        # The shards are padded with zeros and summed, because PyTorch's all-gather needs shards of equal size.
        whole, shard = local_rows.new_zeros(count, *local_rows.shape[1:]), self.shard(count)
        whole[shard] = local_rows.detach()
        # Every rank computes the whole loss, and so the whole gradient of its rows. DDP averages the ranks' gradients
        # where a sum is needed, so each gradient is multiplied by the number of ranks.
        self._summed(whole)[shard] += self.world_size * (local_rows - local_rows.detach())
        return whole

    def all_reduce_mean(self, tensors: list[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over all ranks."""
        for tensor in tensors if self.connected else []:
            self._summed(tensor).div_(self.world_size)

    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrite each tensor, in place, with rank 0's values."""
        for tensor in tensors if self.connected else []:
            distributed.broadcast(tensor, 0)

    def check_can_shard(self, count: int, what: str) -> None:
        """Raise an error if there are fewer images than ranks. `what` names the images, for example "a batch"."""
        if count < self.world_size:
            raise LookalikeError(
                f"{self.world_size} processes cannot share {what} of {count} images, since each needs at least one. "
                "Start fewer processes."
            )

    def _summed(self, tensor: Tensor) -> Tensor:
        if self.connected:
            distributed.all_reduce(tensor)
        return tensor


def is_worker() -> bool:
    """Return whether `torchrun` started this process as any rank but 0."""
    return distributed.is_torchelastic_launched() and os.environ["RANK"] != "0"


@contextmanager
def init_process_group(device: str | None) -> Iterator[ProcessGroup]:
    """Join the other processes, if `torchrun` started this one. An existing process group is used as it is."""
    if not distributed.is_torchelastic_launched():
        yield ProcessGroup()
        return
    starts_group = not distributed.is_initialized()
    if starts_group:
        on_gpus = (device or best_device()).startswith("cuda")
        if on_gpus:
            _select_gpu_of_rank(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_LONGEST_WAIT)
    elif "cpu:" not in distributed.get_backend_config():
        raise LookalikeError(
            "The torch.distributed process group that your program started cannot exchange tensors on the CPU. "
            'Start it with the backend "cpu:gloo,cuda:nccl", or let lookalike start it.'
        )
    process_group = ProcessGroup(distributed.get_rank(), distributed.get_world_size(), connected=True)
    yield process_group
    process_group.any_rank(False)
    if starts_group:
        distributed.destroy_process_group()


def _select_gpu_of_rank(device: str | None) -> None:
    processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if device not in (None, "cuda"):
        raise LookalikeError("Under torchrun each process takes its own GPU. Pass --device cuda, with no number.")
    if processes > gpus:
        raise LookalikeError(
            f"Each of the {processes} processes needs its own GPU, but this machine has {gpus}. Lower --nproc-per-node."
        )
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
