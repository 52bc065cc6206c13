"""A product with 4-bit weights, and where it ran."""

import numpy as np

import ggml_core as gg

w = gg.tensor(np.random.default_rng(0).standard_normal((4, 256)), dtype="q4_0")
y = gg.tensor(np.ones((2, 256))) @ w.T
print(y.numpy(), gg.explain(y), sep="\n")
