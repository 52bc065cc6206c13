"""A tensor that lies in a mapped file."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import ggml_core as gg

from .._errors import ModelError

_SUPPORTED = {each.id: each for each in gg.dtypes()}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    """In NumPy's order, the reverse of the file's."""
    type_id: int
    mapping: mmap.mmap
    start: int

    @property
    def type_name(self) -> str:
        return _describe(self.type_id)[0]

    @property
    def dtype(self) -> gg.DType:
        if self.type_id not in _SUPPORTED:
            raise ModelError(
                f"tensor {self.name} has type {self.type_name.upper()}, which is not supported; "
                "use a file in another quantization, such as Q4_K_M, Q4_0 or Q8_0"
            )
        return _SUPPORTED[self.type_id]

    @property
    def block_size(self) -> int:
        return _describe(self.type_id)[1]

    @property
    def nbytes(self) -> int:
        _, block_size, block_bytes = _describe(self.type_id)
        return math.prod(self.shape) // block_size * block_bytes

    @property
    def data(self) -> NDArray[np.uint8]:
        """The stored bytes, flat and read-only. The view keeps the file mapped."""
        return np.frombuffer(self.mapping, np.uint8, self.nbytes, self.start)

    def drop_pages(self) -> None:
        """Give back the memory of pages that were read. Reading them again stays possible."""
        if self.nbytes:
            slack = self.start % mmap.PAGESIZE
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start - slack, self.nbytes + slack)


def _describe(type_id: int) -> tuple[str, int, int]:
    """Name, values per block and bytes per block, even of a type that we cannot compute with."""
    if dtype := _SUPPORTED.get(type_id):
        return dtype.name, dtype.block_size, dtype.block_bytes
    import gguf

    for known, (block_size, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        if known == type_id:
            return known.name.lower(), block_size, block_bytes
    return f"unknown ({type_id})", 1, 0
