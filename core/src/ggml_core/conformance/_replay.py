"""Repeats a trial on the device under test, through the contract alone."""

import contextlib
from dataclasses import replace

import numpy as np

from .._contract.device import Backend, Device
from .._contract.memory import Layout, Memory
from .._contract.op import Op, Operand, Slot, Support
from .._dtypes import Array
from .._errors import GgmlError
from ._arena import GuardedArena
from ._compare import compare
from ._draw import POISON
from ._report import require
from ._trial import Trial

_WEIGHT_READERS = ("mul_mat", "mul_mat_id", "get_rows")


class Replay:
    """A trial's ops on twins of its slots. Weights are in `layout`, where it accepts them."""

    def __init__(self, trial: Trial, memory: Memory, layout: Layout | None = None) -> None:
        self.trial = trial
        self.memory = memory
        self.twins: dict[Slot, Slot] = {}
        for weight in (op.operands[0] for op in trial.ops if op.name in _WEIGHT_READERS):
            slot = weight.slot
            whole = weight == Operand.whole(slot) and slot in trial.inputs and slot.nbytes > 0
            if layout and whole and layout.accepts(slot.dtype, slot.shape):
                self.twins[slot] = Slot(slot.dtype, slot.shape, memory, layout)
        self.is_packed = bool(self.twins)
        self.ops = [self._twin_op(op) for op in trial.ops]

    def _twin_op(self, op: Op) -> Op:
        inputs = tuple(each and self._twin(each) for each in op.inputs)
        return replace(op, inputs=inputs, output=self._twin(op.output))

    def _twin(self, operand: Operand) -> Operand:
        slot = operand.slot
        if slot not in self.twins:
            temporary = slot not in self.trial.inputs and slot not in self.trial.results
            self.twins[slot] = Slot(slot.dtype, slot.shape, self.memory, temporary=temporary)
        return replace(operand, slot=self.twins[slot])

    def support(self, device: Device) -> Support:
        """The first refusal, or else a yes that names a single op's kernel."""
        for op in self.ops:
            answer = device.supports(op)
            require(isinstance(answer, Support), f"supports returned {answer!r}, not a Support")
            if not answer:
                return answer
        return answer if len(self.ops) == 1 else Support.yes()

    def allocate(self) -> GuardedArena:
        """Results share bytes where the scheduler let them, which a fusing backend must notice."""
        places: dict[object, list[Slot]] = {}
        for slot, twin in self.twins.items():
            place = slot if slot in self.trial.inputs else (slot.buffer, slot.offset)
            places.setdefault(place, []).append(twin)
        return GuardedArena(self.memory, list(places.values()))

    def run(self, backend: Backend) -> None:
        """Fail unless the backend gives the reference's results and touches nothing else."""
        trial, arena = self.trial, self.allocate()
        # A first run on zeros shows up a program that remembers what its tensors held.
        zeros = {slot: np.zeros_like(data) for slot, data in trial.inputs.items()}
        poison = {slot: np.full_like(data, POISON) for slot, data in trial.results.items()}
        self._write(zeros)
        program = backend.prepare(self.ops)

        def compute(contents: dict[Slot, Array]) -> None:
            self._write(contents)
            program.run()
            backend.synchronize()

        compute({})
        if trial.error:
            with contextlib.suppress(GgmlError, IndexError):
                compute(trial.inputs)
                raise AssertionError(f"no error was raised for {trial.error}")
            compute(zeros)
        else:
            compute(poison | trial.inputs)
            self.compare({slot: self.twins[slot].read() for slot in trial.results})
            for slot in trial.inputs.keys() - trial.results.keys():
                unchanged = np.array_equal(self.twins[slot].read(), trial.inputs[slot])
                require(unchanged, "an input was changed")
        arena.check()
        arena.buffer.free()

    def _write(self, contents: dict[Slot, Array]) -> None:
        for slot, data in contents.items():
            self.twins[slot].write(data)

    def compare(self, results: dict[Slot, Array]) -> None:
        for slot, data in results.items():
            compare(self.trial, slot, data)
