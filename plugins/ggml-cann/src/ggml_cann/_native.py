"""The C shim, and its failures as exceptions."""

import enum
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import ggml_core as gg

Bytes: TypeAlias = NDArray[np.uint8]

ffi, lib = gg.load_library(
    "ggml_cann",
    "ggp_cann",
    """
    typedef struct { int status; char text[2048]; } error;
    typedef uintptr_t handle;

    bool ggp_cann_open_library(error *, const char *path);
    bool ggp_cann_find_functions(error *);
    const char *ggp_cann_find_operator(size_t position, const char **kinds);
    bool ggp_cann_start(error *, uint32_t *device_count, int32_t *version);
    const char *ggp_cann_chip_name(void);

    bool ggp_cann_capacity(error *, int device, size_t *free, size_t *total);
    bool ggp_cann_allocate(error *, int device, size_t size, handle *address);
    bool ggp_cann_free(error *, int device, handle address);
    bool ggp_cann_allocate_pinned(error *, int device, size_t size, handle *address);
    bool ggp_cann_free_pinned(error *, int device, handle address);
    bool ggp_cann_fill(error *, int device, handle address, size_t size, int value);
    bool ggp_cann_copy(error *, int device, handle to, handle from, size_t size, int direction,
                       handle stream);
    bool ggp_cann_enable_peer(error *, int device, int peer, int32_t *can);
    bool ggp_cann_create_stream(error *, int device, handle *stream);
    bool ggp_cann_synchronize(error *, int device, handle stream);
    bool ggp_cann_destroy_stream(error *, int device, handle stream);
    bool ggp_cann_record_event(error *, int device, handle stream, handle *event);
    bool ggp_cann_wait_event(error *, int device, handle event, handle stream);
    bool ggp_cann_destroy_event(error *, int device, handle event);
    bool ggp_cann_vmm_granularity(error *, int device, handle *granularity);
    bool ggp_cann_create_pool(error *, int device, handle stream, int kind, size_t granularity,
                              bool cleans, handle *pool);
    bool ggp_cann_destroy_pool(error *, int device, handle pool);
    bool ggp_cann_run(error *, int device, handle stream, handle pool, size_t scratch_size,
                      const int64_t *words, size_t *position, size_t end);
    """,
)

_ERRORS = {1: gg.BackendError, 2: gg.OutOfMemoryError, 3: gg.IndexRangeError}
NO_STREAM = 0


class Direction(enum.IntEnum):
    TO_DEVICE = 1
    TO_HOST = 2
    ON_DEVICE = 3


def call(function: Callable[..., bool], *args: object, where: Callable[[], str] = str) -> None:
    """Call the shim. If it fails, raise its text after what `where` then says."""
    error = ffi.new("error *")
    if not function(error, *args):
        text = ffi.string(error.text).decode(errors="replace")
        raise _ERRORS[error.status](where() + " ".join(text.split()))


def address_of(data: Bytes) -> int:
    return data.ctypes.data


class Card:
    """The shim's calls for one device."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cann:{index}"
        self._unreported: gg.GgmlError | None = None

    def call(self, function: Callable[..., bool], *args: object) -> None:
        call(function, self.index, *args, where=lambda: f"{self.name}: ")

    def ask(self, function: Callable[..., bool], *args: object, result: str = "handle") -> int:
        """Call a function whose last parameter receives its result."""
        answer = ffi.new(f"{result} *")
        self.call(function, *args, answer)
        return int(answer[0])

    def copy(
        self, to: int, source: int, size: int, direction: Direction, stream: int = NO_STREAM
    ) -> None:
        self.call(lib.ggp_cann_copy, to, source, size, direction, stream)

    def release(self, function: Callable[..., bool], handle: int) -> None:
        """Release a handle where nobody could catch a failure; `report` raises that later.

        Releasing waits for queued work, so it may be the only call to hear of a kernel's fault.
        """
        try:
            self.call(function, handle)
        except gg.GgmlError as error:
            self._unreported = type(error)(*error.args)  # a traceback would keep frames alive

    def report(self) -> None:
        if self._unreported is not None:
            try:
                raise self._unreported
            finally:
                self._unreported = None


def when_collected(owner: object, release: Callable[..., None], *args: Any) -> Callable[[], object]:
    """Call `release` once: when `owner` is collected, or when the result is called."""
    finalizer = weakref.finalize(owner, release, *args)
    finalizer.atexit = False  # other threads may still be at work, and exit releases everything
    return finalizer
