"""Broadcasts and index checks that the formulas share."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from .._dtypes import Array, Shape
from .._errors import IndexRangeError

Formulas: TypeAlias = dict[str, Callable[..., Array]]
"""By op name. A formula takes float64 or integer arrays, then the op's parameters by name. Its
result is reshaped and rounded for it."""


def ranked(x: Array, rank: int = 4) -> Array:
    """`x` with axes of length 1 added in front, or taken away."""
    return x.reshape(((1,) * rank + x.shape)[-rank:])


def tiled(x: Array, shape: Shape) -> Array:
    x = ranked(x, len(shape))
    return np.tile(x, [n // m if m else 1 for m, n in zip(x.shape, shape, strict=True)])


def grouped(x: Array, outer: Shape) -> Array:
    """Matrices `x` with their two leading axes grouped to `outer`, or left to broadcast."""
    x = ranked(x)
    for axis, length in enumerate(outer):
        if 1 < x.shape[axis] < length:
            x = np.repeat(x, length // x.shape[axis], axis)
    return x


def in_range(op: str, indices: Array, count: int) -> Array:
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.size:
        raise IndexRangeError(f"{op}: index {outside[0]} must lie in 0 to {count - 1}")
    return indices
