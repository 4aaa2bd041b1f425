"""Embedding under `torchrun`: rank 0 distributes the images, and every rank reads and embeds its share."""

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
"""One rank's result: its batches of pictures with their embeddings, and the reason for each file that it skipped."""


class SharedEncoder(TorchEncoder):
    """An encoder that divides the work of `encode_items` among all ranks."""

    def __init__(self, network: Network, process_group: ProcessGroup) -> None:
        super().__init__(network)
        self._ranks = process_group

    def encode_items(
        self, items: Sequence[CaseInput], skipped: dict[str, str] | None, select: Selector | None = None
    ) -> Iterator[tuple[list[Picture], Encoded]]:
        """Embed the items on all ranks, and yield the batches in their order. Only rank 0 calls this.

        If `skipped` is None, an unreadable file must raise an error on rank 0, so rank 0 then does all the work alone.
        """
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
        """Embed this rank's share of each list that rank 0 sends, until a list is empty.

        Every rank but 0 calls this.
        """
        while items := self._ranks.broadcast(list[CaseInput]()):
            self._gathered(items)

    def _gathered(self, items: Sequence[CaseInput]) -> list[_Share]:
        """Embed this rank's share of the items.

        Return the results of all ranks on rank 0, and nothing on the others.
        """
        skipped: dict[str, str] = {}
        batches = list(super().encode_items(items[self._ranks.shard(len(items))], skipped))
        return self._ranks.gather((batches, skipped))


@contextmanager
def shared_encoder(run: Path, device: str | None) -> Iterator[TorchEncoder | None]:
    """Open the run's encoder and yield it on rank 0.

    Every other rank embeds images for rank 0 until rank 0 leaves the block, and then yields None.
    """
    refusal = None
    with init_process_group(device) as ranks:
        encoder = open_encoder(run, device)
        if ranks.world_size == 1:
            yield encoder
        elif ranks.is_rank_zero:
            try:
                yield SharedEncoder(encoder.network, ranks)
            except LookalikeError as error:
                # The error is raised after the other ranks have stopped, or their tracebacks would bury it.
                refusal = error
            ranks.broadcast([])
        else:
            SharedEncoder(encoder.network, ranks).work()
            yield None
    if refusal:
        raise refusal
