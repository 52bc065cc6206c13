"""Kernel calls in the executor's format, and the threads that run them."""

import os
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

import ggml_core as gg

from ._native import executor, ffi
from ._run import Call

_TENSOR = struct.Struct("10q")
_ABSENT = _TENSOR.pack(0, 1, 1, 1, 1, 0, 0, 0, 0, -1)
_CALL_FIELDS = 9
_KERNEL, _TENSORS, _N_INPUTS, _PARAMS, _NANOSECONDS = range(5)

_BETWEEN_SIGNAL_CHECKS_NS = 100_000_000
_FOREVER_NS = 2**62

_FAILURES: dict[int, tuple[type[gg.GgmlError], str]] = {
    1: (gg.ArgumentError, "refused its arguments"),
    2: (gg.IndexRangeError, "met an index that is out of range"),
}


class Pool:
    """Threads, started when first needed, and the scratch that their programs share."""

    def __init__(self, threads: int, cpus: frozenset[int] | None) -> None:
        self.threads = threads
        self._cpus = cpus
        self._allocate_scratch(0)
        pool = executor.ggp_pool_new(threads)
        if not pool:
            raise gg.OutOfMemoryError(f"cpu: no memory for {threads} threads; ask for fewer")
        self._pool = ffi.gc(pool, executor.ggp_pool_free)

    def reserve(self, scratch_size: int) -> None:
        if scratch_size > self._scratch.size:
            self._allocate_scratch(scratch_size)

    def _allocate_scratch(self, size: int) -> None:
        self._scratch: gg.Buffer = gg.HOST_MEMORY.allocate(size)
        self._scratch_pointer = ffi.cast("void *", self._scratch.address)

    def run(self, program: Any) -> int:
        """Run a `ggp_program` from its start, and return its status."""
        if self._cpus is None:
            return self._run_here(program)
        # The calling thread computes too, and the workers that it starts inherit its CPUs.
        before = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, self._cpus)
            return self._run_here(program)
        finally:
            os.sched_setaffinity(0, before)

    def _run_here(self, program: Any) -> int:
        program.scratch = self._scratch_pointer
        program.call = program.phase = program.chunk = 0
        # Python handles Ctrl-C only in the main thread, and only between native calls.
        interruptible = threading.get_ident() == threading.main_thread().ident
        patience = _BETWEEN_SIGNAL_CHECKS_NS if interruptible else _FOREVER_NS
        status = 0
        while not status and program.call < program.n_calls:
            status = executor.ggp_run(self._pool, program, patience)
        return status


class CpuProgram(gg.Program):
    def __init__(self, calls: Sequence[Call], pool: Pool, profile: bool) -> None:
        self._calls = calls
        self._pool = pool
        self._table, self._operands = _encode(calls)
        self._program = program = ffi.new("struct ggp_program *")
        program.calls = ffi.cast("void *", self._table.ctypes.data)
        program.n_calls, program.n_threads, program.profile = len(calls), pool.threads, profile
        if executor.ggp_plan(program):
            raise gg.BackendError(
                f"cpu: {calls[program.call].kernel.name} is no valid ggp_kernel; "
                "build it against the ggp_kernel.h of this ggml-core"
            )
        pool.reserve(program.shared_size + pool.threads * program.thread_size)

    def run(self) -> None:
        if status := self._pool.run(self._program):
            call = self._calls[self._program.call]
            error, problem = _FAILURES.get(
                status, (gg.BackendError, f"failed with status {status}")
            )
            shapes = ", ".join(str(each.shape) for each in call.inputs if each)
            raise error(f"{call.op}: {call.kernel.name} {problem}, for inputs of shapes {shapes}")

    def timings(self) -> Sequence[gg.Timing]:
        if not self._program.profile:
            return ()
        seconds = (self._table[:, _NANOSECONDS] / 1e9).tolist()
        self._table[:, _NANOSECONDS] = 0
        return [
            gg.Timing(call.op, call.kernel.name, each)
            for call, each in zip(self._calls, seconds, strict=True)
        ]


def _encode(calls: Sequence[Call]) -> tuple[Any, Any]:
    """An array of `ggp_call`, and the one of tensors and parameters that it points into."""
    data = bytearray()
    rows = []
    for call in calls:
        tensors = len(data)
        for operand in (*call.inputs, call.output):
            data += _ABSENT if operand is None else _encode_tensor(operand)
        rows.append((call.kernel.address, tensors, len(call.inputs), len(data), 0, 0, 0, 0, 0))
        data += call.params + bytes(-len(call.params) % 8)
    operands = np.frombuffer(data, np.int64).copy()
    table = np.array(rows, np.int64).reshape(-1, _CALL_FIELDS)
    table[:, [_TENSORS, _PARAMS]] += operands.ctypes.data
    return table, operands


def _encode_tensor(operand: gg.Operand) -> bytes:
    shape, strides = operand.shape, operand.strides
    missing = 4 - len(shape)
    return _TENSOR.pack(
        operand.address,
        *(1,) * missing + shape,
        *(shape[0] * strides[0],) * missing + strides,
        operand.slot.dtype.id,
    )
