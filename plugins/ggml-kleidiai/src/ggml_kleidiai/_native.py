"""The C shim, and its table of Arm's kernels."""

import functools
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ggml_core as gg

Bytes = NDArray[np.uint8]

_DECLARATIONS = """
typedef struct { const char *name; } matmul;  /* only its first field, and never in an array */
typedef struct {
    const char *dtype, *name, *needs;
    const void *packing;
    const matmul *gemv, *gemm;
} kernel_set;
typedef struct { const kernel_set *set; const matmul *kernel; } kernel_params;

const kernel_set *ggp_kleidiai_set(size_t index);
size_t ggp_kleidiai_packed_size(const kernel_set *set, size_t n, size_t k);
void ggp_kleidiai_pack(const kernel_set *set, size_t n, size_t k, const void *rows, void *packed);
void ggp_kleidiai_unpack(const kernel_set *set, size_t n, size_t k, const void *packed, void *rows,
                         size_t row_size);
extern char ggp_kleidiai_mul_mat, ggp_kleidiai_mul_mat_f16, ggp_kleidiai_get_rows;
"""


@functools.cache
def _shim() -> tuple[Any, Any]:
    return gg.load_library("ggml_kleidiai", "ggp_kleidiai", _DECLARATIONS)


def kernel_address(name: str) -> int:
    """Of the shim's `ggp_kernel` for an op."""
    ffi, lib = _shim()
    return int(ffi.cast("uintptr_t", ffi.addressof(lib, f"ggp_kleidiai_{name}")))


class KernelSet:
    """A row of the table. Use its methods only on a CPU that has what it `needs`."""

    def __init__(self, row: Any) -> None:
        self._ffi, self._lib = _shim()
        self._row = row
        self.dtype = self._text(row.dtype)
        self.name = self._text(row.name)
        self.needs = self._text(row.needs).split()
        kernels = {role: getattr(row, role) for role in ("gemv", "gemm")}
        self.kernels = {role: self._text(each.name) for role, each in kernels.items() if each}
        """Arm's names for its "gemv" and "gemm", of those that are linked."""

    def params(self, role: str = "gemm") -> bytes:
        params = self._ffi.new("kernel_params *", [self._row, getattr(self._row, role)])
        return bytes(self._ffi.buffer(params))

    def packed_size(self, n: int, k: int) -> int:
        return int(self._lib.ggp_kleidiai_packed_size(self._row, n, k))

    def pack(self, n: int, k: int, rows: Bytes, packed: Bytes) -> None:
        view = self._ffi.from_buffer
        self._lib.ggp_kleidiai_pack(self._row, n, k, view(rows), view(packed))

    def unpack(self, n: int, k: int, packed: Bytes, rows: Bytes) -> None:
        view = self._ffi.from_buffer
        self._lib.ggp_kleidiai_unpack(self._row, n, k, view(packed), view(rows), rows.size // n)

    def _text(self, pointer: Any) -> str:
        return str(self._ffi.string(pointer), "ascii")


def kernel_sets() -> list[KernelSet]:
    """The table: for each type, the best comes first."""
    _, lib = _shim()
    rows = map(lib.ggp_kleidiai_set, itertools.count())
    return [KernelSet(row) for row in itertools.takewhile(bool, rows)]
