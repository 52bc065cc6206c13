import math

import numpy as np

from .._dtypes import Array
from .axes import Formulas, ranked


def arange(start: float, stop: float, step: float) -> Array:
    return start + step * np.arange(math.ceil((stop - start) / step))


def timestep_embedding(timesteps: Array, dim: int, max_period: float) -> Array:
    half = dim // 2
    angles = np.outer(timesteps, max_period ** (-np.arange(half) / half))
    return np.hstack([np.cos(angles), np.sin(angles), np.zeros((len(timesteps), dim % 2))])


def rope(
    x: Array,
    positions: Array,
    freq_factors: Array | None,
    n_dims: int,
    mode: str,
    n_ctx_orig: int,
    freq_base: float,
    freq_scale: float,
    ext_factor: float,
    attn_factor: float,
    beta_fast: float,
    beta_slow: float,
) -> Array:
    pair = np.arange(n_dims // 2)
    frequencies = freq_base ** (-2 * pair / n_dims) / (1 if freq_factors is None else freq_factors)
    unscaled = np.zeros(len(pair))
    if ext_factor:
        fast, slow = (
            n_dims / 2 * math.log(n_ctx_orig / (2 * math.pi * turns), freq_base)
            for turns in (beta_fast, beta_slow)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), n_dims - 1)
        unscaled = ext_factor * (1 - np.clip((pair - low) / max(high - low, 0.001), 0, 1))
        attn_factor *= 1 - 0.1 * math.log(freq_scale)
    angles = np.outer(positions, frequencies * (unscaled + freq_scale * (1 - unscaled)))
    real, imag = (2 * pair, 2 * pair + 1) if mode == "normal" else (pair, pair + len(pair))
    result = ranked(x).copy()
    turned = (result[..., real] + 1j * result[..., imag]) * np.exp(1j * angles[:, None])
    result[..., real], result[..., imag] = attn_factor * turned.real, attn_factor * turned.imag
    return result


FORMULAS: Formulas = {"arange": arange, "timestep_embedding": timestep_embedding, "rope": rope}
