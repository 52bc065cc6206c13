import numpy as np

from .._contract.op import Operand
from .._dtypes import Array, DType, Shape
from .axes import Formulas, in_range, ranked, tiled


def cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind == "i" or not dtype.is_integer:
        return x
    end = 2 ** (8 * dtype.block_bytes - 1)
    inside = np.where(np.abs(x) < end, x, 0).astype(np.int64)
    return np.select([x >= end, x <= -end], [np.int64(end - 1), np.int64(-end)], inside)


def upscale(x: Array, shape: Shape) -> Array:
    x = ranked(x, len(shape))
    return x[np.ix_(*(np.arange(n) * m // n for m, n in zip(x.shape, shape, strict=True)))]


def pad_reflect_1d(x: Array, before: int, after: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)], mode="reflect")


def acc(a: Array, b: Array, offset: Shape) -> Array:
    b = ranked(b, a.ndim)
    result = a.copy()
    result[tuple(slice(start, start + n) for start, n in zip(offset, b.shape, strict=True))] += b
    return result


def get_rows(table: Operand, indices: Operand) -> Array:
    stored = ranked(table.raw())
    chosen = in_range("get_rows", ranked(indices.numpy(), 3), stored.shape[2])
    batch, head, _ = np.indices(chosen.shape)
    rows = table.dtype.decode(stored[batch, head, chosen])
    return rows if table.dtype.is_integer else rows.astype(np.float32)


def set_rows(table: Operand, rows: Operand, indices: Operand) -> Array:
    stored = ranked(table.raw()).copy()
    new = ranked(table.dtype.encode(rows.numpy()))
    chosen = tiled(in_range("set_rows", indices.numpy(), stored.shape[2]), new.shape[:3])
    for batch, head, row in np.ndindex(chosen.shape):
        stored[batch, head, chosen[batch, head, row]] = new[batch, head, row]
    return stored


FORMULAS: Formulas = {
    "cast": cast,
    "quantize": cast,
    "repeat": tiled,
    "upscale": upscale,
    "concat": lambda a, b, axis: np.concatenate([a, b], axis),
    "pad": lambda x, pads: np.pad(x, pads),
    "pad_reflect_1d": pad_reflect_1d,
    "acc": acc,
}

ON_STORED_ROWS: Formulas = {"get_rows": get_rows, "set_rows": set_rows}
"""These take operands and return stored data, so that the other rows are never decoded."""
