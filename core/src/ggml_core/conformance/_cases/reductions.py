from ... import Tensor, ops
from .._draw import Draw
from .table import F32, FLOAT, ONCE, SIZES, VIEWS, Graphs, variants


def eps(d: Draw) -> float:
    return d.by_size(1e-5, 1e-6, 1e-5, 0.5)


def group_norm(d: Draw) -> Tensor:
    x = d.tensor((2, d.by_size(1, 8, 13, 32), 3, d.integer(2, 9)))
    return ops.group_norm(x, d.by_size(1, 4, 4, 5), eps(d))


def ties(d: Draw) -> Tensor:
    return d.of(d.rng.integers(3, size=d.shape(2)))


def count_equal(d: Draw) -> Tensor:
    a, b = d.rng.integers(3, size=(2, *d.shape()))
    return ops.count_equal(d.of(a), d.of(b))


GRAPHS: Graphs = {
    "norm": (FLOAT, lambda d: ops.norm(d.tensor(d.shape()), eps(d))),
    "norm.far-mean": (ONCE, lambda d: ops.norm(d.tensor(d.shape(), None, 99, 101))),
    "rms_norm": (FLOAT, lambda d: ops.rms_norm(d.tensor(d.shape()), eps(d))),
    "rms_norm.faint": (ONCE, lambda d: ops.rms_norm(d.tensor(d.shape(), None, 0, 1e-3))),
    "group_norm": (FLOAT, group_norm),
    "sum": (FLOAT, lambda d: ops.sum(d.tensor(d.shape(), None, -0.5, 1))),
    "sum.empty": (ONCE, lambda d: ops.sum(d.tensor((3, 0)))),
    "sum_rows": (FLOAT, lambda d: ops.sum_rows(d.tensor(d.shape()))),
    "mean": (FLOAT, lambda d: ops.mean(d.tensor(d.shape()))),
    "argmax": (FLOAT, lambda d: ops.argmax(d.tensor(d.shape(2)))),
    "argmax.ties": (ONCE, lambda d: ops.argmax(ties(d))),
    "argsort": (FLOAT, lambda d: ops.argsort(d.tensor(d.shape()))),
    "argsort.descending": (F32, lambda d: ops.argsort(d.tensor(d.shape()), descending=True)),
    "argsort.ties": (ONCE, lambda d: ops.argsort(ties(d), descending=True)),
    "count_equal": (variants(["i32"], *SIZES, *VIEWS), count_equal),
}
