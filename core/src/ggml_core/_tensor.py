"""The tensor that users hold, and the way ops add to its graph."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

import ggml_core as gg  # for ops, which are built on this module and so are looked up late

from . import _eager, _views
from ._catalog import DeviceLike, buffer_type_name, default_device
from ._contract.device import Device
from ._contract.host import HOST_MEMORY
from ._contract.op import Operand, Slot
from ._dtypes import Array, DType, Shape, as_bytes, as_values, dtype_for, stored_bytes
from ._errors import ArgumentError, ShapeError
from ._graph import TRANSFER, Call, Node, View, current_trace, home_device
from ._report import Report
from ._scheduler.executor import Executable, allocate


class Tensor:
    """Up to four axes of one of ggml's types. Ops on it run when a result is read.

    Make one with `tensor`, `from_bytes` or `zeros`. Slices, transposes and most reshapes are
    views. Where one would take apart the rows of bf16 or a quantized type, the result is a
    read-only copy in f32.
    """

    __slots__ = ("__weakref__", "_transpose_of", "_view")
    __array_priority__ = 100  # so that `array @ tensor` comes here

    def __init__(self, view: View) -> None:
        self._view = view
        self._transpose_of: Tensor | None = None

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def dtype(self) -> DType:
        return self._view.node.dtype

    @property
    def nbytes(self) -> int:
        """The length of `tobytes()`."""
        return self.dtype.nbytes(self.shape)

    @property
    def device(self) -> Device:
        return self._view.node.device or default_device()

    @property
    def buffer_type(self) -> str:
        """The name of its memory, or `LAYOUT@MEMORY`."""
        slot = self._view.node.slot
        return buffer_type_name(slot.layout, slot.memory) if slot else self.device.memory.name

    def numpy(self) -> Array:
        """A copy of its values: float32 for types that NumPy lacks."""
        return np.array(self._operand().numpy(), order="C")

    def tobytes(self) -> bytes:
        """Its bytes as GGUF stores them, whatever the layout."""
        return self._operand().raw().tobytes()

    def write(self, data: bytes | ArrayLike, offset: int = 0) -> None:
        """Overwrite `tobytes()` from byte `offset` on, with bytes or with an array's values."""
        if current_trace.get():
            raise ArgumentError("write would not be part of the compiled function; use set_rows")
        if isinstance(data, bytes | bytearray | memoryview) or (
            isinstance(data, np.ndarray) and data.dtype == np.uint8
        ):
            raw = as_bytes(data)
        else:
            raw = stored_bytes(self.dtype, as_values(data))
        if offset < 0 or offset + raw.size > self.nbytes:
            raise ShapeError(
                f"write: {raw.size} bytes at offset {offset} do not fit the {self.nbytes} bytes "
                f"of {self!r}"
            )
        _check_writable("write", self._view.node)
        with _eager.graph.lock:
            _eager.prepare_to_write(self._view.node)
            _overwrite(self._operand(), raw, offset)

    def to(self, device: DeviceLike) -> Tensor:
        """The same values on `device`; itself if it is there."""
        target, view = gg.device(device), self._view
        if view.node.device is target:
            return self
        if math.prod(view.shape) != math.prod(view.node.shape):
            view = gg.ops.cont(self)._view
        return _transfer(view, target)

    def free(self) -> None:
        """Give back its memory, which its views share. Later use raises `FreedError`."""
        node = self._view.node
        with _eager.graph.lock:
            if node.slot is None:
                if node.trace is not None:
                    return
                node.slot, node.call = Slot(node.dtype, node.shape, HOST_MEMORY), None
            buffer, node.slot.buffer = node.slot.buffer, None
            Executable.frees += 1
            if buffer is not None and node.owns_buffer:
                buffer.free()

    def reshape(self, shape: Any, *more: int) -> Tensor:
        new = _views.resolve_shape(self.shape, (shape, *more) if more else shape)
        view = _views.reshape(self._view, new)
        return Tensor(view) if view else gg.ops.cont(self).reshape(new)

    def transpose(self, axes: Any = None, *more: int) -> Tensor:
        """Axes in the given order; reversed by default."""
        order = _views.resolve_axes(self.shape, (axes, *more) if more else axes)
        last = self.ndim - 1
        if self.dtype.numpy is not None or order[last] == last:
            return Tensor(_views.transpose(self._view, order))
        result = self._decoded().transpose(order)
        if order[last - 1] == last:  # lets `x @ w.T` multiply by the blocks themselves
            result._transpose_of = self.transpose(*order[:-2], order[last], last)
        return result

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __getitem__(self, key: Any) -> Tensor:
        view = _views.index(self._view, key)
        return Tensor(view) if view else self._decoded()[key]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def __neg__(self) -> Tensor:
        return gg.ops.neg(self)

    def __add__(self, other: TensorLike) -> Tensor:
        return gg._operators.elementwise(gg.ops.add, self, other)

    def __sub__(self, other: TensorLike) -> Tensor:
        return gg._operators.elementwise(gg.ops.sub, self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return gg._operators.elementwise(gg.ops.sub, other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        if isinstance(other, int | float) and math.isfinite(other):
            return gg.ops.scale(self, other)
        return gg._operators.elementwise(gg.ops.mul, self, other)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return gg._operators.elementwise(gg.ops.div, self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return gg._operators.elementwise(gg.ops.div, other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __matmul__(self, other: TensorLike) -> Tensor:
        return gg._operators.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return gg._operators.matmul(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("reading a tensor always copies it; leave out copy=False")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the exported copy is on the host

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self._view.node.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies hold the bytes, since a buffer's address is only good here."""
        load = partial(gg.from_bytes, device=self.device.name, buffer_type=self.buffer_type)
        return load, (self.tobytes(), self.dtype, self.shape)

    def _item(self) -> Any:
        if math.prod(self.shape) != 1:
            raise ShapeError(f"{self!r} is not one number; index it, or use numpy()")
        return self.numpy().item()

    def _operand(self) -> Operand:
        slot = _eager.stored_slot(self._view.node)
        slot.live_buffer()
        return self._view.of(slot)

    def _decoded(self) -> Tensor:
        decoded = gg.ops.cast(self, "f32")
        decoded._view.node.read_only = True  # it passes for a view, but a write would be lost
        return decoded


TensorLike: TypeAlias = Tensor | ArrayLike


def explain(result: Tensor) -> Report:
    """Where each op behind `result` will run, or did run, and why. Computes nothing."""
    return _eager.explain(as_tensor(result)._view.node)


def from_slot(slot: Slot, device: Device | None, **flags: Any) -> Tensor:
    node = Node(slot.dtype, slot.shape, device, slot, placed=device is not None, **flags)
    if trace := current_trace.get():
        trace.constants.add(node)
    return Tensor(node.whole)


def as_tensor(value: TensorLike) -> Tensor:
    """A tensor as it is; anything else is copied into one that has no device of its own."""
    if isinstance(value, Tensor):
        return value
    values = as_values(value)
    dtype = dtype_for(values.dtype)
    slot = Slot(dtype, _views.checked_shape(values.shape), HOST_MEMORY)
    slot.buffer = allocate(HOST_MEMORY, slot.size)
    slot.write(stored_bytes(dtype, values))
    return from_slot(slot, None)


def build(
    name: str, inputs: tuple[Tensor | None, ...], shape: Shape, dtype: DType, /, **params: Any
) -> Tensor:
    """Add a checked op to the graph."""
    shape = _views.checked_shape(shape)
    dtype.nbytes(shape)
    node = _pending(Call(name, _views_of(inputs), params), dtype, shape)
    node.device = home_device(node.sources)
    return _handle(node.whole)


def build_in_place(name: str, inputs: tuple[Tensor | None, ...], /, **params: Any) -> Tensor:
    """Run, or trace, a checked op that writes into its first input. Returns that input."""
    target, *others = inputs
    assert target is not None
    written = target._view.node
    _check_writable(name, written)
    # No backend has to cope with a source that overlaps the target.
    others = [
        _transfer(each._view, written.device)
        if each is not None and each._view.node is written
        else each
        for each in others
    ]
    call = Call(name, _views_of((target, *others)), params)
    trace = current_trace.get()
    with _eager.graph.lock:
        if trace is None:
            _eager.prepare_to_write(written)
        node = _pending(call, target.dtype, target.shape, watch=False)
        node.device = written.device or home_device(node.sources)
        if trace is None:
            _eager.evaluate([node])
        else:
            trace.writes.append(node)
            if written in trace.constants and written not in trace.resets:
                trace.resets[written] = _eager.stored_slot(written).read()
    return target


def _views_of(inputs: tuple[Tensor | None, ...]) -> tuple[View | None, ...]:
    return tuple(None if each is None else each._view for each in inputs)


def _pending(call: Call, dtype: DType, shape: Shape, watch: bool = True) -> Node:
    trace = current_trace.get()
    node = Node(dtype, shape, None, call=call, trace=trace)
    for source in node.sources:
        if source.trace is not trace:
            _eager.stored_slot(source)  # computed once and not per call; raises for a stray one
    if trace is None and watch:
        _eager.watch_sources(node)
    return node


def _handle(view: View) -> Tensor:
    result = Tensor(view)
    view.node.handle = weakref.ref(result)
    return result


def _transfer(view: View, device: Device | None) -> Tensor:
    source = view.node
    node = _pending(Call(TRANSFER, (source.whole,), {}), source.dtype, source.shape)
    node.device, node.placed = device, device is not None
    return _handle(view._replace(node=node))


def _check_writable(action: str, node: Node) -> None:
    if node.read_only:
        raise ArgumentError(
            f"{action}: the tensor is read-only, as it is a mapped file or a decoded part of a "
            "block type; write to whole rows, or to a copy made with ops.cont"
        )


def _overwrite(operand: Operand, data: Array, offset: int) -> None:
    if operand.contiguous:
        operand.slot.write(data, operand.offset + offset)
        return
    stored = np.array(operand.raw(), order="C")
    as_bytes(stored)[offset : offset + data.size] = data
    operand.write(stored)
