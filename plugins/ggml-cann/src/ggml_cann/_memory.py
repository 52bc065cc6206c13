"""A card's own memory."""

import threading
from collections.abc import Iterator

import numpy as np

import ggml_core as gg

from . import _planes
from ._native import Bytes, Card, Direction, address_of, ffi, lib, when_collected

ALIGNMENT = 128
_TAIL = 32  # operators may touch this much past a tensor's end
_ROW_PADDING = 512  # elements, to which the last row of a quantized tensor is filled with zeros
_BLOCKS_PER_PIECE = 1 << 18  # bounds the host memory that rearranging a tensor takes


def footprint(nbytes: int) -> int:
    """The room that so many bytes need, so that whatever follows is aligned and left alone."""
    return -(-(nbytes + _TAIL) // ALIGNMENT) * ALIGNMENT


def _row_padding(dtype: gg.DType, shape: tuple[int, ...]) -> int:
    return dtype.nbytes((-shape[-1] % _ROW_PADDING,)) if dtype.is_quantized else 0


def slot_address(slot: gg.Slot) -> int:
    return slot.live_buffer().address + slot.offset


class CannMemory(gg.Memory):
    alignment = ALIGNMENT
    is_host = False

    def __init__(self, card: Card, chip_name: str, *, trusts_peers: bool) -> None:
        self.card = card
        self.name = f"CANN{card.index}"
        self.description = f"memory of {card.name}, {chip_name}"
        self._trusts_peers = trusts_peers
        self._peers: dict[Card, bool] = {card: True}

    def tensor_size(self, dtype: gg.DType, shape: tuple[int, ...]) -> int:
        return footprint(dtype.nbytes(shape) + _row_padding(dtype, shape))

    def allocate(self, size: int) -> gg.Buffer:
        if size < 0:
            raise gg.ArgumentError(f"{self}: cannot allocate {size} bytes")
        try:
            # The vendor aligns to 64 bytes only.
            start = self.card.ask(lib.ggp_cann_allocate, min(size, self.max_size) + ALIGNMENT)
        except gg.OutOfMemoryError as error:
            raise gg.OutOfMemoryError(
                f"{self}: cannot allocate {size:,} bytes with {self.capacity()[0]:,} free; "
                f"use a smaller tensor, type or context, or more cards ({error})"
            ) from None
        return CannBuffer(self, size, start)

    def capacity(self) -> tuple[int, int]:
        free, total = ffi.new("size_t *"), ffi.new("size_t *")
        self.card.call(lib.ggp_cann_capacity, free, total)
        return free[0], total[0]

    def reaches(self, other: gg.Memory) -> bool:
        """Whether copies from `other` can bypass the host. The first call arranges for that."""
        if not isinstance(other, CannMemory):
            return False
        if other.card not in self._peers:
            self._peers[other.card] = self._trusts_peers and all(
                card.ask(lib.ggp_cann_enable_peer, peer.index, result="int32_t")
                for card, peer in ((self.card, other.card), (other.card, self.card))
            )
        return self._peers[other.card]


class CannBuffer(gg.Buffer):
    memory: CannMemory

    def __init__(self, memory: CannMemory, size: int, start: int) -> None:
        super().__init__(memory, size, start + -start % ALIGNMENT)
        self._card = memory.card
        self._release = when_collected(self, self._card.release, lib.ggp_cann_free, start)
        # Keeps `free` from a copy in progress, and two writers from one block.
        self._lock = threading.Lock()

    def write(self, slot: gg.Slot, data: Bytes, start: int) -> None:
        with self._lock:
            if slot.dtype.name in _planes.CODE_BYTES:
                self._write_blocks(slot, data, start)
            else:
                self._upload(slot, start, data)
            if start + data.size == slot.nbytes:
                self._zero_padding(slot)

    def read(self, slot: gg.Slot, out: Bytes, start: int) -> None:
        with self._lock:
            if slot.dtype.name not in _planes.CODE_BYTES:
                self._download(slot, start, out)
                return
            for blocks, within, part in _pieces(slot, out, start):
                part[:] = self._read_blocks(slot, blocks)[within]

    def clear(self, value: int = 0) -> None:
        with self._lock:
            if self.freed:
                raise gg.FreedError(f"this {self.memory} buffer was freed; allocate a new one")
            if self.size:
                self._card.call(lib.ggp_cann_fill, self.address, self.size, value)

    def copy(self, slot: gg.Slot, source: gg.Slot) -> bool:
        if not self.memory.reaches(source.memory):
            return False
        with self._lock:
            to = slot_address(slot)
            self._card.copy(to, slot_address(source), slot.nbytes, Direction.ON_DEVICE)
            self._zero_padding(slot)
        return True

    def free(self) -> None:
        with self._lock:
            super().free()
            self._release()

    def _write_blocks(self, slot: gg.Slot, data: Bytes, start: int) -> None:
        for blocks, within, part in _pieces(slot, data, start):
            if part.size < len(blocks) * slot.dtype.block_bytes:
                whole = self._read_blocks(slot, blocks)
                whole[within] = part
                part = whole
            planes = _planes.split(slot.dtype, part)
            for (offset, _), plane in zip(_plane_spans(slot, blocks), planes, strict=True):
                self._upload(slot, offset, plane)

    def _read_blocks(self, slot: gg.Slot, blocks: range) -> Bytes:
        codes, scales = (
            self._download(slot, offset, np.empty(size, np.uint8))
            for offset, size in _plane_spans(slot, blocks)
        )
        return _planes.join(slot.dtype, codes, scales)

    def _upload(self, slot: gg.Slot, offset: int, data: Bytes) -> None:
        data = np.ascontiguousarray(data)
        to = slot_address(slot) + offset
        self._card.copy(to, address_of(data), data.size, Direction.TO_DEVICE)

    def _download(self, slot: gg.Slot, offset: int, out: Bytes) -> Bytes:
        source = slot_address(slot) + offset
        self._card.copy(address_of(out), source, out.size, Direction.TO_HOST)
        return out

    def _zero_padding(self, slot: gg.Slot) -> None:
        if padding := _row_padding(slot.dtype, slot.shape):
            self._card.call(lib.ggp_cann_fill, slot_address(slot) + slot.nbytes, padding, 0)


def _pieces(slot: gg.Slot, data: Bytes, start: int) -> Iterator[tuple[range, slice, Bytes]]:
    """Cut `data`, which belongs at `start`: each part, after its blocks and its place in them."""
    width = slot.dtype.block_bytes
    while data.size:
        first, skip = divmod(start, width)
        part = data[: _BLOCKS_PER_PIECE * width - skip]
        start, data = start + part.size, data[part.size :]
        yield range(first, -(-start // width)), slice(skip, skip + part.size), part


def _plane_spans(slot: gg.Slot, blocks: range) -> list[tuple[int, int]]:
    """The offset and size of these blocks' codes, and of their scales."""
    codes, scales = _planes.CODE_BYTES[slot.dtype.name], _planes.SCALE_BYTES
    return [
        (blocks.start * codes, len(blocks) * codes),
        (_planes.scales_start(slot) + blocks.start * scales, len(blocks) * scales),
    ]
