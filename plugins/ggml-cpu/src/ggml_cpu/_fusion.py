"""Turns ops into kernel calls, fusing neighbours where a rule knows how."""

from collections.abc import Callable, Mapping, Sequence

import ggml_core as gg

from ._kernels import kernel_for
from ._matmul import fuse_products
from ._rope import emit_rope
from ._run import Call, Run

Rule = Callable[[Run, int], int]
"""Emits calls for ops from the given index on, and returns how many it took: 0 if none."""

RULES: Mapping[str, Sequence[Rule]] = {
    "mul_mat": [fuse_products],
    "rms_norm": [fuse_products],
    "rope": [emit_rope],
}
"""By the name of the first op, in the order that they are tried."""


def calls_for(ops: Sequence[gg.Op]) -> list[Call]:
    run = Run(ops, [kernel_for(op) for op in ops])
    index = 0
    while index < len(ops):
        index += _emit_next(run, index)
    return run.calls


def _emit_next(run: Run, index: int) -> int:
    op, kernel = run.ops[index], run.kernels[index]
    for rule in RULES.get(op.name, ()):
        if taken := rule(run, index):
            return taken
    run.emit([op], kernel, op.inputs, op.output, kernel.params(op))
    return 1
