"""The C shim."""

import errno
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import ggml_core as gg

STRIPE = 2 << 20
_MAX_NODES = 1024

_DECLARATIONS = """
typedef struct { char *data; size_t size; void *mapping; size_t mapping_size; } ggp_hbm_block;
int ggp_hbm_check(void);
int ggp_hbm_open_memkind(void);
int ggp_hbm_reserve(ggp_hbm_block *block, size_t size, bool from_memkind);
void ggp_hbm_release(const ggp_hbm_block *block);
int ggp_hbm_populate(const ggp_hbm_block *block, const int32_t *homes, int node);
int ggp_hbm_measure(const ggp_hbm_block *block, size_t *bytes);
"""


@cache
def _shim() -> tuple[Any, Any]:
    return gg.load_library("ggml_hbm", "ggp_hbm", _DECLARATIONS)


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))


def numa_refusal() -> str:
    """Why this process cannot make the NUMA calls; empty if it can."""
    error = _shim()[1].ggp_hbm_check()
    return os.strerror(error) if error else ""


def open_memkind(node: int) -> None:
    """Load memkind, and tell it the fast node: left to itself, it can take DDR for HBM."""
    name = "MEMKIND_HBW_NODES"
    os.putenv(name, str(node))
    error = _shim()[1].ggp_hbm_open_memkind()
    # memkind has read it now, and child processes should not inherit it.
    if name in os.environ:
        os.putenv(name, os.environ[name])
    else:
        os.unsetenv(name)
    if error == errno.ENOENT:
        fix = "install memkind, or unset GGML_HBM_ALLOCATOR"
        raise gg.UnavailableError("libmemkind.so.0 cannot be loaded", fix)
    if error:
        raise gg.UnavailableError(f"memkind refuses node {node}", "unset GGML_HBM_ALLOCATOR")


class Block:
    """Whole pages from mmap or from memkind. A failure is an `OSError`."""

    def __init__(self, size: int, from_memkind: bool) -> None:
        self._ffi, self._lib = _shim()
        self._block = self._ffi.new("ggp_hbm_block *")
        _check(self._lib.ggp_hbm_reserve(self._block, size, from_memkind))
        self.address = int(self._ffi.cast("uintptr_t", self._block.data))
        self.size: int = self._block.size

    def populate(self, homes: Sequence[int]) -> None:
        """Give each `STRIPE` bytes their pages, on the node that `homes` names for them."""
        for node in sorted(set(homes)):
            _check(self._lib.ggp_hbm_populate(self._block, homes, node))

    def bytes_per_node(self) -> dict[int, int]:
        counts = self._ffi.new("size_t[]", _MAX_NODES)
        _check(self._lib.ggp_hbm_measure(self._block, counts))
        return {node: count for node, count in enumerate(counts) if count}

    def release(self) -> None:
        self._lib.ggp_hbm_release(self._block)
