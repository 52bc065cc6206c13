"""Watching and disturbing the simulator from inside the process that uses it."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# In the order of `Kind` in simulator.h, then the two totals.
_COUNTS = (
    *("tensors", "scalars", "int_arrays", "bool_arrays", "tensor_lists", "executors"),
    *("streams", "events", "allocations", "pinned", "reservations", "physical", "mappings"),
    *("queued", "device_bytes"),
)


class Call(NamedTuple):
    """One call into the libraries."""

    name: str
    device: int
    """The thread's current device afterwards, or -1."""
    nbytes: int
    """What it allocated, freed, mapped, copied or filled."""
    status: int
    error: str
    """Why it failed; empty if it did not."""


def _runtime() -> ctypes.CDLL:
    if "ACL_SIMULATOR_DEVICES" not in os.environ:
        raise RuntimeError("this process is not simulated; start it with `python -m acl_simulator`")
    # Both namings have this library, and it depends on the one that holds the state.
    library = ctypes.CDLL(os.environ["ASCEND_TOOLKIT_HOME"] + "/lib64/libnnopbase.so")
    library.sim_inject.argtypes = [ctypes.c_char_p, ctypes.c_long, ctypes.c_long, ctypes.c_int]
    library.sim_record.restype = ctypes.c_char_p
    return library


def live() -> dict[str, int]:
    """How many handles of each kind exist, how many tasks are `queued`, and `device_bytes` used."""
    counts = (ctypes.c_size_t * len(_COUNTS))()
    _runtime().sim_count(counts)
    return dict(zip(_COUNTS, counts, strict=True))


@contextmanager
def record() -> Iterator[list[Call]]:
    """Give a list that, once the block ends, holds the calls that any thread made in it."""
    calls: list[Call] = []
    _runtime().sim_record(True)
    try:
        yield calls
    finally:
        for line in _runtime().sim_record(False).decode(errors="replace").splitlines():
            name, device, nbytes, status, error = line.split("\t", 4)
            calls.append(Call(name, int(device), int(nbytes), int(status), error))


@contextmanager
def fail(
    name: str = "acl*", *, nth: int = 1, times: int = 1, code: int | None = None
) -> Iterator[None]:
    """Within the block, make the `nth` call that matches the glob `name` fail, `times` in a row.

    The name "kernel" counts operators as they run, and the fault comes out of whatever waits for
    them. A call that frees or waits still does so before it reports the failure.
    """
    _runtime().sim_inject(name.encode(), nth, times, code or 0)
    try:
        yield
    finally:
        _runtime().sim_inject(b"", 0, 0, 0)
