"""Ops that make values from positions."""

import math

from .._tensor import Tensor, TensorLike, build
from ._checks import F32, INDICES, Check, padded


def arange(start: float, stop: float | None = None, step: float = 1.0) -> Tensor:
    """`start + step * i` up to but without `stop`, as f32. It has as many values as NumPy's."""
    check = Check("arange")
    if stop is None:
        start, stop = 0.0, start
    start, stop = check.number("start", start), check.number("stop", stop)
    step = check.number("step", step)
    check.arguments(step != 0, "step must not be 0")
    count = max((stop - start) / step, 0)
    check.arguments(count < 2**31, f"{count:.3g} values are too many; use a larger step")
    return build("arange", (), (math.ceil(count),), F32, start=start, stop=stop, step=step)


def timestep_embedding(timesteps: TensorLike, dim: int, max_period: float = 10000.0) -> Tensor:
    """Sinusoidal embeddings `(T, dim)` f32 of `timesteps (T,)`.

    With `h = dim // 2` and the angles `t * max_period ** (-j / h)`, a row has `h` cosines, then
    `h` sines, then a 0 if `dim` is odd.
    """
    check = Check("timestep_embedding")
    timesteps = check.tensor("timesteps", timesteps)
    check.shapes(len(timesteps.shape) == 1, "must have one axis", timesteps=timesteps)
    dim, max_period = check.integer("dim", dim), check.positive("max_period", max_period)
    shape = (*timesteps.shape, dim)
    return build("timestep_embedding", (timesteps,), shape, F32, dim=dim, max_period=max_period)


def rope(
    x: TensorLike,
    positions: TensorLike,
    freq_factors: TensorLike | None = None,
    n_dims: int | None = None,
    mode: str = "normal",
    n_ctx_orig: int = 0,
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
) -> Tensor:
    """Rotary position embedding of `x (..., T, H, D)` at `positions (T,)`.

    The first `n_dims` values of a row (by default all) form pairs: `(2i, 2i + 1)` in mode
    "normal", `(i, i + n_dims / 2)` in mode "neox". Pair `i` is scaled by `attn_factor` and turned
    by `position * freq_scale * freq_base ** (-2i / n_dims) / freq_factors[i]`. An `ext_factor`
    other than 0 turns on YaRN, which `n_ctx_orig`, `beta_fast` and `beta_slow` shape.
    """
    check = Check("rope")
    x, positions = check.tensor("x", x), check.tensor("positions", positions, INDICES)
    _, tokens, _, width = padded(x.shape)
    rule = "must be (..., T, H, D) and (T,)"
    check.shapes(positions.shape == (tokens,), rule, x=x, positions=positions)
    n_dims = check.integer("n_dims", width if n_dims is None else n_dims, min(2, width), width)
    check.arguments(n_dims % 2 == 0, f"n_dims must be even, not {n_dims}")
    if freq_factors is not None:
        freq_factors = check.tensor("freq_factors", freq_factors, (F32,))
        rule = f"must be ({n_dims // 2},), one for each pair"
        check.shapes(freq_factors.shape == (n_dims // 2,), rule, freq_factors=freq_factors)
    params = {
        "n_dims": n_dims,
        "mode": check.choice("mode", mode, "normal", "neox"),
        "n_ctx_orig": check.integer("n_ctx_orig", n_ctx_orig),
        "freq_base": check.positive("freq_base", freq_base),
        "freq_scale": check.positive("freq_scale", freq_scale),
        "ext_factor": check.number("ext_factor", ext_factor),
        "attn_factor": check.number("attn_factor", attn_factor),
        "beta_fast": check.number("beta_fast", beta_fast),
        "beta_slow": check.number("beta_slow", beta_slow),
    }
    check.arguments(
        ext_factor == 0 or (min(n_ctx_orig, beta_fast, beta_slow) > 0 and freq_base > 1),
        "YaRN needs n_ctx_orig, beta_fast and beta_slow above 0, and freq_base above 1",
    )
    return build("rope", (x, positions, freq_factors), x.shape, x.dtype, **params)
