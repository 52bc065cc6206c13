"""The core's view of a stream: programs, queued copies and events."""

import functools
from collections.abc import Sequence

import ggml_core as gg

from ._memory import ALIGNMENT, CannMemory, slot_address
from ._native import Bytes, Direction, address_of, lib
from ._pinned import CannHostMemory, pinning_is_allowed
from ._program import CannProgram
from ._stream import CannEvent, Stream
from ._toolkit import Toolkit

_STAGING_BYTES = 4 << 20


class CannBackend(gg.Backend):
    """Copies that cannot be queued are left to the base class, which waits and does them."""

    def __init__(
        self,
        device: gg.Device,
        memory: CannMemory,
        pinned: CannHostMemory,
        toolkit: Toolkit,
        options: gg.BackendOptions,
    ) -> None:
        super().__init__(device)
        self._memory = memory
        self._pinned = pinned
        self._toolkit = toolkit
        self._profile = options.profile
        self._stream = Stream(memory.card)
        self._staged = 0

    def prepare(self, ops: Sequence[gg.Op]) -> gg.Program:
        return CannProgram(self._toolkit, self._stream, self._memory, ops, profile=self._profile)

    def write(self, slot: gg.Slot, data: Bytes, start: int = 0) -> None:
        if self._is_one_span(slot, data, start) and self._pinned.holds(data := self._stage(data)):
            to = slot_address(slot) + start
            self._stream.copy(to, address_of(data), data.size, Direction.TO_DEVICE, data)
        else:
            super().write(slot, data, start)

    def read(self, slot: gg.Slot, out: Bytes, start: int = 0) -> None:
        if self._is_one_span(slot, out, start) and self._pinned.holds(out):
            source = slot_address(slot) + start
            self._stream.copy(address_of(out), source, out.size, Direction.TO_HOST, out)
        else:
            super().read(slot, out, start)

    def copy(self, slot: gg.Slot, source: gg.Slot) -> None:
        if source.nbytes == 0:
            return
        if source.memory.is_host and source.layout is None:
            self.write(slot, source.host_bytes()[: source.nbytes])
        elif source.memory is slot.memory is self._memory and not slot.dtype.is_quantized:
            to = slot_address(slot)
            self._stream.copy(to, slot_address(source), slot.nbytes, Direction.ON_DEVICE)
        else:
            super().copy(slot, source)

    def record(self) -> gg.Event:
        return CannEvent(self._stream)

    def wait(self, event: gg.Event) -> None:
        card = self._stream.card
        if isinstance(event, CannEvent) and event.card is card:
            card.call(lib.ggp_cann_wait_event, event.handle, self._stream.handle)
        else:
            event.synchronize()

    def synchronize(self) -> None:
        self._stream.synchronize()
        self._staged = 0

    def _is_one_span(self, slot: gg.Slot, data: Bytes, start: int) -> bool:
        """Whether these bytes lie on the card as they do on the host."""
        return (
            slot.memory is self._memory
            and not slot.dtype.is_quantized
            and data.flags.c_contiguous
            and 0 <= start < start + data.size <= slot.nbytes
        )

    @functools.cached_property
    def _staging(self) -> Bytes:
        return self._pinned.allocate(_STAGING_BYTES).host_bytes()

    def _stage(self, data: Bytes) -> Bytes:
        """`data` in pinned memory, if that is cheap. Queued copies have refused mapped files."""
        if data.size > _STAGING_BYTES or self._pinned.holds(data) or not pinning_is_allowed():
            return data
        if self._staged + data.size > _STAGING_BYTES:
            self.synchronize()
        staged = self._staging[self._staged :][: data.size]
        staged[:] = data
        self._staged += data.size + -data.size % ALIGNMENT
        return staged
