"""What ggml's vectors leave out: defaults, edge cases, ggml's quirks, and bad arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ggml_core as gg
from ggml_core import ops


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def ints(*values):
    return np.array(values, np.int32)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.fixture(params=[device.name for device in gg.devices() if device.automatic])
def run(request):
    """Computes an op on NumPy arrays, on each device that work may go to unasked."""

    def run(op, *args, **params):
        return gg.compile(lambda: op(*args, **params), devices=[request.param])().numpy()

    return run


def test_ties_go_to_the_first(run):
    x = np.tile(np.float32([1, 3, 3, 1]), (1, 10))
    assert run(ops.argmax, x) == [1]
    assert_array_equal(run(ops.argsort, x), np.argsort(x, kind="stable"))
    assert_array_equal(run(ops.argsort, x, descending=True), np.argsort(-x, kind="stable"))


def test_rows_with_nothing_to_normalize_give_zeros(run):
    hidden = np.full((2, 4), -np.inf, np.float16)
    kv = ones(1, 1, 4, 8)
    assert_array_equal(run(ops.soft_max, ones(2, 4), hidden), 0)
    assert_array_equal(run(ops.flash_attn_ext, ones(1, 1, 2, 8), kv, kv, hidden), 0)
    assert_array_equal(run(ops.rms_norm, np.zeros((2, 4)), eps=0), 0)


@pytest.mark.parametrize("op", [ops.gelu, ops.gelu_erf, ops.gelu_quick, ops.silu, ops.hardswish])
def test_activations_hold_far_from_zero(op, run):
    assert_allclose(run(op, np.float32([-1e5, 1e5])), [0, 1e5], atol=1e-6)


@pytest.mark.parametrize("args", [(5,), (1, 1.3, 0.1), (3, -2, -0.5), (3, 1), (0, 0)])
def test_arange_counts_as_numpy_does(args, run):
    assert_allclose(run(ops.arange, *args), np.arange(*args), rtol=1e-6)


def test_upscale_finds_indices_in_integers(run):
    for length in (16, 32):
        got = run(ops.upscale, np.arange(14.0), (length,))
        assert_array_equal(got, np.arange(length) * 14 // length)


def test_rope_is_exact_at_far_positions(run):
    x, position = random(1, 1, 128), 131_000
    turns = np.exp(1j * position * 1e4 ** (-np.arange(64) / 64))
    want = (x.view(np.complex64) * turns).view(np.float64)
    assert_allclose(run(ops.rope, x, [position]), want, atol=1e-4)


def test_count_equal_counts_every_axis(run):
    assert run(ops.count_equal, *[ones(3, 4, 5, dtype=np.int32)] * 2) == [60]


def test_casts_to_integers_truncate_and_saturate(run):
    x = np.float32([-1.9, 1.9, 3e9, -3e9, np.nan, np.inf])
    assert run(ops.cast, x, "i32").tolist() == [-1, 1, 2**31 - 1, -(2**31), 0, 2**31 - 1]
    assert run(ops.cast, np.int64([2**40 + 1, 2**62 + 3]), "i32").tolist() == [1, 3]


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_q4_0_block_of_zeros_has_ggml_s_bytes(zero):
    x = gg.tensor(np.full(32, zero), device="reference")
    assert ops.quantize(x, "q4_0").tobytes() == b"\x00\x80" + b"\x88" * 16


def test_length_limits_attention_and_the_scale_has_a_default(run):
    q, k, v = random(2, 3, 16), random(2, 9, 16), random(2, 9, 8)
    weights = np.exp(q @ k[:, :5].mT / 4)
    want = (weights / weights.sum(-1, keepdims=True) @ v[:, :5]).swapaxes(0, 1)
    assert_allclose(run(ops.flash_attn_ext, q, k, v, length=[5]), want, atol=5e-3)


def test_of_rows_with_one_index_the_last_wins(run):
    got = run(ops.set_rows, np.zeros((2, 1)), np.float32([[1], [2], [3]]), [1, 0, 1])
    assert got.tolist() == [[2], [3]]


def test_vectors_and_python_numbers_are_operands(run):
    assert run(ops.mul_mat, [[1, 2], [3, 4], [5, 6]], [1, 1]).tolist() == [3, 7, 11]
    assert run(ops.add, [1, 2], 3).tolist() == [4, 5]


def test_im2col_and_mul_mat_make_a_convolution(run):
    weights, x = random(4, 3, 2, 2), random(1, 3, 5, 6)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), axis=(2, 3))
    got = run(lambda: ops.mul_mat(weights.reshape(4, -1), ops.im2col(weights, x)))
    assert_allclose(got, np.einsum("nchwij,ocij->nhwo", windows, weights), atol=1e-4)


@pytest.mark.parametrize(
    ("op", "args", "want"),
    [
        (ops.add, (ones(0, 3), ones(3)), ones(0, 3)),
        (ops.sum, (ones(0, 3),), [0]),
        (ops.sum_rows, (ones(2, 0),), [[0], [0]]),
        (ops.mul_mat, (ones(3, 0), ones(2, 0)), np.zeros((2, 3))),
        (ops.concat, (ones(0, 2), ones(1, 2)), [[1, 1]]),
        (ops.pad, (ones(0), [(1, 1)]), [0, 0]),
        (ops.acc, (ones(2), ones(0), [2]), [1, 1]),
        (ops.get_rows, (ones(3, 2), ints()), ones(0, 2)),
        (ops.get_rows, (ones(3, 2), []), ones(0, 2)),
        (ops.set_rows, (ones(3, 2), ones(0, 2), ints()), ones(3, 2)),
        (ops.count_equal, (ints(), ints()), [0]),
        (ops.flash_attn_ext, (ones(1, 1, 4), ones(1, 0, 4), ones(1, 0, 2)), [[[0, 0]]]),
        (ops.conv_transpose_1d, (ones(0, 1, 2), ones(0, 1)), [[0, 0]]),
    ],
)
def test_empty_tensors(op, args, want, run):
    got = run(op, *args)
    assert (got.shape, got.tolist()) == (np.shape(want), np.asarray(want).tolist())


@pytest.mark.parametrize("index", [3, -1])
def test_an_index_inside_a_tensor_is_checked_when_the_op_runs(index, run):
    with pytest.raises(gg.IndexRangeError):
        run(ops.get_rows, ones(3, 2), gg.tensor(ints(index)))


HEADS = ones(1, 4, 2, 8)
IMAGE = ones(1, 3, 4, 4)

BAD_CALLS = {
    gg.ShapeError: [
        (ops.add, ones(3), ones(2, 3)),
        (ops.add, ones(4), ones(3)),
        (ops.add, ones(4), ones(0)),
        (ops.add1, ones(4), ones(2)),
        (ops.swiglu, ones(3)),
        (ops.swiglu, ones(4), ones(2)),
        (ops.cast, ones(33), "q8_0"),
        (ops.repeat, ones(2), (3,)),
        (ops.repeat, ones(2, 2), (4,)),
        (ops.repeat, ones(2), (2,) * 5),
        (ops.upscale, ones(0), (2,)),
        (ops.concat, ones(2, 3), ones(2, 4), 0),
        (ops.concat, ones(2, 3), ones(2), 1),
        (ops.pad, ones(2, 3), [(1, 1)]),
        (ops.acc, ones(4), ones(2), [3]),
        (ops.get_rows, ones(2, 3, 4), ints(0)),
        (ops.get_rows, ones(3, 4), np.zeros((1, 1, 1, 1), np.int32)),
        (ops.set_rows, ones(3, 4), ones(1, 5), ints(0)),
        (ops.set_rows, ones(3, 4), ones(2, 4), ints(0)),
        (ops.set_rows, ones(3, 3, 4), ones(3, 1, 4), ints([0], [0])),
        (ops.mean, ones(2, 0)),
        (ops.argmax, ones(2, 0)),
        (ops.count_equal, ints(1), ints(1, 2)),
        (ops.mul_mat, ones(8, 64), ones(4, 32)),
        (ops.mul_mat, ones(2, 8, 4), ones(3, 8, 4)),
        (ops.mul_mat_id, ones(2, 8, 4), ones(1, 3, 4), ints([0, 1])),
        (ops.mul_mat_id, ones(8, 4), ones(1, 1, 4), ints([0])),
        (ops.soft_max, ones(3, 4), ones(2, 4)),
        (ops.soft_max, ones(3, 4), ones(3, 5)),
        (ops.flash_attn_ext, HEADS, ones(1, 3, 2, 8), ones(1, 3, 2, 8)),
        (ops.flash_attn_ext, HEADS, HEADS, ones(1, 4, 3, 8)),
        (ops.rope, ones(2, 1, 8), ints(0)),
        (ops.rope, ones(1, 1, 8), ints(0), ones(8)),
        (ops.timestep_embedding, ones(2, 2), 8),
        (ops.im2col, ones(1, 2, 3, 3), IMAGE),
        (ops.im2col, ones(1, 3, 5, 5), IMAGE),
        (ops.pool_2d, IMAGE, "max", 5),
        (ops.conv_transpose_1d, ones(2, 3, 4), ones(3, 5)),
    ],
    gg.DTypeError: [
        (ops.relu, ints(1)),
        (ops.cast, ones(256), "q4_k"),
        (ops.quantize, ones(32), "i32"),
        (ops.concat, ones(2), ones(2, dtype=np.float16)),
        (ops.get_rows, ones(3, 4), ones(1)),
        (ops.count_equal, ones(1), ones(1)),
        (ops.mul_mat, ones(2, 32), gg.tensor(ones(2, 32), "q8_0", device="reference")),
    ],
    gg.IndexRangeError: [
        (ops.get_rows, ones(3, 4), [3]),
        (ops.set_rows, ones(3, 4), ones(1, 4), [-1]),
        (ops.mul_mat_id, ones(2, 8, 4), ones(1, 1, 4), [[2]]),
    ],
    gg.ArgumentError: [
        (ops.scale, ones(2), np.nan),
        (ops.scale, ones(2), "2"),
        (ops.scale, ones(2), 1e39),
        (ops.clamp, ones(2), 1, 0),
        (ops.concat, ones(2), ones(2), 1),
        (ops.pad, ones(2), [(-1, 0)]),
        (ops.pad_reflect_1d, ones(3), 3),
        (ops.arange, 0, 1, 0),
        (ops.arange, 0, 1e30),
        (ops.norm, ones(2), -1),
        (ops.group_norm, IMAGE, 0),
        (ops.diag_mask_inf, ones(2, 2), 1.5),
        (ops.soft_max, ones(2), None, 1, 8),
        (ops.rope, ones(1, 1, 8), ints(0), None, 3),
        (ops.rope, ones(1, 1, 8), ints(0), None, 10),
        (ops.rope, ones(1, 1, 8), ints(0), None, 8, "mrope"),
        (ops.rope, ones(1, 1, 8), ints(0), None, 8, "neox", 0, 1e4, 0.5, 1),
        (ops.im2col, ones(1, 3, 2, 2), IMAGE, 0),
        (ops.im2col, ones(1, 3, 2, 2), IMAGE, (1, 1, 1)),
        (ops.pool_2d, IMAGE, "min", 2),
        (ops.pool_2d, IMAGE, "max", 2, 1, 2),
    ],
}


@pytest.mark.parametrize(
    ("error", "op", "args"),
    [(error, op, args) for error, calls in BAD_CALLS.items() for op, *args in calls],
)
def test_a_bad_call_is_refused_at_once_and_names_the_op(error, op, args):
    with pytest.raises(error, match=f"^{op.__name__}: "):
        op(*args)
