"""Gives plans their memory and their backends, and runs them."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter

from .._contract.device import Backend, BackendOptions, Device, Program
from .._contract.memory import Buffer, Memory
from .._errors import OutOfMemoryError
from .placement import Copy
from .plan import Plan

_buffer_of = attrgetter("buffer")


def allocate(memory: Memory, size: int) -> Buffer:
    if size > memory.max_size:
        raise OutOfMemoryError(
            f"{memory}: cannot allocate {size:,} bytes, as its largest buffer has "
            f"{memory.max_size:,}; use smaller tensors or another buffer type"
        )
    return memory.allocate(size)


class Backends(dict[Device, Backend]):
    """One backend per device, opened on first use."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__()
        self._options = options

    def __missing__(self, device: Device) -> Backend:
        return self.setdefault(device, device.open_backend(self._options))


class Executable:
    """A plan whose runs are prepared programs."""

    def __init__(self, plan: Plan, arenas: Mapping[Memory, Buffer], backends: Backends) -> None:
        for slot in plan.arena_slots:
            slot.buffer = arenas[slot.memory]
        self._stored = plan.stored
        # Programs hold bare addresses, so a `free` on another thread must not unmap them.
        buffers = {slot.live_buffer() for slot in plan.stored}
        self._pinned = [buffer.host_bytes() for buffer in buffers if buffer.memory.is_host]
        self.programs: list[Program] = []
        self._stages: list[Callable[[], None]] = []
        for stage in plan.stages:
            if isinstance(stage, Copy):
                self._stages.append(partial(stage.target.copy_from, stage.source))
            else:
                backend = backends[stage.device]
                self.programs.append(backend.prepare(stage.ops))
                self._stages.append(partial(_finish, self.programs[-1], backend))

    def run(self) -> None:
        if not all(map(_buffer_of, self._stored)):
            for slot in self._stored:
                slot.live_buffer()
        for stage in self._stages:
            stage()


def _finish(program: Program, backend: Backend) -> None:
    try:
        program.run()
    except BaseException:
        # What was queued before the failure still uses the arena.
        with contextlib.suppress(Exception):
            backend.synchronize()
        raise
    backend.synchronize()
