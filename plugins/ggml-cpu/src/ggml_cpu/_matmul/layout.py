"""CPU_REPACK: weights stored as the panels that the product kernel reads."""

from typing import Any

from numpy.typing import NDArray

import ggml_core as gg

from .._native import NativeKernel, ffi, function
from .kernel import PRODUCT

Shape = tuple[int, ...]


class PackedRowsKernel(NativeKernel):
    def supports(self, op: gg.Op) -> gg.Support:
        if op.name != "get_rows":
            return gg.Support.no(f"no kernel for {op.name} on repacked weights")
        return gg.Support.yes(self.name)


class CpuRepackLayout(gg.Layout):
    name = "CPU_REPACK"
    description = "rows interleaved for the CPU's matrix kernels, in the size of the file"
    priority = 10
    kernels = (PackedRowsKernel("get_packed_rows"), PRODUCT)

    def accepts(self, dtype: gg.DType, shape: Shape) -> gg.Support:
        if dtype.is_integer:
            return gg.Support.no(f"no kernel for {dtype} weights")
        if len(shape) != 2 or 0 in shape:
            return gg.Support.no(f"it takes matrices, not shape {shape}")
        if not dtype.is_quantized and dtype.nbytes(shape[-1:]) % 4:
            return gg.Support.no(f"rows of {dtype} must have an even length, not {shape[-1]}")
        return gg.Support.yes()

    def pack(
        self, dtype: gg.DType, shape: Shape, source: NDArray[Any], target: NDArray[Any]
    ) -> None:
        _rearrange("ggp_pack", dtype, shape, source, target)

    def unpack(
        self, dtype: gg.DType, shape: Shape, source: NDArray[Any], target: NDArray[Any]
    ) -> None:
        _rearrange("ggp_unpack", dtype, shape, source, target)


def _rearrange(
    symbol: str, dtype: gg.DType, shape: Shape, source: NDArray[Any], target: NDArray[Any]
) -> None:
    function(symbol, "void (*)(int64_t, int64_t, int64_t, const void *, void *)")(
        dtype.id,
        shape[0],
        dtype.nbytes(shape[1:]),
        ffi.from_buffer(source),
        ffi.from_buffer(target, require_writable=True),
    )


REPACK = CpuRepackLayout()
