"""Ops that copy, convert and rearrange values."""

from collections.abc import Sequence

import numpy as np

from .._dtypes import DTypeLike
from .._tensor import Tensor, TensorLike, as_tensor, build, build_in_place
from ._checks import ENCODABLE, F32, FLOATS, I32, PLAIN, WEIGHTS, Check, divides, padded


def cont(x: TensorLike) -> Tensor:
    """A contiguous copy, of any type."""
    x = as_tensor(x)
    return build("cont", (x,), x.shape, x.dtype)


def cast(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """A copy in another type.

    Floats round to nearest, ties to even. On the way to an integer type they are cut toward zero
    and saturate, and NaN gives 0; integers wrap around.
    """
    x = as_tensor(x)
    types = PLAIN + ENCODABLE
    kind = Check("cast").dtype(dtype, (x.dtype,) if x.dtype == dtype else types, x.shape)
    return build("cast", (x,), x.shape, kind, dtype=kind)


def quantize(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """`x` in a block type, with the very bytes that ggml's quantizer writes."""
    check = Check("quantize")
    x = check.tensor("x", x)
    kind = check.dtype(dtype, ENCODABLE + FLOATS, x.shape)
    return build("quantize", (x,), x.shape, kind, dtype=kind)


def repeat(x: TensorLike, shape: Sequence[int]) -> Tensor:
    """`x` tiled to `shape`, which may have more axes."""
    check = Check("repeat")
    x = check.tensor("x", x, PLAIN)
    shape = check.shape(shape, x)
    check.shapes(divides(x.shape, shape), f"cannot be tiled to {shape}: lengths must divide", x=x)
    return build("repeat", (x,), shape, x.dtype, shape=shape)


def upscale(x: TensorLike, shape: Sequence[int]) -> Tensor:
    """`x` resized to `shape`: on each axis, output `i` reads input `i * n_in // n_out`."""
    check = Check("upscale")
    x = check.tensor("x", x, PLAIN)
    shape = check.shape(shape, x)
    check.shapes(0 in shape or 0 not in x.shape, f"is empty, and cannot fill {shape}", x=x)
    return build("upscale", (x,), shape, x.dtype, shape=shape)


def concat(a: TensorLike, b: TensorLike, axis: int = 0) -> Tensor:
    """`a` followed by `b` along `axis`. Both have one type."""
    check = Check("concat")
    a = check.tensor("a", a, PLAIN)
    b = check.tensor("b", b, (a.dtype,))
    rank = len(a.shape)
    axis = check.integer("axis", axis, -rank, rank - 1) % rank
    before, after = a.shape[:axis], a.shape[axis + 1 :]
    fit = len(b.shape) == rank and (b.shape[:axis], b.shape[axis + 1 :]) == (before, after)
    check.shapes(fit, f"may differ on axis {axis} only", a=a, b=b)
    shape = (*before, a.shape[axis] + b.shape[axis], *after)
    return build("concat", (a, b), shape, a.dtype, axis=axis)


def pad(x: TensorLike, pads: Sequence[Sequence[int]]) -> Tensor:
    """`x` with zeros around it. `pads` has one `(before, after)` for each axis."""
    check = Check("pad")
    x = check.tensor("x", x, PLAIN)
    fit = np.iterable(pads) and len(pads) == len(x.shape)
    check.shapes(fit, f"needs one (before, after) for each axis, not {pads!r}", x=x)
    pads = tuple(check.integers("each of pads", pair, 2) for pair in pads)
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, pads, strict=True))
    return build("pad", (x,), shape, x.dtype, pads=pads)


def pad_reflect_1d(x: TensorLike, before: int = 0, after: int = 0) -> Tensor:
    """Each row extended by its mirror image, without repeating the values at its ends."""
    check = Check("pad_reflect_1d")
    x = check.tensor("x", x, PLAIN)
    *outer, length = x.shape
    most = max(length - 1, 0)
    before, after = check.integer("before", before, 0, most), check.integer("after", after, 0, most)
    shape = (*outer, before + length + after)
    return build("pad_reflect_1d", (x,), shape, x.dtype, before=before, after=after)


def acc(a: TensorLike, b: TensorLike, offset: Sequence[int] | int = 0) -> Tensor:
    """A copy of `a` with `b` added to the box that starts at `offset`, one index per axis."""
    check = Check("acc")
    a, b = check.tensor("a", a), check.tensor("b", b)
    rank = len(a.shape)
    offset = check.integers("offset", offset, rank)
    fit = len(b.shape) <= rank and all(
        start + length <= limit
        for start, length, limit in zip(offset, padded(b.shape, rank), a.shape, strict=True)
    )
    check.shapes(fit, f"do not fit: at offset {offset}, b must lie inside a", a=a, b=b)
    return build("acc", (a, b), a.shape, a.dtype, offset=offset)


def get_rows(table: TensorLike, indices: TensorLike) -> Tensor:
    """Rows of `table (..., R, C)` at `indices (..., N)`, decoded: `(..., N, C)` f32.

    An i32 table stays i32. An index outside the table raises `IndexRangeError`.
    """
    check = Check("get_rows")
    table = check.tensor("table", table, (*WEIGHTS, I32))
    *outer, count, length = padded(table.shape)
    indices = check.indices("indices", indices, count)
    fit = padded(indices.shape, 3)[:-1] == tuple(outer)
    rule = "must be (..., R, C) and (..., N), with the same leading axes"
    check.shapes(fit, rule, table=table, indices=indices)
    kind = I32 if table.dtype is I32 else F32
    return build("get_rows", (table, indices), (*indices.shape, length), kind)


def set_rows(table: TensorLike, rows: TensorLike, indices: TensorLike) -> Tensor:
    """Write `rows (..., N, C)` into `table (..., R, C)` at `indices (..., N)`, in place.

    Returns `table`. The indices are tiled over the leading axes. Of rows with one index, one wins:
    on `cpu` and `reference`, the last. An index outside the table raises `IndexRangeError`.
    """
    check = Check("set_rows")
    table = check.tensor("table", table, FLOATS + ENCODABLE)
    rows = check.tensor("rows", rows)
    *outer, count, length = padded(table.shape)
    indices = check.indices("indices", indices, count)
    *tiled, written = padded(indices.shape, 3)
    fit = padded(rows.shape) == (*outer, written, length) and len(tiled) == 2
    rule = "must be (..., R, C), (..., N, C) and (..., N)"
    fit = fit and divides(tuple(tiled), tuple(outer))
    check.shapes(fit, rule, table=table, rows=rows, indices=indices)
    return build_in_place("set_rows", (table, rows, indices))
