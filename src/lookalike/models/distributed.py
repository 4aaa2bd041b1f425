"""Joining the other processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from lookalike.errors import LookalikeError
from lookalike.models.devices import best_device
from lookalike.models.process_group import ProcessGroup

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
