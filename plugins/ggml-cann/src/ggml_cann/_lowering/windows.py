"""Sliding windows."""

import numpy as np

import ggml_core as gg

from .emitter import Emitter, Lowerings, in_f32, require
from .products import KEEP_TYPE
from .views import Format, Planes, Shape, View

_LOWEST_F32 = float(np.finfo(np.float32).min)
_MAX_TAPS = 255


def im2col(
    e: Emitter,
    out: View,
    weights: View | Planes,
    x: View,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    dtype: gg.DType,
) -> None:
    kernel = weights.shape[2:]
    if len(kernel) == 1:
        x = x.reshape(*x.shape[:2], 1, -1)
        kernel, stride, padding, dilation = (
            (1, *kernel),
            (1, *stride),
            (0, *padding),
            (1, *dilation),
        )
    columns = out.reshape(out.shape[0], -1, out.shape[-1]).swapaxes()
    with e.result(columns, x.dtype) as y:
        e.call("Im2col", x, kernel, dilation, padding, stride, y)


def pool_2d(
    e: Emitter, out: View, x: View, mode: str, kernel: Shape, stride: Shape, padding: Shape
) -> None:
    require(not e.chip.is_310p, f"the {e.chip} pools only in f16")
    x = x.ranked()
    if any(padding):  # the operators' own padding is at most half a kernel
        rows, columns = padding
        shape = (*x.shape[:2], x.shape[2] + 2 * rows, x.shape[3] + 2 * columns)
        fill = _LOWEST_F32 if mode == "max" else 0.0
        x = e.apply("ConstantPadNd", x, (columns, columns, rows, rows), fill, shape=shape)
    x, out = e.dense(x).formatted(Format.NCHW), out.ranked().formatted(Format.NCHW)
    if mode == "max":
        e.call("MaxPool", x, kernel, stride, 0, (0, 0, 0, 0), (1, 1), 0, out)
    else:
        e.call("AvgPool2d", x, kernel, stride, (0, 0), False, True, 0, KEEP_TYPE, out)


def conv_transpose_1d(e: Emitter, out: View, weights: View, x: View, stride: int) -> None:
    require(not e.chip.is_310p, f"the {e.chip} convolves only in f16")
    x = e.dense(x).ranked(3).formatted(Format.NCL)
    e.call("InplaceZero", out)
    for start in range(0, weights.shape[2], _MAX_TAPS):
        with e.scope():
            taps = e.dense(weights[..., start : start + _MAX_TAPS]).formatted(Format.NCL)
            length = (x.shape[2] - 1) * stride + taps.shape[2]
            part = e.temporary((1, out.shape[0], length))
            window = ([stride], [0], [1], True, [0], 1)  # transposed, unpadded, in one group
            e.call("Convolution", x, taps, None, *window, part.formatted(Format.NCL), KEEP_TYPE)
            e.call("InplaceAdd", out[:, start : start + length], part[0], 1.0)


LOWERINGS: Lowerings = {
    "im2col": im2col,
    "pool_2d": in_f32(pool_2d),
    "conv_transpose_1d": in_f32(conv_transpose_1d),
}
