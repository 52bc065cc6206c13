"""Sliding windows. Their settings are `(height, width)`, `(width,)` in 1-D, or one integer."""

import math
from collections.abc import Sequence

from .._dtypes import DTypeLike, Shape
from .._tensor import Tensor, TensorLike, as_tensor, build
from ._checks import F32, FLOATS, Check


def _positions(
    check: Check, x: Tensor, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Shape:
    """How many places a window takes on each of the last axes."""
    counts = tuple(
        (length + 2 * p - d * (k - 1) - 1) // s + 1
        for length, k, s, p, d in zip(
            x.shape[-len(kernel) :], kernel, stride, padding, dilation, strict=True
        )
    )
    rule = f"has no room for a window of {kernel} with padding {padding} and dilation {dilation}"
    check.shapes(min(*counts, *kernel, *x.shape[-len(kernel) :]) > 0, rule, x=x)
    return counts


def im2col(
    weights: TensorLike,
    x: TensorLike,
    stride: Sequence[int] | int = 1,
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    dtype: DTypeLike = "f32",
) -> Tensor:
    """The zero-padded patches of `x (N, C, H, W)` as rows: `(N, OH, OW, C * KH * KW)`.

    Of `weights (O, C, KH, KW)` only the shape is used; `mul_mat` then completes the convolution.
    In 1-D, `weights (O, C, KW)` and `x (N, C, W)` give `(N, OW, C * KW)`.
    """
    check = Check("im2col")
    weights, x = as_tensor(weights), check.tensor("x", x)
    fit = len(x.shape) == len(weights.shape) >= 3 and x.shape[1] == weights.shape[1]
    rule = "must be (O, C, KH, KW) and (N, C, H, W), or (O, C, KW) and (N, C, W)"
    check.shapes(fit, rule, weights=weights, x=x)
    kernel = weights.shape[2:]
    window = {
        "stride": check.integers("stride", stride, len(kernel), 1),
        "padding": check.integers("padding", padding, len(kernel)),
        "dilation": check.integers("dilation", dilation, len(kernel), 1),
    }
    shape = (x.shape[0], *_positions(check, x, kernel, **window), math.prod(weights.shape[1:]))
    kind = check.dtype(dtype, FLOATS, shape)
    return build("im2col", (weights, x), shape, kind, **window, dtype=kind)


def pool_2d(
    x: TensorLike,
    mode: str,
    kernel: Sequence[int] | int,
    stride: Sequence[int] | int | None = None,
    padding: Sequence[int] | int = 0,
) -> Tensor:
    """The "max" or "avg" of each window on the last two axes, as f32.

    `stride` is by default `kernel`. The maximum ignores padding; the average counts it as zeros.
    """
    check = Check("pool_2d")
    x = check.tensor("x", x)
    check.shapes(len(x.shape) >= 2, "must be (..., H, W)", x=x)
    mode = check.choice("mode", mode, "max", "avg")
    kernel = check.integers("kernel", kernel, 2, 1)
    stride = kernel if stride is None else check.integers("stride", stride, 2, 1)
    padding = check.integers("padding", padding, 2)
    check.arguments(
        mode == "avg" or (padding[0] < kernel[0] and padding[1] < kernel[1]),
        f"padding {padding} must be below kernel {kernel}, or some windows have no maximum",
    )
    shape = (*x.shape[:-2], *_positions(check, x, kernel, stride, padding, (1, 1)))
    return build(
        "pool_2d", (x,), shape, F32, mode=mode, kernel=kernel, stride=stride, padding=padding
    )


def conv_transpose_1d(weights: TensorLike, x: TensorLike, stride: int = 1) -> Tensor:
    """`out[o, l * stride + k] += weights[c, o, k] * x[c, l]`: `(O, (L - 1) * stride + K)` f32."""
    check = Check("conv_transpose_1d")
    weights, x = check.tensor("weights", weights), check.tensor("x", x)
    fit = (
        (len(weights.shape), len(x.shape)) == (3, 2)
        and weights.shape[0] == x.shape[0]
        and min(weights.shape[2], x.shape[1]) > 0
    )
    check.shapes(fit, "must be (C, O, K) and (C, L), with K and L above 0", weights=weights, x=x)
    stride = check.integer("stride", stride, 1)
    shape = (weights.shape[1], (x.shape[1] - 1) * stride + weights.shape[2])
    return build("conv_transpose_1d", (weights, x), shape, F32, stride=stride)
