"""The automatic choice of device, layout and memory for a model's weights."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ._catalog import (
    BufferTypeLike,
    Devices,
    automatic_devices,
    buffer_types,
    locate,
    memories_for,
    shortage,
)
from ._contract.device import Device
from ._contract.memory import Layout, Memory
from ._contract.op import Op, Operand, Slot, Support
from ._dtypes import DType, Shape, dtype
from ._errors import ArgumentError, OutOfMemoryError, UnsupportedError
from ._scheduler.plan import align
from ._views import checked_shape
from ._weights import Placement, Weight, WeightPlan

_SAMPLED_USES = ("mul_mat", "get_rows")
_SAMPLE_ROWS = (1, 32)


def place(
    weights: Iterable[Weight],
    *,
    devices: Devices = None,
    buffer_type: BufferTypeLike | None = None,
    reserve: int = 0,
    strict: bool = False,
) -> WeightPlan:
    """Choose a place for each weight.

    Groups are split over `devices` by free memory, less `reserve` bytes each for arenas. A weight
    that does not fit, or that its device cannot use, stays on the host: a fallback, which `strict`
    forbids. Layouts and memories go by priority after the one that `buffer_type` names, and a
    memory that is too small takes the weights with the most bytes read per byte stored.
    """
    listed = [replace(w, dtype=dtype(w.dtype), shape=checked_shape(w.shape)) for w in weights]
    for name, count in Counter(weight.name for weight in listed).items():
        if count > 1:
            raise ArgumentError(f"{count} weights are called {name}; give each its own name")
    chosen, layout, memory = locate(devices, buffer_type)
    homes = _split_groups(listed, chosen, reserve)

    @functools.cache  # a model has hundreds of weights, of a few kinds
    def settle(kind: DType, shape: Shape, uses: tuple[str, ...], home: Device | None) -> Placement:
        return _on_device(Weight("", kind, shape, uses), home, chosen, layout)

    placements = [
        replace(settle(w.dtype, w.shape, tuple(w.uses), homes[w.group]), weight=w) for w in listed
    ]
    placements = _into_memories(placements, memory)
    if strict:
        _forbid_fallbacks(placements, layout)
    return WeightPlan(placements)


def _split_groups(
    weights: Sequence[Weight], devices: Sequence[Device], reserve: int
) -> dict[int, Device | None]:
    """Consecutive groups for each device, in proportion to its room. None where none has room."""
    groups: dict[int, list[Weight]] = {}
    for weight in sorted(weights, key=lambda weight: weight.group):
        groups.setdefault(weight.group, []).append(weight)
    room = {each: max(each.memory.capacity()[0] - each.workspace - reserve, 0) for each in devices}
    all_room, all_bytes = sum(room.values()), sum(w.dtype.nbytes(w.shape) for w in weights)
    ends = [sum(room[each] for each in devices[: at + 1]) for at in range(len(devices))]
    homes: dict[int, Device | None] = {}
    done = 0
    for number, members in groups.items():
        nbytes = sum(weight.dtype.nbytes(weight.shape) for weight in members)
        middle = (done + nbytes / 2) / max(all_bytes, 1) * all_room
        first = sum(end < middle for end in ends[:-1])
        done += nbytes
        homes[number] = None
        for device in (*devices[first:], *reversed(devices[:first])):
            memory = device.memory
            size = sum(align(memory.tensor_size(w.dtype, w.shape), memory) for w in members)
            # The host is the last resort, and can page a mapped file in and out.
            if size <= room[device] or memory.is_host:
                room[device] -= size
                homes[number] = device
                break
    return homes


def _on_device(
    weight: Weight, home: Device | None, named: Sequence[Device], layout: Layout | None
) -> Placement:
    if home is None:
        refusal = f"no room on {' or '.join(map(str, named))}"
    elif answer := _serves(home, weight, None):
        return _in_layout(weight, home, layout)
    else:
        refusal = f"{home}: {answer.reason}"
    for host in automatic_devices():
        if host.memory.is_host and _serves(host, weight, None):
            placed = _in_layout(weight, host, layout)
            return replace(placed, reason=f"{refusal}; {placed.reason}", fallback=True)
    error = OutOfMemoryError if home is None else UnsupportedError
    raise error(f"no device takes {weight.dtype} weights {weight.shape} ({refusal}); add ggml-cpu")


def _in_layout(weight: Weight, device: Device, named: Layout | None) -> Placement:
    automatic = [kind for kind in buffer_types() if isinstance(kind, Layout) and kind.priority > 0]
    layouts = dict.fromkeys([named, *automatic] if named else automatic)
    if not weight.uses or not set(weight.uses).issubset(_SAMPLED_USES):
        layouts = {}
    reasons: list[str] = []
    for layout in filter(device.reads, layouts):
        answer = layout.accepts(weight.dtype, weight.shape) and _serves(device, weight, layout)
        if answer:
            reason = "; ".join([f"packed for {answer.kernel or layout}", *reasons])
            return Placement(weight, device, device.memory, layout, reason)
        reasons.append(f"not {layout}: {answer.reason}")
    return Placement(weight, device, device.memory, None, "; ".join(reasons) or "plain")


def _serves(device: Device, weight: Weight, layout: Layout | None) -> Support:
    """Whether `device` runs a sample of each use of the weight, and on which kernels."""
    kernels = []
    for use in weight.uses:
        for rows in _SAMPLE_ROWS if use in _SAMPLED_USES else ():
            answer = device.supports(_sample(use, rows, weight, device.memory, layout))
            if not answer:
                return answer
            kernels.append(answer.kernel)
    return Support.yes(", ".join(filter(None, dict.fromkeys(kernels))))


def _sample(use: str, rows: int, weight: Weight, memory: Memory, layout: Layout | None) -> Op:
    def operand(kind: str, *shape: int) -> Operand:
        return Operand.whole(Slot(dtype(kind), shape, memory))

    *batch, height, width = weight.shape if len(weight.shape) > 1 else (1, *weight.shape)
    first = Operand.whole(Slot(weight.dtype, weight.shape, memory, layout))
    if use == "get_rows":
        second, output = operand("i32", *batch, rows), operand("f32", *batch, rows, width)
    else:
        second, output = operand("f32", *batch, rows, width), operand("f32", *batch, rows, height)
    return Op(use, (first, second), output, {})


def _into_memories(placements: list[Placement], named: Memory | None) -> list[Placement]:
    def worth(placed: Placement) -> float:
        read = placed.weight.bytes_per_step
        return 1 if read is None else read / max(placed.weight.dtype.nbytes(placed.weight.shape), 1)

    @functools.cache
    def preferred(device: Device) -> list[Memory]:
        if named is not None and device.reads(named):
            return [named] if named is not device.memory else []
        return memories_for(device)

    @functools.cache
    def room(memory: Memory) -> int:
        return memory.capacity()[0]

    taken: Counter[Memory] = Counter()
    for at, placed in sorted(enumerate(placements), key=lambda item: -worth(item[1])):
        for memory in preferred(placed.device):
            moved = replace(placements[at], memory=memory)
            if taken[memory] + moved.size <= room(memory):
                taken[memory] += moved.size
                placements[at] = moved
                break
            placements[at] = replace(
                placed,
                reason=f"{shortage(memory, room(memory))}; {placed.reason}",
                fallback=placed.fallback or memory is named,
                spilled=True,
            )
    return placements


def _forbid_fallbacks(placements: Sequence[Placement], layout: Layout | None) -> None:
    displaced = [each for each in placements if each.fallback]
    if displaced:
        first = displaced[0]
        raise UnsupportedError(
            f"{len(displaced)} of {len(placements)} tensors would fall back, first "
            f"{first.weight.name} to {first.device} ({first.reason}), which strict mode forbids; "
            "turn it off to run"
        )
    if layout is not None and not any(each.layout is layout for each in placements):
        reasons = next((each.reason for each in placements if str(layout) in each.reason), "")
        raise UnsupportedError(
            f"{layout} takes none of the tensors ({reasons}), which strict mode forbids; "
            "leave out the buffer type"
        )
