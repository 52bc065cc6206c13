"""ggml's element types, byte for byte as GGUF stores them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._errors import DTypeError, ShapeError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. It equals whatever `dtype` takes for it, such as "q4_0"."""

    name: str
    id: int
    """The type's number in GGUF files and in the C header."""
    block_size: int
    """Elements that are stored together; 1 unless the type is quantized."""
    block_bytes: int
    numpy: np.dtype[Any] | None = None
    """NumPy's type of the same bytes, where it has one."""

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return self is (other if isinstance(other, DType) else _BY_NAME.get(_name_of(other)))

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (self.name,)

    @property
    def is_quantized(self) -> bool:
        return self.block_size > 1

    @property
    def is_integer(self) -> bool:
        return self.numpy is not None and self.numpy.kind == "i"

    def nbytes(self, shape: Shape) -> int:
        """Bytes of a contiguous tensor. Raises if its rows are not whole blocks."""
        if shape[-1] % self.block_size:
            raise ShapeError(
                f"{self} stores rows in blocks of {self.block_size} values, but rows of {shape} "
                f"have {shape[-1]}; pad the last axis, or use f16"
            )
        return math.prod(shape) // self.block_size * self.block_bytes

    def strides(self, shape: Shape) -> Shape:
        """Byte strides of a contiguous tensor; the last steps over one block."""
        strides = [self.block_bytes]
        step = shape[-1] // self.block_size * self.block_bytes
        for length in shape[-2::-1]:
            strides.append(step)
            step *= length
        return tuple(strides[::-1])

    def decode(self, stored: Array) -> Array:
        """Values of stored data. Types that NumPy lacks go from uint8 rows to float32."""
        if self.numpy is not None:
            return stored
        if stored.size == 0:
            length = stored.shape[-1] // self.block_bytes * self.block_size
            return np.zeros((*stored.shape[:-1], length), np.float32)
        import gguf

        with np.errstate(all="ignore"):
            return gguf.quants.dequantize(
                np.ascontiguousarray(stored), gguf.GGMLQuantizationType(self.id)
            )

    def encode(self, values: Array) -> Array:
        """The inverse of `decode`: rounds or quantizes values, giving a contiguous array."""
        with np.errstate(all="ignore"):
            if self.numpy is not None:
                return np.ascontiguousarray(values, self.numpy)
            row_bytes = self.nbytes(values.shape[-1:])
            if self.name not in ENCODABLE_BLOCKS:
                raise DTypeError(
                    f"{self} can be read but not produced; pass its bytes to from_bytes, or "
                    f"choose one of {', '.join(ENCODABLE_BLOCKS)}"
                )
            if values.size == 0:
                return np.zeros((*values.shape[:-1], row_bytes), np.uint8)
            import gguf

            floats = np.ascontiguousarray(values, np.float32)
            if self.is_quantized:
                floats = floats + np.float32(0)  # ggml's search for the peak never takes -0.0
            return gguf.quants.quantize(floats, gguf.GGMLQuantizationType(self.id))


ENCODABLE_BLOCKS = ("bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4")

_ALL = (
    DType("f32", 0, 1, 4, np.dtype(np.float32)),
    DType("f16", 1, 1, 2, np.dtype(np.float16)),
    DType("bf16", 30, 1, 2),
    DType("i8", 24, 1, 1, np.dtype(np.int8)),
    DType("i16", 25, 1, 2, np.dtype(np.int16)),
    DType("i32", 26, 1, 4, np.dtype(np.int32)),
    DType("i64", 27, 1, 8, np.dtype(np.int64)),
    DType("q4_0", 2, 32, 18),
    DType("q4_1", 3, 32, 20),
    DType("q5_0", 6, 32, 22),
    DType("q5_1", 7, 32, 24),
    DType("q8_0", 8, 32, 34),
    DType("q2_k", 10, 256, 84),
    DType("q3_k", 11, 256, 110),
    DType("q4_k", 12, 256, 144),
    DType("q5_k", 13, 256, 176),
    DType("q6_k", 14, 256, 210),
    DType("iq4_nl", 20, 32, 18),
    DType("iq4_xs", 23, 256, 136),
    DType("mxfp4", 39, 32, 17),
)
_BY_NAME = {each.name: each for each in _ALL}
_BY_NAME |= {each.numpy.name: each for each in _ALL if each.numpy is not None}

DTypeLike: TypeAlias = DType | str | np.dtype[Any] | type[np.generic]


def dtypes() -> tuple[DType, ...]:
    """Every type that a tensor can have."""
    return _ALL


def dtype(name: DTypeLike) -> DType:
    """The type called `name`, in either case. NumPy's types and their names work too."""
    if isinstance(name, DType):
        return name
    key = _name_of(name)
    if key not in _BY_NAME:
        raise DTypeError(f"unknown type {key!r}; choose one of {', '.join(map(str, _ALL))}")
    return _BY_NAME[key]


def _name_of(kind: object) -> str:
    return np.dtype(kind).name if isinstance(kind, np.dtype | type) else str(kind).lower()


def dtype_for(numpy: np.dtype[Any]) -> DType:
    """The type that holds an array's values when none is asked for."""
    if numpy.name in _BY_NAME:
        return _BY_NAME[numpy.name]
    if numpy.kind == "u":
        return _BY_NAME["i32" if numpy.itemsize < 4 else "i64"]
    return _BY_NAME["f32"]


def as_values(values: Any) -> Array:
    """Real numbers from an array, nested lists or a DLPack object, with at least one axis."""
    if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
        values = np.from_dlpack(values)
    try:
        array = np.atleast_1d(np.asarray(values))
    except ValueError as error:
        raise ShapeError(f"the values do not form an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DTypeError(
            f"a tensor holds real numbers, not {array.dtype} (from {type(values).__name__}); "
            "for raw bytes use from_bytes"
        )
    return array


def stored_bytes(kind: DType, values: Array) -> Array:
    """A user's values in GGUF form. Unlike `ops.cast`, it refuses what an integer type lacks."""
    if kind.is_integer and values.size and values.dtype != kind.numpy:
        end = 2 ** (8 * kind.block_bytes - 1)
        for value in (values.min().item(), values.max().item()):
            if not -end - 1 < value < end:
                raise DTypeError(f"{kind} cannot hold {value}; choose a wider type")
    return as_bytes(kind.encode(values))


def as_bytes(data: Any) -> Array:
    """A flat uint8 array of the bytes of `data` in C order; a view where that is possible."""
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    try:
        view = memoryview(data)
    except TypeError:
        raise DTypeError(f"expected bytes or an array, not {type(data).__name__}") from None
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)
