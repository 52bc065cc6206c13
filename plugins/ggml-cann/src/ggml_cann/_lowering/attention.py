"""Masks, softmax and attention."""

import math

import numpy as np
from numpy.typing import NDArray

from .emitter import Emitter, Lowerings, in_f32, require
from .products import mul_mat
from .reductions import sum_rows
from .views import Planes, Shape, View, tiled

_HEAD_SIZE_UNIT = 16
_ANY_DISTANCE = 2**31 - 1


def diag_mask_inf(e: Emitter, out: View, x: View, n_past: int) -> None:
    out = out.ranked()
    hidden = np.arange(out.shape[3]) > np.arange(out.shape[2])[:, None] + n_past
    e.copy(out, x)
    e.call("InplaceMaskedFillScalar", out, e.constant(hidden, "bool"), -math.inf)


def _bias(e: Emitter, mask: View, scores: Shape, max_bias: float, dtype: str) -> View:
    """What a mask adds to scores of this shape: its rows, tiled and times ALiBi's slopes."""
    bias = e.temporary(scores, dtype)
    with e.scope(), e.result(bias, "f32" if max_bias else dtype) as wide:
        mask = e.converted(mask.ranked()[:, :, : scores[2]], wide.dtype)
        e.copy(*reversed(tiled(mask, wide)))
        if max_bias:
            e.call("InplaceMul", wide, e.constant(_slopes(scores[1], max_bias)[:, None, None]))
    return bias


def _slopes(heads: int, max_bias: float) -> NDArray[np.float64]:
    power = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(power) + 1.0, np.arange(heads - power) + 0.5])
    return 2.0 ** (-max_bias * steps / power)


def _fully_masked(e: Emitter, scores: View) -> View:
    """For each row, whether it is all `-inf`. The operators make NaN of it, and ggml zeros."""
    rows = (*scores.shape[:-1], 1)
    answer, count = e.temporary(rows, "bool"), e.temporary(rows)
    with e.scope():
        sum_rows(e, count, e.apply("EqTensor", scores, e.constant([-math.inf]), dtype="bool"))
    e.call("GtScalar", count, scores.shape[-1] - 0.5, answer)
    return answer


def soft_max(
    e: Emitter, out: View, x: View, mask: View | None, scale: float, max_bias: float
) -> None:
    out, scores = out.ranked(), e.apply("Muls", x.ranked(), scale)
    if mask is not None:
        with e.scope():
            e.call("InplaceAdd", scores, _bias(e, mask, scores.shape, max_bias, "f32"), 1.0)
    empty_rows = _fully_masked(e, scores)
    e.call("Softmax", scores, 3, out)
    e.call("InplaceMaskedFillScalar", out, empty_rows, 0.0)


def flash_attn_ext(
    e: Emitter,
    out: View,
    q: View,
    k: View | Planes,
    v: View | Planes,
    mask: View | None,
    length: View | None,
    scale: float,
    max_bias: float,
    logit_softcap: float,
) -> None:
    require(mask is not None or length is None, "CANN's attention goes by a mask, not a length")
    out, q, k, v = out.ranked(), q.ranked(), k.ranked(), v.ranked()
    if isinstance(k, View) and isinstance(v, View) and not logit_softcap and _fuses(e, q, k, v):
        _fused(e, out, q, k, v, mask, scale, max_bias)
        return
    scores = e.temporary((*q.shape[:3], k.shape[2]))
    with e.scope():
        mul_mat(e, scores, e.converted(k), q)
    if logit_softcap:
        e.call("InplaceMuls", scores, scale / logit_softcap)
        scores, scale = e.apply("Tanh", scores), logit_softcap
    with e.scope():
        soft_max(e, scores, scores, mask, scale, max_bias)
    with e.result(out.swapaxes(1, 2)) as y:
        mul_mat(e, y, e.converted(v).swapaxes(), scores)


def _fuses(e: Emitter, q: View, k: View, v: View) -> bool:
    """Whether the vendor's fused operator takes these."""
    batches, heads, _, size = q.shape
    return (
        not e.chip.is_310p
        and "FusedInferAttentionScoreV2" in e.operators
        and k.dtype == v.dtype == "f16"
        and v.shape[3] == size <= 512
        and k.shape[0] == batches <= 65536
        and heads <= min(256, 64 * k.shape[1])
    )


def _fused_bias(e: Emitter, mask: View, scores: Shape, max_bias: float) -> tuple[View, View]:
    batches = 1 if mask.ranked().shape[0] == 1 else scores[0]
    bias = _bias(e, mask, (batches, *scores[1:]), max_bias, "f16")
    return bias, _fully_masked(e, bias)


def _fused(
    e: Emitter,
    out: View,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    scale: float,
    max_bias: float,
) -> None:
    _, heads, queries, size = q.shape
    _, kv_heads, keys, _ = k.shape
    bias = empty_rows = None
    if mask is not None:
        bias, empty_rows = e.once(_fused_bias, mask, (*q.shape[:3], keys), max_bias)
    q, k, v = (_by_position(e, each) for each in (q, k, v))
    y = e.temporary(q.shape, "f16")
    e.call(
        "FusedInferAttentionScoreV2",
        *(q, k, v, bias),
        *[None] * 20,  # no boolean mask, lengths, quantization, paging or shared prefix
        *(heads, scale, _ANY_DISTANCE, _ANY_DISTANCE, "BSND", kv_heads),
        0,  # sparseMode
        0 if queries == 1 else 2,  # innerPrecise: full precision, in the form each size takes
        *(0, 0, False, 0, 0),  # no paging, quantization or log-sum-exp
        *(y, None),
    )
    e.copy(out, y[..., :size])
    if empty_rows is not None:
        e.call("InplaceMaskedFillScalar", out, empty_rows.swapaxes(1, 2), 0.0)


def _by_position(e: Emitter, x: View) -> View:
    """`(B, H, S, D)` as contiguous F16 `(B, S, H, D)`, with `D` padded as the operator needs."""
    x = e.dense(x.swapaxes(1, 2), "f16")
    padding = -x.shape[3] % _HEAD_SIZE_UNIT
    if not padding:
        return x
    return e.apply(
        "ConstantPadNd", x, (0, padding), 0.0, shape=(*x.shape[:3], x.shape[3] + padding)
    )


LOWERINGS: Lowerings = {
    "diag_mask_inf": in_f32(diag_mask_inf),
    "soft_max": in_f32(soft_max),
    "flash_attn_ext": flash_attn_ext,
}
