import numpy as np

from .._dtypes import Array
from .axes import Formulas, grouped, ranked, tiled


def diag_mask_inf(x: Array, n_past: int) -> Array:
    _, _, rows, columns = ranked(x).shape
    return np.where(np.arange(columns) > np.arange(rows)[:, None] + n_past, -np.inf, x)


def alibi_slopes(heads: int, max_bias: float) -> Array:
    power = 1 << (heads.bit_length() - 1)
    head = np.arange(heads)
    return np.exp2(-max_bias * np.where(head < power, head + 1, head - power + 0.5) / power)


def soft_max(x: Array, mask: Array | None, scale: float, max_bias: float) -> Array:
    scores = ranked(x) * scale
    if mask is not None:
        _, heads, rows, columns = scores.shape
        slopes = alibi_slopes(heads, max_bias)[:, None, None]
        scores += slopes * tiled(ranked(mask)[..., :rows, :columns], scores.shape)
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    return np.where(peak == -np.inf, 0, weights / weights.sum(axis=-1, keepdims=True))


def flash_attn_ext(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    length: Array | None,
    scale: float,
    max_bias: float,
    logit_softcap: float,
) -> Array:
    q = ranked(q)
    used = None if length is None else max(length[0], 0)
    k, v = (grouped(each[..., :used, :], q.shape[:2]) for each in (k, v))
    scores = scale * q @ k.mT
    if logit_softcap:
        scores = logit_softcap * np.tanh(scores / logit_softcap)
    return np.swapaxes(soft_max(scores, mask, 1.0, max_bias) @ v, 1, 2)


FORMULAS: Formulas = {
    "diag_mask_inf": diag_mask_inf,
    "soft_max": soft_max,
    "flash_attn_ext": flash_attn_ext,
}
