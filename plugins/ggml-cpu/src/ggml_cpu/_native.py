"""The executor's library, and that of the kernels for the chosen instruction set."""

import os
from functools import cache, cached_property
from typing import Any

import ggml_core as gg

ffi, executor = gg.load_library(
    "ggml_cpu",
    "ggp_cpu",
    """
    struct ggp_program {
        void *calls;
        int64_t n_calls, n_threads, profile, shared_size, thread_size, most_chunks;
        void *scratch;
        int64_t call, phase, chunk;
    };
    bool ggp_has_feature(const char *name);
    void *ggp_pool_new(int n_threads);
    void ggp_pool_free(void *pool);
    int32_t ggp_plan(struct ggp_program *program);
    int32_t ggp_run(void *pool, struct ggp_program *program, int64_t patience);
    """,
)

_FEATURES = {
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "fma", "f16c"),
    "avx2": ("avx2", "fma", "f16c"),
    "neon": ("dotprod",),
    "portable": (),
}
"""What each instruction set needs, best first."""


def _missing_features(name: str) -> list[str]:
    return [each for each in _FEATURES[name] if not executor.ggp_has_feature(each.encode())]


@cache
def isa() -> str:
    """The instruction set that `GGML_CPU_ISA` names, or else the best that this CPU has."""
    usable = [name for name in _FEATURES if not _missing_features(name)]
    name = os.environ.get("GGML_CPU_ISA", "").strip().lower() or usable[0]
    if name in usable:
        return name
    if name in _FEATURES:
        problem = f"needs {', '.join(_missing_features(name))}, which this CPU lacks"
    else:
        problem = "is no instruction set of ggml-cpu"
    raise gg.UnavailableError(
        f"GGML_CPU_ISA={name} {problem}", f"unset it, or choose {' or '.join(usable)}"
    )


@cache
def _kernel_library() -> tuple[Any, Any]:
    return gg.load_library("ggml_cpu", f"ggp_cpu_{isa()}", "")


@cache
def _address(symbol: str) -> int:
    kernel_ffi, library = _kernel_library()
    kernel_ffi.cdef(f"extern char {symbol};", override=True)
    return int(ffi.cast("uintptr_t", kernel_ffi.addressof(library, symbol)))


@cache
def function(symbol: str, pointer_type: str) -> Any:
    """A function of the kernels' library, given its C type such as `void (*)(int)`."""
    return ffi.cast(pointer_type, _address(symbol))


class NativeKernel(gg.Kernel):
    """The `ggp_kernel` that the kernels' library exports as `ggp_<symbol>`."""

    def __init__(self, symbol: str) -> None:
        self.symbol = symbol

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.symbol}_{isa()}"

    @cached_property
    def address(self) -> int:  # type: ignore[override]
        return _address(f"ggp_{self.symbol}")

    def supports(self, op: gg.Op) -> gg.Support:
        return gg.Support.yes(self.name)
