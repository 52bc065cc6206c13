"""The kernel of `csrc/matmul/`, for plain and for repacked weights."""

import struct
from collections.abc import Sequence

import ggml_core as gg

from .._native import NativeKernel, executor

MOST_MATRICES = 3
_PARAMS = struct.Struct(f"d?{MOST_MATRICES}?")

_TRUSTS_PREFETCHER = executor.ggp_has_feature(b"zen4")
"""Zen 4 reads one token's weights faster if the kernel leaves prefetching to the hardware."""


class ProductKernel(NativeKernel):
    def supports(self, op: gg.Op) -> gg.Support:
        if op.name != "mul_mat":
            return gg.Support.no(f"no kernel for {op.name} on repacked weights")
        weights, x = op.operands
        if x.slot.layout:
            return gg.Support.no("only the weights of mul_mat can be repacked")
        if weights.dtype.is_integer or x.dtype.is_integer:
            return gg.Support.no("no kernel for products of integers")
        if weights.strides[-1] != weights.dtype.block_bytes or 0 in weights.shape:
            return gg.Support.no("the weights' rows are not contiguous")
        return gg.Support.yes(self.name)

    def params(self, op: gg.Op) -> bytes:
        return product_params(op.operands[:1])


def product_params(weights: Sequence[gg.Operand], eps: float = 0.0) -> bytes:
    packed = [each.slot.layout is not None for each in weights]
    return _PARAMS.pack(eps, _TRUSTS_PREFETCHER, *packed, *[False] * (MOST_MATRICES - len(packed)))


PRODUCT = ProductKernel("product")
