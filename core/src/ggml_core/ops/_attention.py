"""Masks, softmax and attention."""

from .._dtypes import Shape
from .._tensor import Tensor, TensorLike, build
from ._checks import F32, I32, INDICES, WEIGHTS, Check, divides, padded
from ._movement import cast


def _mask(check: Check, mask: TensorLike | None, scores: Shape, max_bias: float) -> Tensor | None:
    if mask is None:
        check.arguments(max_bias == 0, "max_bias needs a mask, which carries the distances")
        return None
    mask = check.tensor("mask", mask)
    *outer, rows, columns = padded(mask.shape)
    fit = divides(tuple(outer), scores[:2]) and rows >= scores[2] and columns == scores[3]
    rule = (
        f"does not fit scores {scores}: it needs their columns, at least their rows, and leading "
        "lengths that divide theirs"
    )
    check.shapes(fit, rule, mask=mask)
    return mask


def diag_mask_inf(x: TensorLike, n_past: int = 0) -> Tensor:
    """`x` with `-inf` where `column > row + n_past`, on the last two axes."""
    check = Check("diag_mask_inf")
    x = check.tensor("x", x)
    return build("diag_mask_inf", (x,), x.shape, x.dtype, n_past=check.integer("n_past", n_past))


def soft_max(
    x: TensorLike, mask: TensorLike | None = None, scale: float = 1.0, max_bias: float = 0.0
) -> Tensor:
    """The softmax of each row of `x * scale + slope * mask`, for `x (B, H, N, S)`.

    The mask's first `N` rows are used, and its leading axes are tiled. Each head's slope is 1, or
    ALiBi's if `max_bias` is above 0. A fully masked row gives zeros.
    """
    check = Check("soft_max")
    x = check.tensor("x", x)
    scale, max_bias = check.number("scale", scale), check.number("max_bias", max_bias, 0)
    mask = _mask(check, mask, padded(x.shape), max_bias)
    return build("soft_max", (x, mask), x.shape, x.dtype, scale=scale, max_bias=max_bias)


def flash_attn_ext(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    mask: TensorLike | None = None,
    scale: float | None = None,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    *,
    length: TensorLike | None = None,
) -> Tensor:
    """Attention of `q (B, H, N, D)` over `k (B, Hkv, S, D)` and `v (B, Hkv, S, Dv)`.

    Gives `(B, N, H, Dv)` f32. The heads of `k` and `v`, which may be quantized, are grouped to
    `H`. Scores are `scale * q @ k.T`, by default with `1 / sqrt(D)`; a `logit_softcap` `c` makes
    them `c * tanh(scores / c)`. `mask` and `max_bias` are those of `soft_max`.

    `length` holds one integer, read at run time: only that many keys count. A mask must hide the
    others too, since a device may go by the mask alone.
    """
    check = Check("flash_attn_ext")
    q, k, v = check.tensor("q", q), check.tensor("k", k, WEIGHTS), check.tensor("v", v, WEIGHTS)
    batch, heads, queries, width = padded(q.shape)
    fit = (
        min(len(q.shape), len(k.shape)) >= 3
        and k.shape[:-1] == v.shape[:-1]
        and k.shape[-1] == width > 0
        and divides(k.shape[:-2], (batch, heads))
    )
    rule = "must be (B, H, N, D), (B, Hkv, S, D) and (B, Hkv, S, Dv), with Hkv dividing H"
    check.shapes(fit, rule, q=q, k=k, v=v)
    params = {
        "scale": width**-0.5 if scale is None else check.number("scale", scale),
        "max_bias": check.number("max_bias", max_bias, 0),
        "logit_softcap": check.number("logit_softcap", logit_softcap),
    }
    mask = _mask(check, mask, (batch, heads, queries, k.shape[-2]), max_bias)
    if length is not None:
        length = check.tensor("length", length, INDICES)
        check.shapes(length.shape == (1,), "must be (1,)", length=length)
        length = length if length.dtype is I32 else cast(length, I32)
    shape = (*q.shape[:-3], queries, heads, v.shape[-1])
    return build("flash_attn_ext", (q, k, v, mask, length), shape, F32, **params)
