"""Matrix products. Weights may have any float or block type."""

from .._errors import DTypeError
from .._tensor import Tensor, TensorLike, build
from ._checks import F32, WEIGHTS, Check, divides, padded


def mul_mat(weights: TensorLike, x: TensorLike) -> Tensor:
    """`x @ weights.T` for `weights (..., M, K)` and `x (..., N, K)`: `(..., N, M)` f32.

    The leading axes of `weights` are grouped to those of `x`.
    """
    check = Check("mul_mat")
    if isinstance(x, Tensor) and x.dtype.is_quantized:
        raise DTypeError(
            f"mul_mat: x is {x.dtype}, but only the weights may be quantized, and they come "
            "first; swap the operands, or cast x to f32"
        )
    weights, x = check.tensor("weights", weights, WEIGHTS), check.tensor("x", x)
    rule = "must share their last dimension"
    check.shapes(weights.shape[-1] == x.shape[-1], rule, weights=weights, x=x)
    rule = "do not fit: each leading length of weights must divide that of x"
    check.shapes(divides(weights.shape[:-2], x.shape[:-2]), rule, weights=weights, x=x)
    return build("mul_mat", (weights, x), (*x.shape[:-1], padded(weights.shape)[-2]), F32)


def mul_mat_id(experts: TensorLike, x: TensorLike, ids: TensorLike) -> Tensor:
    """`experts[ids[t, u]] @ x[t, u]` for each token `t` and each expert `u` that it uses.

    Takes `experts (E, M, K)`, `x (T, U or 1, K)` and `ids (T, U)`, and gives `(T, U, M)` f32. An
    id outside the experts raises `IndexRangeError`.
    """
    check = Check("mul_mat_id")
    experts, x = check.tensor("experts", experts, WEIGHTS), check.tensor("x", x)
    check.shapes(len(experts.shape) == 3, "must be (E, M, K)", experts=experts)
    count, rows, length = experts.shape
    ids = check.indices("ids", ids, count)
    fit = len(ids.shape) == 2 and x.shape in ((*ids.shape, length), (ids.shape[0], 1, length))
    rule = "must be (E, M, K), (T, U or 1, K) and (T, U)"
    check.shapes(fit, rule, experts=experts, x=x, ids=ids)
    return build("mul_mat_id", (experts, x, ids), (*ids.shape, rows), F32)
