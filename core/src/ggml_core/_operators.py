"""Python's operators, with NumPy's meaning, in terms of ggml's ops."""

from collections.abc import Callable

import numpy as np

from . import ops
from ._dtypes import Shape, as_values
from ._errors import ShapeError
from ._tensor import Tensor, TensorLike, as_tensor


def elementwise(
    op: Callable[[Tensor, Tensor], Tensor], left: TensorLike, right: TensorLike
) -> Tensor:
    """ggml never grows the left operand, while NumPy broadcasts both."""
    a, b = _number(left, right), _number(right, left)
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ShapeError(
            f"{op.__name__}: shapes {a.shape} and {b.shape} do not broadcast; reshape one of "
            f"them, or call ops.{op.__name__} to tile the second"
        ) from None
    return op(_grown(a, shape), b)


def matmul(first: TensorLike, second: TensorLike) -> Tensor:
    left, right = _number(first, second), _number(second, first)
    if right.ndim == 1:
        product = matmul(left, right[:, None])
        return product.reshape(product.shape[:-1])
    if left.ndim == 1:
        product = matmul(left[None], right)
        return product.reshape(*product.shape[:-2], product.shape[-1])
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        batch = None
    if batch is None or left.shape[-1] != right.shape[-2]:
        raise ShapeError(
            f"cannot multiply {left.shape} @ {right.shape}: the last axis of the first must match "
            "the rows of the second, and the axes before must broadcast; for weights use x @ w.T"
        )
    weights = right._transpose_of
    if weights is None:
        weights = right.transpose(*range(right.ndim - 2), -1, -2)
    if left.dtype.numpy is None:  # `w @ x`: only mul_mat's first operand may be in blocks
        rows = _grown(weights, (*batch, *weights.shape[-2:]))
        return ops.mul_mat(left, rows).transpose(*range(len(batch)), -1, -2)
    return ops.mul_mat(weights, _grown(left, (*batch, *left.shape[-2:])))


def _number(value: TensorLike, partner: TensorLike) -> Tensor:
    """Scalars and integer arrays take the type of the float tensor that they meet."""
    if isinstance(value, Tensor):
        return value
    values = as_values(value)
    dtype = as_tensor(partner).dtype
    if not dtype.is_integer and (np.ndim(value) == 0 or values.dtype.kind != "f"):
        values = values.astype(dtype.numpy or np.float32)
    return as_tensor(values)


def _grown(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.shape == shape:
        return tensor
    if (1,) * (len(shape) - tensor.ndim) + tensor.shape == shape:
        return tensor.reshape(shape)
    return ops.repeat(tensor, shape)
