from functools import partial

from ... import Tensor, ops
from .._draw import Draw
from .table import F32, FLOAT, Graphs


def im2col(axes: int, d: Draw) -> Tensor:
    kernel, image = (2, 3)[-axes:], (d.integer(5, 9), d.integer(8, 20))[-axes:]
    stride = d.by_size((1, 1), (2, 2), (2, 3), (1, 2))[-axes:]
    padding = d.by_size((0, 0), (1, 1), (1, 2), (2, 0))[-axes:]
    dilation = d.by_size((1, 1), (1, 1), (3, 2), (1, 1))[-axes:]
    weights, x = d.tensor((4, 3, *kernel)), d.tensor((2, 3, *image), "f32")
    return ops.im2col(weights, x, stride, padding, dilation, d.dtype)


def pool_2d(mode: str, d: Draw) -> Tensor:
    # Mostly below 0, so that padding taken for zeros would change the maximum.
    x = d.tensor((2, 3, d.integer(5, 9), d.integer(8, 20)), None, -3, 1)
    kernel = d.by_size((1, 1), (2, 2), (3, 2), (3, 3))
    stride = d.by_size((1, 1), (2, 2), (2, 1), (2, 2))
    return ops.pool_2d(x, mode, kernel, stride, d.by_size((0, 0), (0, 0), (1, 0), (1, 1)))


def conv_transpose_1d(d: Draw) -> Tensor:
    weights, x = d.tensor((3, 5, d.integer(1, 4))), d.tensor((3, d.row()), "f32")
    return ops.conv_transpose_1d(weights, x, d.by_size(1, 1, 2, 5))


GRAPHS: Graphs = {
    "im2col.1d": (FLOAT, partial(im2col, 1)),
    "im2col.2d": (FLOAT, partial(im2col, 2)),
    "pool_2d.max": (FLOAT, partial(pool_2d, "max")),
    "pool_2d.avg": (F32, partial(pool_2d, "avg")),
    "conv_transpose_1d": (FLOAT, conv_transpose_1d),
}
