"""Which kernel computes an op."""

from collections.abc import Mapping, Sequence

import ggml_core as gg

from ._matmul import PRODUCT
from ._ops import KERNELS
from ._rope import ROPE

BUILT_IN: Mapping[str, Sequence[gg.Kernel]] = {
    **KERNELS,
    "mul_mat": [PRODUCT, *KERNELS["mul_mat"]],
    "rope": [ROPE],
}
"""Kernels for plain tensors by op, best first."""


def choose(op: gg.Op) -> tuple[gg.Kernel | None, gg.Support]:
    """The first kernel that takes `op` and its answer, or None and the last refusal."""
    answer = None
    for kernel in _candidates(op):
        if answer := kernel.supports(op):
            return kernel, answer
    return None, gg.Support.no(f"no kernel for {op.name}") if answer is None else answer


def kernel_for(op: gg.Op) -> gg.Kernel:
    kernel, answer = choose(op)
    if kernel is None:
        raise gg.UnsupportedError(f"cpu cannot run {op.name}: {answer.reason}")
    return kernel


def _candidates(op: gg.Op) -> Sequence[gg.Kernel]:
    for each in op.inputs:
        if each and each.slot.layout:
            return each.slot.layout.kernels
    return [*gg.kernels(), *BUILT_IN.get(op.name, ())]
