"""Seeded random shapes, values and views for the cases."""

import zlib
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from .. import Device, Tensor, from_bytes
from .._dtypes import Array, DType, DTypeLike, Shape, dtype

T = TypeVar("T")

POISON = 0xFF
"""The byte wherever nothing should be read: NaN in the float types, -1 in the integers."""

# Where the f16 scales lie in the blocks that cannot be encoded. All their other bytes are free.
_SCALE_OFFSETS = {
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
    "iq4_nl": (0,),
    "iq4_xs": (0,),
}


def generator(seed: int, name: str) -> np.random.Generator:
    """Random numbers for one check, the same whichever other checks run."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def random_bytes(rng: np.random.Generator, kind: DType, shape: Shape) -> Array:
    """The bytes of a tensor whose values are all finite."""
    if kind.name not in _SCALE_OFFSETS:
        return kind.encode(rng.uniform(-100, 100, shape)).reshape(-1).view(np.uint8)
    blocks = rng.integers(256, size=kind.nbytes(shape), dtype=np.uint8)
    halves = blocks.view(np.float16).reshape(-1, kind.block_bytes // 2)
    for offset in _SCALE_OFFSETS[kind.name]:
        halves[:, offset // 2] = rng.uniform(0.001, 0.004, len(halves))
    return blocks


@dataclass(frozen=True)
class Variant:
    """What sets one case of an op apart from the others."""

    dtype: str = "f32"
    size: str = "ragged"
    """"tiny", "even" (powers of two), "ragged" or "large"."""
    view: str = "dense"
    """"dense", "sliced", "strided" (within rows too) or "permuted"."""

    def __str__(self) -> str:
        return f"{self.dtype}-{self.size}-{self.view}"


class Draw:
    """The inputs of one case."""

    def __init__(self, rng: np.random.Generator, variant: Variant, device: Device) -> None:
        self.rng = rng
        self.variant = variant
        self.dtype = dtype(variant.dtype)
        self._device = device

    def pick(self, *options: T) -> T:
        return options[self.rng.integers(len(options))]

    def integer(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def number(self, low: float, high: float) -> float:
        return float(self.rng.uniform(low, high))

    def by_size(self, tiny: T, even: T, ragged: T, large: T) -> T:
        return {"tiny": tiny, "even": even, "ragged": ragged, "large": large}[self.variant.size]

    def row(self) -> int:
        """A row length that is whole blocks of the variant's type."""
        block = self.dtype.block_size
        length = self.by_size(1, 256, 2 * self.integer(4, 50) + 1, self.integer(513, 700))
        return -(-length // block) * block

    def shape(self, rank: int | None = None) -> Shape:
        outer = self.by_size((1, 1, 1), (1, 2, 4), (2, 3, self.pick(4, 5, 6)), (1, 2, 33))
        return (*outer, self.row())[-(rank or self.by_size(1, 2, 4, 3)) :]

    def batch(self) -> Shape:
        """Leading axes for weights. Dense ones have none, since layouts take only matrices."""
        return () if self.variant.view == "dense" else (2, 3)

    def tensor(
        self, shape: Shape, kind: DTypeLike | None = None, low: float = -2, high: float = 3
    ) -> Tensor:
        """Random values. They lean to one side, since a sum near 0 has no relative accuracy."""
        kind = dtype(kind or self.dtype)
        if kind.name in _SCALE_OFFSETS:
            return self._viewed(random_bytes(self.rng, kind, shape), kind, shape)
        spread = 40 if kind.is_integer else 1
        return self.of(self.rng.uniform(low, high, shape) * spread, kind)

    def indices(self, shape: Shape, count: int) -> Tensor:
        kind = "i32" if self.variant.view == "dense" else self.pick("i32", "i64")
        return self.of(self.rng.integers(count, size=shape), kind)

    def of(self, values: Array, kind: DTypeLike | None = None) -> Tensor:
        """These values, in the variant's kind of view."""
        kind = dtype(kind or self.dtype)
        return self._viewed(kind.encode(values), kind, values.shape)

    def _viewed(self, stored: Array, kind: DType, shape: Shape) -> Tensor:
        rank, view = len(shape), self.variant.view
        blocks = stored.view(np.uint8).reshape(
            *shape[:-1], shape[-1] // kind.block_size, kind.block_bytes
        )
        if view == "dense":
            return self._stored(blocks, kind)
        if view == "permuted":
            whole_rows = kind.is_quantized or (rank > 2 and self.pick(True, False))
            moved = rank - whole_rows
            order = [*np.roll(np.arange(moved), self.pick(1, -1)), *range(moved, rank)]
            parent = self._stored(blocks.transpose(*order, rank), kind)
            return parent.transpose(tuple(np.argsort(order).tolist()))
        steps = [self.pick(1, 2) for _ in shape[:-1]]
        steps.append(2 if view == "strided" and not kind.is_quantized else 1)
        box = [slice(1, 1 + n * s, s) for n, s in zip(blocks.shape, steps, strict=False)]
        around = np.full((*(each.stop + 1 for each in box), kind.block_bytes), POISON, np.uint8)
        around[tuple(box)] = blocks
        box[-1] = slice(kind.block_size, box[-1].stop * kind.block_size, steps[-1])
        return self._stored(around, kind)[tuple(box)]

    def _stored(self, blocks: Array, kind: DType) -> Tensor:
        shape = (*blocks.shape[:-2], blocks.shape[-2] * kind.block_size)
        return from_bytes(blocks.tobytes(), dtype=kind, shape=shape, device=self._device)
