"""Ops that treat each value alone. They take f32, f16 and bf16, and keep the first one's type."""

import math

from .._tensor import Tensor, TensorLike, build
from ._checks import Check, divides


def _unary(name: str, x: TensorLike, **params: float) -> Tensor:
    x = Check(name).tensor("x", x)
    return build(name, (x,), x.shape, x.dtype, **params)


def _binary(name: str, a: TensorLike, b: TensorLike) -> Tensor:
    check = Check(name)
    a, b = check.tensor("a", a), check.tensor("b", b)
    rule = "do not fit: each length of b must divide that of a, which never grows"
    check.shapes(divides(b.shape, a.shape), rule, a=a, b=b)
    return build(name, (a, b), a.shape, a.dtype)


def add(a: TensorLike, b: TensorLike) -> Tensor:
    """`a + b`, with `b` tiled to the shape of `a`."""
    return _binary("add", a, b)


def sub(a: TensorLike, b: TensorLike) -> Tensor:
    """`a - b`, with `b` tiled to the shape of `a`."""
    return _binary("sub", a, b)


def mul(a: TensorLike, b: TensorLike) -> Tensor:
    """`a * b`, with `b` tiled to the shape of `a`."""
    return _binary("mul", a, b)


def div(a: TensorLike, b: TensorLike) -> Tensor:
    """`a / b`, with `b` tiled to the shape of `a`."""
    return _binary("div", a, b)


def add1(a: TensorLike, b: TensorLike) -> Tensor:
    """`a + b`, where `b` holds one value."""
    check = Check("add1")
    a, b = check.tensor("a", a), check.tensor("b", b)
    check.shapes(math.prod(b.shape) == 1, "must hold one value; use add for more", b=b)
    return build("add1", (a, b), a.shape, a.dtype)


def sqr(x: TensorLike) -> Tensor:
    """`x * x`."""
    return _unary("sqr", x)


def sqrt(x: TensorLike) -> Tensor:
    """The square root."""
    return _unary("sqrt", x)


def sin(x: TensorLike) -> Tensor:
    """The sine."""
    return _unary("sin", x)


def cos(x: TensorLike) -> Tensor:
    """The cosine."""
    return _unary("cos", x)


def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    return _unary("log", x)


def exp(x: TensorLike) -> Tensor:
    """`e ** x`, which overflows to infinity."""
    return _unary("exp", x)


def abs(x: TensorLike) -> Tensor:
    """The magnitude."""
    return _unary("abs", x)


def neg(x: TensorLike) -> Tensor:
    """`-x`."""
    return _unary("neg", x)


def sgn(x: TensorLike) -> Tensor:
    """-1, 0 or 1, by the sign of `x`."""
    return _unary("sgn", x)


def step(x: TensorLike) -> Tensor:
    """1 where `x > 0`, else 0."""
    return _unary("step", x)


def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return _unary("tanh", x)


def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`."""
    return _unary("relu", x)


def elu(x: TensorLike) -> Tensor:
    """`x` where it is positive, else `exp(x) - 1`."""
    return _unary("elu", x)


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _unary("sigmoid", x)


def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    return _unary("silu", x)


def gelu(x: TensorLike) -> Tensor:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`."""
    return _unary("gelu", x)


def gelu_erf(x: TensorLike) -> Tensor:
    """`x / 2 * (1 + erf(x / sqrt(2)))`."""
    return _unary("gelu_erf", x)


def gelu_quick(x: TensorLike) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    return _unary("gelu_quick", x)


def hardsigmoid(x: TensorLike) -> Tensor:
    """`clip((x + 3) / 6, 0, 1)`."""
    return _unary("hardsigmoid", x)


def hardswish(x: TensorLike) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _unary("hardswish", x)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `x * negative_slope`."""
    slope = Check("leaky_relu").number("negative_slope", negative_slope)
    return _unary("leaky_relu", x, negative_slope=slope)


def scale(x: TensorLike, factor: float) -> Tensor:
    """`x * factor`."""
    return _unary("scale", x, factor=Check("scale").number("factor", factor))


def clamp(x: TensorLike, low: float = -math.inf, high: float = math.inf) -> Tensor:
    """`x`, limited to the range from `low` to `high`."""
    check = Check("clamp")
    low = -math.inf if low == -math.inf else check.number("low", low)
    high = math.inf if high == math.inf else check.number("high", high, low)
    return _unary("clamp", x, low=low, high=high)


def swiglu(gate: TensorLike, up: TensorLike | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, the two are the halves of each row of `gate`."""
    check = Check("swiglu")
    gate = check.tensor("gate", gate)
    if up is None:
        *outer, length = gate.shape
        check.shapes(length % 2 == 0, "must have rows of even length, or come with up", gate=gate)
        return build("swiglu", (gate, None), (*outer, length // 2), gate.dtype)
    up = check.tensor("up", up)
    check.shapes(gate.shape == up.shape, "must have the same shape", gate=gate, up=up)
    return build("swiglu", (gate, up), gate.shape, gate.dtype)
