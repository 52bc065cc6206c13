import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._dtypes import Array, DType, Shape
from .axes import Formulas


def windows(
    x: Array, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, fill: float = 0
) -> Array:
    """`x (..., H, W)` as `(..., OH, OW, KH, KW)`, or the like in 1-D."""
    outer = x.ndim - len(kernel)
    x = np.pad(x, [(p, p) for p in (0,) * outer + padding], constant_values=fill)
    spans = tuple(d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True))
    every = sliding_window_view(x, spans, tuple(range(outer, x.ndim)))
    return every[tuple(slice(None, None, step) for step in (1,) * outer + stride + dilation)]


def im2col(
    weights: Array, x: Array, stride: Shape, padding: Shape, dilation: Shape, dtype: DType
) -> Array:
    return np.moveaxis(windows(x, weights.shape[2:], stride, padding, dilation), 1, x.ndim - 1)


def pool_2d(x: Array, mode: str, kernel: Shape, stride: Shape, padding: Shape) -> Array:
    reduce, fill = (np.max, -np.inf) if mode == "max" else (np.mean, 0)
    return np.asarray(reduce(windows(x, kernel, stride, padding, (1, 1), fill), axis=(-2, -1)))


def conv_transpose_1d(weights: Array, x: Array, stride: int) -> Array:
    _, outputs, taps = weights.shape
    span = (x.shape[1] - 1) * stride + 1
    result = np.zeros((outputs, span + taps - 1))
    for tap in range(taps):
        result[:, tap : tap + span : stride] += weights[..., tap].T @ x
    return result


FORMULAS: Formulas = {
    "im2col": im2col,
    "pool_2d": pool_2d,
    "conv_transpose_1d": conv_transpose_1d,
}
