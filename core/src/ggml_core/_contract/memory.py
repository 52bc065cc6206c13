"""Buffer types: memories say where bytes live, layouts how a tensor is arranged in them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from .._dtypes import Array, DType, Shape
from .._errors import ArgumentError
from .kernel import Kernel
from .op import Slot, Support


class BufferType:
    """A `Memory` or a `Layout`."""

    name: str
    description: str = ""
    priority: int = 0
    """Weights go to the highest that takes them. At 0 or below, only when asked for by name."""

    def tensor_size(self, dtype: DType, shape: Shape) -> int:
        """Bytes that a tensor needs here, padding included."""
        return dtype.nbytes(shape)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class Memory(BufferType, ABC):
    """A place for bytes, such as DDR, HBM or a card."""

    alignment: int = 64
    max_size: int = 2**62
    """The largest single buffer."""
    is_host: bool = True
    """The host can use its addresses, and tensors lie in it as in GGUF. See `HostBuffer`."""
    zeroed: bool = False
    """New buffers read as zeros."""
    cpus: frozenset[int] | None = None
    """The CPUs that own it, if compute threads should stay on them."""

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """A buffer of `size` bytes, which may be 0. Raises `OutOfMemoryError`."""

    @abstractmethod
    def capacity(self) -> tuple[int, int]:
        """Free and total bytes."""


class Buffer(ABC):
    """One allocation. Any thread may call it, and each call has finished when it returns.

    Its memory goes back on `free`, or when the buffer is collected. It may keep a tensor in a
    private arrangement, as long as `read` returns the bytes that were written.
    """

    def __init__(self, memory: Memory, size: int, address: int) -> None:
        self.memory = memory
        self.size = size
        self.address = address
        """Aligned as the memory says. Only for a host memory is it the host's to use."""
        self.freed = False

    @abstractmethod
    def write(self, slot: Slot, data: Array, start: int) -> None:
        """Store contiguous uint8 `data` at byte `start` of the slot's GGUF form.

        The range is checked and not empty. Parts may come in any order, from several threads.
        """

    @abstractmethod
    def read(self, slot: Slot, out: Array, start: int) -> None:
        """The inverse of `write`."""

    @abstractmethod
    def clear(self, value: int = 0) -> None:
        """Set every byte to `value`."""

    def copy(self, slot: Slot, source: Slot) -> bool:
        """Fill `slot` from a device's memory directly, or say False to go through the host."""
        return False

    def host_bytes(self) -> Array:
        """A uint8 view of the whole buffer, which keeps the bytes alive."""
        raise ArgumentError(f"the host cannot address {self.memory}; read the tensor instead")

    def free(self) -> None:
        """Give the memory back. A second call is harmless. An override calls this one."""
        self.freed = True


class Layout(BufferType, ABC):
    """An arrangement of whole tensors in any host memory, and the kernels that read it.

    An op that none of the kernels takes gets an unpacked copy, which counts as a fallback.
    """

    kernels: Sequence[Kernel] = ()
    """Tried in order, for ops that have an input in this layout."""

    @abstractmethod
    def accepts(self, dtype: DType, shape: Shape) -> Support:
        """Whether such a tensor can be packed."""

    @abstractmethod
    def pack(self, dtype: DType, shape: Shape, source: Array, target: Array) -> None:
        """Arrange a tensor's GGUF bytes into the `tensor_size` bytes of `target`; both uint8."""

    @abstractmethod
    def unpack(self, dtype: DType, shape: Shape, source: Array, target: Array) -> None:
        """The exact inverse of `pack`."""
