"""Random programs with views and in-place writes, on random devices, against plain NumPy."""

import numpy as np
import pytest
from support.async_card import AsyncCard
from support.card import Card

import ggml_core as gg


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


# Each keeps values small, so that rounding does not grow along a program.
UNARY = {
    "neg": np.negative,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "cont": np.copy,
    "soft_max": softmax,
    "mean": lambda x: x.mean(-1, keepdims=True),
}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
OPS = [*UNARY, *BINARY, "scale", "mul_mat", "concat", "get_rows", "set_rows"]


def random_devices(rng):
    """Two or three cards with some of the ops each, and the host's devices."""
    cards = [
        (Card, AsyncCard)[rng.integers(2)](f"card{n}", ops={op for op in OPS if rng.random() < 0.6})
        for n in range(rng.integers(2, 4))
    ]
    return [*cards, gg.device("reference"), gg.devices()[0]]


class Program:
    """Steps that each add a value. A step is a function of the values, for ggml and for NumPy."""

    def __init__(self, rng, devices, arrays, length):
        self.rng, self.devices, self.steps = rng, devices, []
        self.values = [each.copy() for each in arrays]
        kinds = [self.unary, self.binary, self.product, self.concat, self.get_rows, self.move]
        kinds += [self.view, self.view, self.set_rows, self.set_rows]
        for _ in range(length):
            self.steps.append(self.pick(kinds)(int(rng.integers(len(self.values)))))
            self.values.append(self.steps[-1][1](self.values))

    def on_tensors(self, tensors):
        values = list(tensors)
        for step, _ in self.steps:
            values.append(step(values))
        return values

    def on_arrays(self, arrays):
        values = list(arrays)
        for _, step in self.steps:
            values.append(step(values))
        return values

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def partner(self, fits):
        return self.pick([n for n, value in enumerate(self.values) if fits(value.shape)])

    def unary(self, a):
        name = self.pick(list(UNARY))
        return lambda v: getattr(gg.ops, name)(v[a]), lambda v: UNARY[name](v[a])

    def binary(self, a):
        name, (rows, columns) = self.pick(list(BINARY)), self.values[a].shape
        b = self.partner(lambda shape: shape[0] in (1, rows) and shape[1] in (1, columns))
        return (
            lambda v: gg.ops.scale(getattr(gg.ops, name)(v[a], v[b]), 0.5),
            lambda v: BINARY[name](v[a], v[b]) * 0.5,
        )

    def product(self, a):
        length = self.values[a].shape[1]
        b = self.partner(lambda shape: shape[1] == length)
        return (
            lambda v: gg.ops.scale(gg.ops.mul_mat(v[a], v[b]), 1 / length),
            lambda v: v[b] @ v[a].T / length,
        )

    def concat(self, a):
        b = self.partner(lambda shape: shape[1] == self.values[a].shape[1])
        return lambda v: gg.ops.concat(v[a], v[b], 0), lambda v: np.concatenate([v[a], v[b]])

    def get_rows(self, a):
        indices = self.rng.integers(len(self.values[a]), size=4)
        return lambda v: gg.ops.get_rows(v[a], indices), lambda v: v[a][indices]

    def move(self, a):
        device = self.pick(self.devices)
        return lambda v: gg.ops.cont(v[a]).to(device), lambda v: v[a].copy()

    def view(self, a):
        starts = self.rng.integers(0, -(-np.array(self.values[a].shape) // 2)).tolist()
        box = tuple(slice(start, None, self.pick([1, 1, 2])) for start in starts)
        step = self.pick([lambda v: v[a].T, lambda v: v[a][box], lambda v: v[a][box[0]]])
        return step, step

    def set_rows(self, a):
        rows, columns = self.values[a].shape
        b = self.partner(lambda shape: shape[1] == columns)
        indices = self.rng.permutation(rows)[: min(len(self.values[b]), 3)]

        def on_arrays(v):
            v[a][indices] = v[b][: len(indices)].copy()
            return v[a]

        return lambda v: gg.ops.set_rows(v[a], v[b][: len(indices)], indices), on_arrays


def start(seed):
    rng = np.random.default_rng(seed)
    devices = random_devices(rng)
    arrays = [rng.uniform(-1, 1, shape) for shape in [(4, 4), (4, 6), (6, 4), (4, 4)]]
    program = Program(rng, devices, arrays, length=30)
    tensors = [gg.tensor(each, device=program.pick(devices)) for each in arrays]
    return rng, program, arrays, tensors


def assert_equal(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_allclose(tensor.numpy(), array, atol=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_eager_results_are_as_if_in_program_order(seed):
    rng, program, arrays, tensors = start(seed)
    got, want = program.on_tensors(tensors), program.on_arrays(arrays)
    # The values that are dropped here become temporaries, and the rest are read in any order.
    kept = rng.permutation(len(got))[:12]
    got = [got[n] for n in kept]
    assert_equal(got, [want[n] for n in kept])
    assert_equal(tensors, arrays)


@pytest.mark.parametrize("seed", range(40))
def test_compiled_results_and_state_follow_numpy_over_several_calls(seed):
    rng, program, arrays, tensors = start(seed)
    kept = rng.permutation(len(program.values))[:6]

    def function(host_argument, tensor_argument):
        values = program.on_tensors([host_argument, tensor_argument, *tensors[2:]])
        return [values[n] for n in kept]

    step = gg.compile(function, devices=program.devices[: rng.integers(3)])
    for _ in range(3):
        fresh = rng.uniform(-1, 1, (4, 4))
        pending, before = gg.ops.neg(tensors[2]), -arrays[2]
        got, want = step(fresh, tensors[1]), program.on_arrays([fresh.copy(), *arrays[1:]])
        assert_equal(got, [want[n] for n in kept])
        assert_equal([pending, *tensors[1:]], [before, *arrays[1:]])
