import numpy as np

from ... import Tensor, ops
from .._draw import Draw
from .table import BLOCK, F32, FLOAT, PLAIN, WEIGHT, Graphs, variants

_TABLES = variants(["f32", "q4_0"], "even")


def repeat(d: Draw) -> Tensor:
    x = d.tensor(d.by_size((1,), (1, 64), (2, 3, 5), (3, 1, 77)))
    return ops.repeat(x, d.by_size((2, 3), (4, 64), (2, 4, 9, 10), (6, 33, 231)))


def upscale(d: Draw) -> Tensor:
    larger = d.by_size((2, 3, 5, 14), (2, 3, 10, 28), (3, 4, 7, 16), (2, 3, 33, 32))
    return ops.upscale(d.tensor((2, 3, 5, 14)), larger)


def concat(d: Draw) -> Tensor:
    shape = d.shape()
    axis = d.by_size(0, 1, d.integer(0, 3), 0)
    other = (*shape[:axis], d.by_size(0, 64, 3, 2), *shape[axis + 1 :])
    return ops.concat(d.tensor(shape), d.tensor(other), axis)


def pad(d: Draw) -> Tensor:
    shape = d.shape()
    return ops.pad(d.tensor(shape), [(d.integer(0, 2), d.integer(0, 2)) for _ in shape])


def pad_reflect_1d(d: Draw) -> Tensor:
    x = d.tensor((*d.shape()[:-1], d.row() + 4))
    return ops.pad_reflect_1d(x, d.integer(1, 4), d.integer(0, 4))


def acc(d: Draw) -> Tensor:
    shape = d.shape()
    box = tuple(d.integer(1, length) for length in shape)
    offset = [d.integer(0, length - inner) for length, inner in zip(shape, box, strict=True)]
    return ops.acc(d.tensor(shape), d.tensor(box), offset)


def get_rows(d: Draw) -> Tensor:
    outer, count = d.batch(), d.by_size(1, 16, 13, 40)
    indices = d.indices((*outer, d.by_size(1, 8, 5, 50)), count)
    return ops.get_rows(d.tensor((*outer, count, d.row())), indices)


def set_rows(d: Draw) -> Tensor:
    outer, count, length = d.by_size((), (2,), (2, 4), (2,)), d.by_size(2, 8, 5, 40), d.row()
    order = d.rng.random((*d.by_size((), (), (1, 2), (2,)), count)).argsort()
    indices = d.of(order[..., : count // 2], d.by_size("i32", "i64", d.pick("i32", "i64"), "i32"))
    rows = d.tensor((*outer, count // 2, length), "f32")
    return ops.set_rows(d.tensor((*outer, count, length)), rows, indices)


def get_stray_row(d: Draw, index: int) -> Tensor:
    return ops.get_rows(d.tensor((8, 32)), d.of(np.array([1, index]), "i32"))


def set_stray_row(d: Draw, index: int) -> Tensor:
    rows = d.tensor((2, 32), "f32")
    return ops.set_rows(d.tensor((8, 32)), rows, d.of(np.array([1, index]), "i32"))


GRAPHS: Graphs = {
    "cont": (PLAIN + BLOCK, lambda d: ops.cont(d.tensor(d.shape()))),
    "cast.to-f32": (PLAIN + WEIGHT, lambda d: ops.cast(d.tensor(d.shape()), "f32")),
    "cast.from-f32": (PLAIN + BLOCK, lambda d: ops.cast(d.tensor(d.shape(), "f32"), d.dtype)),
    "quantize": (BLOCK, lambda d: ops.quantize(d.tensor(d.shape(), "f32"), d.dtype)),
    "repeat": (PLAIN, repeat),
    "upscale": (FLOAT, upscale),
    "concat": (PLAIN, concat),
    "pad": (PLAIN, pad),
    "pad_reflect_1d": (FLOAT, pad_reflect_1d),
    "acc": (FLOAT, acc),
    "get_rows": (F32 + WEIGHT + variants(["i32"], "ragged"), get_rows),
    "get_rows.index-too-large": (_TABLES, lambda d: get_stray_row(d, 8)),
    "get_rows.index-negative": (_TABLES, lambda d: get_stray_row(d, -1)),
    "set_rows": (FLOAT + BLOCK, set_rows),
    "set_rows.index-too-large": (_TABLES, lambda d: set_stray_row(d, 8)),
    "set_rows.index-negative": (_TABLES, lambda d: set_stray_row(d, -1)),
}
