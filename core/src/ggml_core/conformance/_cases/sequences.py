from functools import partial

from ... import Tensor, ops
from .._draw import Draw
from .table import DENSE, F32, FLOAT, Graphs


def arange(d: Draw) -> Tensor:
    start, step = d.number(-5, 5), d.by_size(1, 1, -0.3, 0.375)
    return ops.arange(start, start + step * (d.row() - 0.5), step)


def timestep_embedding(d: Draw) -> Tensor:
    timesteps = d.tensor((d.integer(1, 5),), None, 0, 100)
    return ops.timestep_embedding(timesteps, d.row() + 2, d.by_size(100, 10000, 10000, 100))


def rope(mode: str, scaled: bool, d: Draw) -> Tensor:
    tokens, width = d.by_size((1, 2), (4, 64), (5, 44), (33, 128))
    x = d.tensor((*d.batch()[:1], tokens, 3, width))
    positions = d.indices((tokens,), 500)
    if not scaled:
        return ops.rope(x, positions, mode=mode, freq_base=d.by_size(1e4, 1e4, 1e5, 5e5))
    n_dims = d.by_size(width, width, 24, 96)
    factors = d.tensor((n_dims // 2,), "f32", 1, 8) if d.variant.size != "even" else None
    yarn = d.by_size(0, 1, 0.7, 0)
    return ops.rope(x, positions, factors, n_dims, mode, 512, 1e4, 0.25, yarn, 1.3, 16, 2)


GRAPHS: Graphs = {
    "arange": (DENSE, arange),
    "timestep_embedding": (F32, timestep_embedding),
    "rope.normal": (FLOAT, partial(rope, "normal", False)),
    "rope.neox": (FLOAT, partial(rope, "neox", False)),
    "rope.normal-scaled": (F32, partial(rope, "normal", True)),
    "rope.neox-scaled": (F32, partial(rope, "neox", True)),
}
