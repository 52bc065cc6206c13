"""Gives plans their memory and their backends, and runs them."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial

from .._contract.device import Backend, BackendOptions, Device, Program
from .._contract.memory import Buffer, Memory
from .._errors import OutOfMemoryError
from .placement import Copy
from .plan import Plan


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

    frees = 0
    """Tensors freed so far. While it stands still, a run need not look at hundreds of weights."""

    def __init__(self, plan: Plan, arenas: Mapping[Memory, Buffer], backends: Backends) -> None:
        for slot in plan.arena_slots:
            slot.buffer = arenas[slot.memory]
        self._stored = plan.stored
        self._frees_seen = Executable.frees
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
        if (frees := Executable.frees) != self._frees_seen:
            for slot in self._stored:
                slot.live_buffer()
            self._frees_seen = frees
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
