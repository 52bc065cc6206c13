from collections.abc import Callable
from functools import partial

from ... import Tensor, ops
from ..._dtypes import Shape
from .._draw import Draw
from .table import F32, FLOAT, ONCE, Graphs, variants

_SATURATING = ("tanh", "elu", "sigmoid", "silu", "gelu", "gelu_erf", "gelu_quick")
_PIECEWISE = ("abs", "neg", "sgn", "step", "relu", "hardsigmoid", "hardswish")
_SHORT = variants(["f32"], "even", "ragged", "ragged-permuted") + variants(["f16"], "ragged")
_BROADCASTS = {"same": FLOAT, "row": F32, "column": _SHORT, "tiled": _SHORT}


def unary(name: str, low: float, high: float, d: Draw) -> Tensor:
    values = d.rng.uniform(low, high, d.shape())
    if low < 0:
        values.flat[1::7] = 0
    result: Tensor = getattr(ops, name)(d.of(values))
    return result


def binary(op: Callable[[Tensor, Tensor], Tensor], broadcast: str, d: Draw) -> Tensor:
    shape: Shape = d.shape()
    others = {"same": shape, "row": shape[-1:], "column": (*shape[:-1], 1), "tiled": (2, 3, 5)}
    shape = (2, 4, 6, 10 * d.integer(1, 4)) if broadcast == "tiled" else shape
    b = d.tensor(others[broadcast], d.dtype if broadcast == "same" else "f32", 0.5, 1.5)
    return op(d.tensor(shape, None, 2, 5), b)


GRAPHS: Graphs = {
    **{
        f"{op.__name__}.{broadcast}": (forms, partial(binary, op, broadcast))
        for op in (ops.add, ops.sub, ops.mul, ops.div)
        for broadcast, forms in _BROADCASTS.items()
    },
    "add1": (FLOAT, lambda d: ops.add1(d.tensor(d.shape()), d.tensor((1,), "f32", 3, 4))),
    **{
        name: (FLOAT, partial(unary, name, -4, 5))
        for name in ("sqr", "sin", "cos", "exp", *_SATURATING, *_PIECEWISE)
    },
    **{f"{name}.wide": (ONCE, partial(unary, name, -150, 150)) for name in _SATURATING},
    **{name: (FLOAT, partial(unary, name, 2, 100)) for name in ("sqrt", "log")},
    "scale": (FLOAT, lambda d: ops.scale(d.tensor(d.shape()), d.number(-3, -0.1))),
    "clamp": (FLOAT, lambda d: ops.clamp(d.tensor(d.shape()), d.number(-1, 0), d.number(1, 2))),
    "leaky_relu": (FLOAT, lambda d: ops.leaky_relu(d.tensor(d.shape()), d.number(0.1, 0.5))),
    "swiglu": (FLOAT, lambda d: ops.swiglu(d.tensor(shape := d.shape()), d.tensor(shape))),
    "swiglu.halves": (FLOAT, lambda d: ops.swiglu(d.tensor((*d.shape()[:-1], 2 * d.row())))),
}
