from functools import partial

import numpy as np

from ... import Tensor, ops
from ..._dtypes import Shape
from .._draw import Draw
from .table import F32, FLOAT, ONCE, SIZES, VIEWS, Graphs, variants

_CACHES = variants(["f16"], *SIZES, *VIEWS) + variants(["f32", "bf16", "q8_0", "q4_0"], "ragged")
_FEW_CACHES = variants(["f16", "f32"], "tiny", "ragged")


def mask(d: Draw, shape: Shape, kind: str, visible: int | None = None) -> Tensor:
    """Distances, with some keys hidden and all those from `visible` on. Key 0 never is."""
    values = np.where(d.rng.random(shape) < 0.2, -np.inf, d.rng.uniform(-3, 0, shape))
    values[..., 0] = 0
    values[..., visible or shape[-1] :] = -np.inf
    return d.of(values, kind)


def masked_soft_max(d: Draw) -> Tensor:
    rows, columns = d.shape(2)
    shape = (*d.by_size((), (), (1, 3), (2, 1)), rows + d.by_size(0, 0, 2, 0), columns)
    hidden = mask(d, shape, d.by_size("f32", "f32", d.pick("f16", "f32"), "f16"))
    return ops.soft_max(d.tensor((2, 6, rows, columns)), hidden, 0.7, d.by_size(0, 0, 8, 4))


def one_row_hidden(d: Draw) -> Tensor:
    return d.of(np.repeat([[0], [-np.inf]], 16, axis=1), "f16")


def all_masked_attention(d: Draw) -> Tensor:
    k, v = (d.tensor((1, 2, 16, 64), "f16") for _ in range(2))
    return ops.flash_attn_ext(d.tensor((1, 2, 2, 64), None, -1, 1), k, v, one_row_hidden(d))


def attention(d: Draw, masked: bool = True, limited: bool = False, biased: bool = False) -> Tensor:
    queries, keys, width = d.by_size((1, 19, 64), (4, 64, 128), (5, 37, 40), (35, 150, 64))
    width += -width % d.dtype.block_size
    batch, value_width = (2, 32) if d.variant.size == "ragged" else (1, width)
    q = d.tensor((batch, 6, queries, width), "f32", -1, 1)
    k, v = d.tensor((batch, 2, keys, width)), d.tensor((batch, 2, keys, value_width))
    visible = d.integer(2, keys - 4) if limited else None
    length = d.of(np.array([visible]), "i32") if limited else None
    shape = (3 if biased else 1, queries + d.by_size(0, 0, 3, 0), keys)
    hidden = mask(d, shape, "f16", visible) if masked else None
    max_bias, softcap = (8, 1) if biased else (0, 0)
    scale = d.number(0.2, 0.3)
    return ops.flash_attn_ext(q, k, v, hidden, scale, max_bias, softcap, length=length)


GRAPHS: Graphs = {
    "diag_mask_inf": (FLOAT, lambda d: ops.diag_mask_inf(d.tensor(d.shape()), d.integer(1, 4))),
    "soft_max": (FLOAT, lambda d: ops.soft_max(d.tensor(d.shape()), None, d.number(0.2, 0.8))),
    "soft_max.huge": (ONCE, lambda d: ops.soft_max(d.tensor(d.shape(), None, 200, 210))),
    "soft_max.masked": (F32, masked_soft_max),
    "soft_max.all-masked": (ONCE, lambda d: ops.soft_max(d.tensor((2, 16)), one_row_hidden(d))),
    "flash_attn_ext": (_CACHES, attention),
    "flash_attn_ext.length": (_CACHES, partial(attention, limited=True)),
    "flash_attn_ext.all-masked": (ONCE, all_masked_attention),
    "flash_attn_ext.biased": (_FEW_CACHES, partial(attention, biased=True)),
    "flash_attn_ext.no-mask": (_FEW_CACHES, partial(attention, masked=False)),
    "flash_attn_ext.length-alone": (_FEW_CACHES, partial(attention, masked=False, limited=True)),
}
