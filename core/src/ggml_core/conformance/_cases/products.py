import numpy as np

from ... import Tensor, ops
from ...ops._checks import FLOATS, WEIGHTS
from .._draw import Draw
from .table import F32, ONCE, SIZES, WEIGHT, Graphs, variants

_EVEN = variants(WEIGHTS, "even")


def mul_mat(d: Draw) -> Tensor:
    outer, length = d.batch(), d.row()
    rows = d.by_size(d.integer(17, 23), 32, d.integer(8, 20) * 2 + 1, 72)
    tokens = d.by_size(1, 16, d.pick(2, 3, 5, 7), 19)
    x = d.tensor((*outer, tokens, length), "f32")
    return ops.mul_mat(d.tensor((*outer, rows, length)), x)


def grouped(d: Draw) -> Tensor:
    length = d.row()
    x = d.tensor((4, 6, 3, length), "f32" if d.dtype.is_quantized else d.dtype)
    return ops.mul_mat(d.tensor((2, 2, 5, length)), x)


def mul_mat_id(d: Draw) -> Tensor:
    tokens, used, length = d.by_size(1, 4, 5, 19), 2, d.row()
    x = d.tensor((tokens, d.by_size(used, 1, d.pick(1, used), used), length), "f32")
    return ops.mul_mat_id(d.tensor((4, 11, length)), x, d.indices((tokens, used), 4))


def stray_expert(d: Draw, index: int) -> Tensor:
    ids = d.of(np.array([[1, index]]), "i32")
    return ops.mul_mat_id(d.tensor((4, 8, 32)), d.tensor((1, 2, 32)), ids)


def fixed(d: Draw, rows: int, *x_shape: int) -> Tensor:
    return ops.mul_mat(d.tensor((rows, x_shape[-1])), d.tensor(x_shape, "f32"))


GRAPHS: Graphs = {
    "mul_mat": (F32 + WEIGHT + variants(WEIGHTS, *SIZES), mul_mat),
    "mul_mat.one-token": (_EVEN, lambda d: fixed(d, 64, 1, 512)),
    "mul_mat.batch": (_EVEN, lambda d: fixed(d, 16, 2, 3, 256)),
    "mul_mat.grouped": (variants([*FLOATS, "q4_0"], "ragged", "ragged-permuted"), grouped),
    "mul_mat.empty": (ONCE, lambda d: fixed(d, 3, 2, 0)),
    "mul_mat_id": (F32 + variants(WEIGHTS, "ragged"), mul_mat_id),
    "mul_mat_id.index-too-large": (ONCE, lambda d: stray_expert(d, 4)),
    "mul_mat_id.index-negative": (ONCE, lambda d: stray_expert(d, -1)),
}
