"""Cuts placed ops into runs, and lays intermediate results out in one arena per memory."""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .._contract.device import Device
from .._contract.memory import Memory
from .._contract.op import Op, Slot
from .._errors import UnsupportedError
from .._report import Report, warn
from .placement import Compute, Copy

_announced: set[str] = set()


class Run(NamedTuple):
    device: Device
    ops: list[Op]


class Plan:
    """`stored` slots bring their own buffers; `inputs` and `outputs` are in the arenas."""

    def __init__(
        self,
        actions: Sequence[Compute | Copy],
        stored: Collection[Slot],
        inputs: Collection[Slot] = (),
        outputs: Collection[Slot] = (),
    ) -> None:
        self.stages = _cut_into_runs(actions)
        lifetimes = {slot: [-1, -1] for slot in inputs}
        for time, action in enumerate(actions):
            for slot in _slots(action):
                lifetimes.setdefault(slot, [time, time])[1] = time
        for slot in outputs:
            lifetimes.setdefault(slot, [-1, -1])[1] = len(actions)
        self.stored = tuple(stored)
        self.arena_slots = [slot for slot in lifetimes if slot not in stored]
        self.arena_sizes = _lay_out({slot: lifetimes[slot] for slot in self.arena_slots})
        _mark_temporaries(self.stages, set(self.arena_slots).difference(inputs, outputs))

        copies: Counter[str] = Counter()
        for copy in actions:
            if isinstance(copy, Copy):
                route = f"from {copy.source.layout or copy.source.memory} to {copy.target.memory}"
                copies[route] += copy.source.nbytes
        self.report = Report(
            [action.step for action in actions if isinstance(action, Compute)],
            dict(copies),
            {memory.name: size for memory, size in self.arena_sizes.items()},
        )

    def admit_fallbacks(self, strict: bool) -> None:
        """Raise at the first fallback if `strict`; otherwise say each kind once per process."""
        for step in self.report:
            if not step.fallback:
                continue
            message = f"{step.op} falls back to {step.device} ({step.reason})"
            if strict:
                raise UnsupportedError(f"{message}, which strict mode forbids; turn it off to run")
            if message not in _announced:
                _announced.add(message)
                warn(message)


def align(size: int, memory: Memory) -> int:
    return size + -size % memory.alignment


def _slots(action: Compute | Copy) -> Iterator[Slot]:
    if isinstance(action, Copy):
        return iter(action)
    return _op_slots(action.op)


def _op_slots(op: Op) -> Iterator[Slot]:
    return (operand.slot for operand in (*op.inputs, op.output) if operand is not None)


def _cut_into_runs(actions: Sequence[Compute | Copy]) -> list[Run | Copy]:
    stages: list[Run | Copy] = []
    for action in actions:
        if isinstance(action, Copy):
            stages.append(action)
        elif stages and isinstance(last := stages[-1], Run) and last.device is action.device:
            last.ops.append(action.op)
        else:
            stages.append(Run(action.device, [action.op]))
    return stages


def _mark_temporaries(stages: Sequence[Run | Copy], candidates: set[Slot]) -> None:
    stage_count: Counter[Slot] = Counter()
    for stage in stages:
        if isinstance(stage, Copy):
            candidates.difference_update(stage)
        else:
            stage_count.update({slot for op in stage.ops for slot in _op_slots(op)})
    for slot in candidates:
        slot.temporary = stage_count[slot] == 1


def _lay_out(lifetimes: dict[Slot, list[int]]) -> dict[Memory, int]:
    """Give each slot the lowest offset that is free for its lifetime. Returns the arena sizes."""
    sizes: dict[Memory, int] = {}
    live: dict[Memory, list[tuple[int, int, int]]] = {}
    for slot, (born, dies) in sorted(lifetimes.items(), key=lambda item: item[1][0]):
        memory, offset = slot.memory, 0
        size = align(slot.size, memory)
        blocks = live[memory] = [block for block in live.get(memory, []) if block[2] >= born]
        for start, end, _ in blocks:
            if start - offset >= size:
                break
            offset = end
        insort(blocks, (offset, offset + size, dies))
        slot.offset = offset
        sizes[memory] = max(sizes.get(memory, 0), offset + size)
    return sizes
