"""RoPE as two calls: sines and cosines go into a table, which later ops of the run share."""

import math
from collections.abc import Mapping
from typing import Any

import ggml_core as gg

from ._native import NativeKernel
from ._ops import pack
from ._run import Run

ROPE = NativeKernel("rope")
_ROTATIONS = NativeKernel("rotations")


def emit_rope(run: Run, index: int) -> int:
    op = run.ops[index]
    if run.kernels[index] is not ROPE:
        return 0
    heads, positions, factors = op.inputs
    params, n_dims = _rotation_params(op.params), op.params["n_dims"]
    key = (ROPE, positions, factors, n_dims, params)
    table = run.tables.get(key)
    if table is None or (factors and run.is_written_in_place(factors.slot)):
        table = run.tables[key] = _new_table((*op.operands[1].shape, n_dims))
        run.emit([op], _ROTATIONS, (positions, factors), table, params)
    run.emit([op], ROPE, (heads, table), op.output, params)
    return 1


def _new_table(shape: tuple[int, ...]) -> gg.Operand:
    slot = gg.Slot(gg.dtype("f32"), shape, gg.HOST_MEMORY)
    slot.buffer = gg.HOST_MEMORY.allocate(slot.size)
    return gg.Operand.whole(slot)


def _rotation_params(p: Mapping[str, Any]) -> bytes:
    magnitude, begin, end = p["attn_factor"], 0, 1
    if p["ext_factor"]:  # YaRN

        def pair_that_turns(times: float) -> float:
            return float(
                p["n_dims"] / 2 * math.log(p["n_ctx_orig"] / (math.tau * times), p["freq_base"])
            )

        magnitude *= 1 - 0.1 * math.log(p["freq_scale"])
        begin = max(math.floor(pair_that_turns(p["beta_fast"])), 0)
        end = min(math.ceil(pair_that_turns(p["beta_slow"])), p["n_dims"] - 1)
    ramp = float(begin), max(float(end - begin), 0.001)
    return pack(
        p["mode"] == "neox", p["freq_base"], p["freq_scale"], p["ext_factor"], magnitude, *ramp
    )
