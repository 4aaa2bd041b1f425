"""Embedding under `torchrun`: rank 0 deals out the images, and every rank reads and embeds its share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

import numpy as np

from lookalike.data.cases import CaseInput
from lookalike.errors import LookalikeError
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Selector
from lookalike.io.pictures import Picture
from lookalike.networks.distributed import ProcessGroup, init_process_group
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Network
from lookalike.networks.saving import open_encoder

_ITEMS_IN_A_SHARE = 256
_Share = tuple[list[tuple[list[Picture], Encoded]], dict[str, str]]
"""Batches, and what could not be read."""


class SharedEncoder(TorchEncoder):
    def __init__(self, network: Network, process_group: ProcessGroup) -> None:
        super().__init__(network)
        self._ranks = process_group

    def encode_items(
        self, items: Sequence[CaseInput], skipped: dict[str, str] | None, select: Selector | None = None
    ) -> Iterator[tuple[list[Picture], Encoded]]:
        """Without `skipped` rank 0 works alone, so that an unreadable file is its own error."""
        if skipped is None:
            yield from super().encode_items(items, None, select)
            return
        for start in range(0, len(items), size := _ITEMS_IN_A_SHARE * self._ranks.world_size):
            for batches, unreadable in self._gathered(self._ranks.broadcast(items[start : start + size])):
                skipped |= unreadable
                for pictures, encoded in batches:
                    if any(wanted := select(pictures) if select else [True] * len(pictures)):
                        yield list(compress(pictures, wanted)), encoded[np.flatnonzero(wanted)]

    def work(self) -> None:
        """For every other rank, until rank 0 deals out nothing."""
        while items := self._ranks.broadcast(list[CaseInput]()):
            self._gathered(items)

    def _gathered(self, items: Sequence[CaseInput]) -> list[_Share]:
        skipped: dict[str, str] = {}
        batches = list(super().encode_items(items[self._ranks.shard(len(items))], skipped))
        return self._ranks.gather((batches, skipped))


@contextmanager
def encoder_of_rank_zero(run: Path, device: str | None) -> Iterator[TorchEncoder | None]:
    """Any other rank works for that one, and gets None once it has ended."""
    refusal = None
    with init_process_group(device) as ranks:
        encoder = open_encoder(run, device)
        if ranks.world_size == 1:
            yield encoder
        elif ranks.is_rank_zero:
            try:
                yield SharedEncoder(encoder.network, ranks)
            except LookalikeError as error:
                refusal = error  # Raised once the others have left, who would bury it under their tracebacks.
            ranks.broadcast([])
        else:
            SharedEncoder(encoder.network, ranks).work()
            yield None
    if refusal:
        raise refusal
