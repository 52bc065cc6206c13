"""Pinned host memory, which the cards can copy to and from while the host goes on."""

import logging
import os

import ggml_core as gg

from ._memory import ALIGNMENT
from ._native import Bytes, Card, address_of, lib

_log = logging.getLogger("ggml_cann")


def pinning_is_allowed() -> bool:
    return "GGML_CANN_NO_PINNED" not in os.environ


class CannHostMemory(gg.Memory):
    """Gives ordinary memory where pinning is switched off or fails."""

    name = "CANN_Host"
    description = "pinned host memory for Ascend cards"

    def __init__(self, card: Card) -> None:
        self._card = card
        self._sizes: dict[int, int] = {}

    def allocate(self, size: int) -> gg.Buffer:
        if pinning_is_allowed() and 0 <= size <= self.capacity()[0]:
            try:
                return self._allocate_pinned(size)
            except gg.GgmlError as error:
                _log.warning("%s: using ordinary memory for %d bytes (%s)", self, size, str(error))
        return gg.HostBuffer(self, gg.HOST_MEMORY.allocate(size).host_bytes())

    def capacity(self) -> tuple[int, int]:
        return gg.HOST_MEMORY.capacity()

    def holds(self, data: Bytes) -> bool:
        """Whether `data` is really pinned."""
        address = address_of(data)
        return any(0 <= address - start < size for start, size in self._sizes.copy().items())

    def _allocate_pinned(self, size: int) -> gg.Buffer:
        padded = max(size + -size % ALIGNMENT, ALIGNMENT)
        address = self._card.ask(lib.ggp_cann_allocate_pinned, padded)
        self._sizes[address] = size

        def release() -> None:
            del self._sizes[address]
            self._card.release(lib.ggp_cann_free_pinned, address)

        return gg.HostBuffer.at(self, address, size, release)
