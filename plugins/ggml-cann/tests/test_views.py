"""The arithmetic of views and planes, against NumPy and the gguf package."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import ggml_core as gg
from ggml_cann import _planes
from ggml_cann._lowering.views import Scratch, View, tiled

quickly = settings(max_examples=60, deadline=None, derandomize=True)


def positions(view):
    """The element number that each index of the view reads."""
    axes = zip(np.indices(view.shape), view.strides, strict=True)
    return view.offset + sum(index * stride for index, stride in axes)


@quickly
@given(array_shapes(min_dims=2, max_dims=4), st.data())
def test_views_pick_the_elements_that_numpy_does(shape, data):
    view = View.dense(Scratch(0), "f32", shape).swapaxes(0, -1)
    array = np.arange(view.size).reshape(shape).swapaxes(0, -1)
    start, step = data.draw(st.integers(0, shape[0] - 1)), data.draw(st.integers(1, 3))
    key = (data.draw(st.integers(0, shape[-1] - 1)), None, ..., slice(start, None, step))
    np.testing.assert_array_equal(positions(view[key]), array[key])
    try:
        merged = view.reshape(-1, shape[0])
    except gg.ShapeError:
        assert not np.shares_memory(array.reshape(-1, shape[0]), array)
    else:
        np.testing.assert_array_equal(positions(merged), array.reshape(-1, shape[0]))


@quickly
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=4))
def test_broadcasting_a_tiled_view_is_tiling(axes):
    shape, repeats = zip(*axes, strict=True)
    small = View.dense(Scratch(0), "f32", shape)
    want = np.tile(positions(small), repeats)
    small, large = tiled(small, View.dense(Scratch(0), "f32", want.shape))
    got = np.broadcast_to(positions(small), large.shape)
    np.testing.assert_array_equal(got.reshape(want.shape), want)


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_planes_hold_the_values_that_gguf_decodes(name):
    dtype, kind = gg.dtype(name), gguf.GGMLQuantizationType[name.upper()]
    stored = gguf.quants.quantize(np.random.default_rng(0).normal(size=(5, 96)), kind)
    codes, scales = _planes.split(dtype, stored.ravel())
    np.testing.assert_array_equal(_planes.join(dtype, codes, scales), stored.ravel())
    signed = codes.view(np.int8)
    if name == "q4_0":
        signed = np.stack([signed << 4 >> 4, signed >> 4], axis=-1)
    values = signed.reshape(-1, 32) * scales.view(np.float16).astype(np.float32)[:, None]
    np.testing.assert_array_equal(values.reshape(5, 96), gguf.quants.dequantize(stored, kind))
