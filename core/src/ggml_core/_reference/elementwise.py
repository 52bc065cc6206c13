import math

import numpy as np

from .._dtypes import Array
from .axes import Formulas, tiled

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip((x + 3) / 6, 0, 1))


def swiglu(gate: Array, up: Array | None) -> Array:
    if up is None:
        gate, up = np.split(gate, 2, axis=-1)
    return np.asarray(gate * sigmoid(gate) * up)


FORMULAS: Formulas = {
    "add": lambda a, b: a + tiled(b, a.shape),
    "sub": lambda a, b: a - tiled(b, a.shape),
    "mul": lambda a, b: a * tiled(b, a.shape),
    "div": lambda a, b: a / tiled(b, a.shape),
    "add1": np.add,
    "sqr": np.square,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "log": np.log,
    "exp": np.exp,
    "abs": np.abs,
    "neg": np.negative,
    "sgn": np.sign,
    "step": lambda x: x > 0,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x: x * hardsigmoid(x),
    "leaky_relu": lambda x, negative_slope: np.where(x > 0, x, x * negative_slope),
    "scale": lambda x, factor: x * factor,
    "clamp": lambda x, low, high: np.clip(x, low, high),
    "swiglu": swiglu,
}
