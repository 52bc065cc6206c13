"""A run of ops on its way to becoming kernel calls."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import ggml_core as gg


@dataclass(slots=True)
class Call:
    """What the executor does for one op, or for several that were fused."""

    op: str
    kernel: gg.Kernel
    inputs: Sequence[gg.Operand | None]
    output: gg.Operand
    params: bytes


class Run:
    """What a fusion rule looks at and adds to."""

    def __init__(self, ops: Sequence[gg.Op], kernels: Sequence[gg.Kernel]) -> None:
        self.ops = ops
        self.kernels = kernels
        """The kernel that each op would get alone. A rule leaves other plugins' ops to them."""
        self.calls: list[Call] = []
        self.tables: dict[Hashable, gg.Operand] = {}
        """Values that one call works out for later ones, by what they depend on."""
        self._last_reader = {
            each.slot: index for index, op in enumerate(ops) for each in op.inputs if each
        }
        self._written_in_place = {op.output.slot for op in ops if op.name == "set_rows"}

    def is_private(self, slot: gg.Slot, stop: int) -> bool:
        """Whether only ops before index `stop` read `slot`, so that fusing them can skip it."""
        return slot.temporary and self._last_reader.get(slot, -1) < stop

    def is_written_in_place(self, slot: gg.Slot) -> bool:
        """Whether `slot` may have another value for later ops than for earlier ones."""
        return slot in self._written_in_place

    def emit(
        self,
        ops: Sequence[gg.Op],
        kernel: gg.Kernel,
        inputs: Sequence[gg.Operand | None],
        output: gg.Operand,
        params: bytes = b"",
    ) -> None:
        """Add a call that does the work of `ops`. It gets any further outputs among its inputs."""
        self.calls.append(Call("+".join([op.name for op in ops]), kernel, inputs, output, params))


def overlap(a: gg.Operand, b: gg.Operand) -> bool:
    """Whether their slots share bytes, as those of an arena do when their lifetimes are apart."""
    first, second = a.slot, b.slot
    if first.buffer is not second.buffer:
        return False
    return first.offset < second.offset + second.size and second.offset < first.offset + first.size
