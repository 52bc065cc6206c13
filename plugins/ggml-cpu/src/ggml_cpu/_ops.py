"""A kernel for every op, and the parameters that each one's C code expects."""

import struct
from collections.abc import Callable, Sequence

import ggml_core as gg

from ._native import NativeKernel

Field = str | Callable[[gg.Op], Sequence[float]]


def pack(*numbers: float) -> bytes:
    """A C struct with a `double` for each float and an `int64_t` for each integer."""
    return struct.pack("".join(["d" if isinstance(n, float) else "q" for n in numbers]), *numbers)


class OpKernel(NativeKernel):
    """Takes its op in any form. Each field is a parameter's name, or works some numbers out."""

    def __init__(self, symbol: str, *fields: Field) -> None:
        super().__init__(symbol)
        self._fields = fields

    def params(self, op: gg.Op) -> bytes:
        numbers: list[float] = []
        for field in self._fields:
            numbers += (op.params[field],) if isinstance(field, str) else field(op)
        return pack(*numbers) if numbers else b""


class SplitAttention(OpKernel):
    """For decoding, where there are too few queries to fill the tiled kernel's vectors."""

    MOST_TOKENS = 8

    def supports(self, op: gg.Op) -> gg.Support:
        queries, *cache = op.operands[:3]
        if queries.shape[-2] <= self.MOST_TOKENS and all(map(_has_whole_f16_vectors, cache)):
            return super().supports(op)
        return gg.Support.no("needs few tokens, and F16 keys and values in multiples of 16")


def _has_whole_f16_vectors(operand: gg.Operand) -> bool:
    return operand.dtype == "f16" and operand.strides[-1] == 2 and operand.shape[-1] % 16 == 0


def _padded(values: Sequence[int], length: int, fill: int) -> list[int]:
    return [fill] * (length - len(values)) + list(values)


def _box_offset(op: gg.Op) -> list[int]:
    return _padded(op.params["offset"], 4, 0)


def _pads_before(op: gg.Op) -> list[int]:
    return _padded([before for before, _ in op.params["pads"]], 4, 0)


def _patch_window(op: gg.Op) -> list[int]:
    stride, padding, dilation = (op.params[name] for name in ("stride", "padding", "dilation"))
    size = op.operands[0].shape[2:]
    pairs = _padded(size, 2, 1) + _padded(stride, 2, 1) + _padded(padding, 2, 0)
    return [*pairs, *_padded(dilation, 2, 1), len(size) == 1]


def _pool_window(op: gg.Op) -> list[int]:
    params = op.params
    return [*params["kernel"], *params["stride"], *params["padding"], 1, 1, params["mode"] == "max"]


_WITHOUT_PARAMETERS = """
    abs add argmax cast concat cont cos count_equal div elu exp gelu gelu_erf gelu_quick get_rows
    hardsigmoid hardswish log mean mul mul_mat mul_mat_id neg relu repeat set_rows sgn sigmoid silu
    sin sqr sqrt step sub sum sum_rows swiglu tanh upscale
"""
_PARAMETERS: dict[str, Sequence[Field]] = {
    "acc": [_box_offset],
    "arange": ["start", "step"],
    "argsort": ["descending"],
    "clamp": ["low", "high"],
    "conv_transpose_1d": ["stride"],
    "diag_mask_inf": ["n_past"],
    "group_norm": ["eps", "n_groups"],
    "im2col": [_patch_window],
    "leaky_relu": ["negative_slope"],
    "norm": ["eps"],
    "pad": [_pads_before],
    "pad_reflect_1d": ["before"],
    "pool_2d": [_pool_window],
    "rms_norm": ["eps"],
    "scale": ["factor"],
    "soft_max": ["scale", "max_bias"],
    "timestep_embedding": ["max_period"],
}
_ATTENTION = ("scale", "max_bias", "logit_softcap")

KERNELS: dict[str, Sequence[gg.Kernel]] = {
    **{name: [OpKernel(name)] for name in _WITHOUT_PARAMETERS.split()},
    **{name: [OpKernel(name, *fields)] for name, fields in _PARAMETERS.items()},
    "add1": [OpKernel("add")],
    "quantize": [OpKernel("cast")],
    "flash_attn_ext": [
        SplitAttention("attention_split", *_ATTENTION),
        OpKernel("attention_tiled", *_ATTENTION),
    ],
}
