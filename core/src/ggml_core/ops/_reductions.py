"""Ops that sum, order or normalize. A row is the last axis."""

from .._tensor import Tensor, TensorLike, build
from ._checks import I32, I64, Check


def _normalize(name: str, x: TensorLike, eps: float, **params: int) -> Tensor:
    check = Check(name)
    x = check.tensor("x", x)
    return build(name, (x,), x.shape, x.dtype, **params, eps=check.number("eps", eps, 0))


def _filled_rows(name: str, x: TensorLike) -> Tensor:
    check = Check(name)
    x = check.tensor("x", x)
    check.shapes(x.shape[-1] > 0 or 0 in x.shape[:-1], "must not have empty rows", x=x)
    return x


def norm(x: TensorLike, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps)` in each row."""
    return _normalize("norm", x, eps)


def rms_norm(x: TensorLike, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps)` in each row. A row of zeros stays so, even if `eps` is 0."""
    return _normalize("rms_norm", x, eps)


def group_norm(x: TensorLike, n_groups: int, eps: float = 1e-5) -> Tensor:
    """`norm` over each run of `ceil(C / n_groups)` channels of `x (..., C, H, W)`."""
    n_groups = Check("group_norm").integer("n_groups", n_groups, 1)
    return _normalize("group_norm", x, eps, n_groups=n_groups)


def sum(x: TensorLike) -> Tensor:
    """The sum of all values: `(1,)`."""
    x = Check("sum").tensor("x", x)
    return build("sum", (x,), (1,), x.dtype)


def sum_rows(x: TensorLike) -> Tensor:
    """The sum of each row: `(..., 1)`."""
    x = Check("sum_rows").tensor("x", x)
    return build("sum_rows", (x,), (*x.shape[:-1], 1), x.dtype)


def mean(x: TensorLike) -> Tensor:
    """The mean of each row: `(..., 1)`."""
    x = _filled_rows("mean", x)
    return build("mean", (x,), (*x.shape[:-1], 1), x.dtype)


def argmax(x: TensorLike) -> Tensor:
    """The index of each row's first maximum, as i32: `(R,)` for `x (R, C)`."""
    x = _filled_rows("argmax", x)
    return build("argmax", (x,), x.shape[:-1] or (1,), I32)


def argsort(x: TensorLike, descending: bool = False) -> Tensor:
    """The i32 indices that sort each row. Equal values keep their order."""
    check = Check("argsort")
    x = check.tensor("x", x)
    check.arguments(descending in (True, False), f"descending must be a bool, not {descending!r}")
    return build("argsort", (x,), x.shape, I32, descending=bool(descending))


def count_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """In how many places two i32 tensors agree: `(1,)` i64."""
    check = Check("count_equal")
    a, b = check.tensor("a", a, (I32,)), check.tensor("b", b, (I32,))
    check.shapes(a.shape == b.shape, "must have the same shape", a=a, b=b)
    return build("count_equal", (a, b), (1,), I64)
