import numpy as np

from .._dtypes import Array
from .axes import Formulas, ranked


def rms_norm(x: Array, eps: float) -> Array:
    root = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)
    return np.where(root == 0, 0, x / root)


def norm(x: Array, eps: float) -> Array:
    return rms_norm(x - x.mean(axis=-1, keepdims=True), eps)


def group_norm(x: Array, n_groups: int, eps: float) -> Array:
    x = ranked(x)
    batch, channels = x.shape[:2]
    size = -(-channels // n_groups)
    groups = [x[:, start : start + size].reshape(batch, -1) for start in range(0, channels, size)]
    return np.concatenate([norm(group, eps) for group in groups], axis=1)


FORMULAS: Formulas = {
    "norm": norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "sum": np.sum,
    "sum_rows": lambda x: x.sum(axis=-1),
    "mean": lambda x: x.mean(axis=-1),
    "argmax": lambda x: x.argmax(axis=-1),
    "argsort": lambda x, descending: np.argsort(-x if descending else x, kind="stable"),
    "count_equal": lambda a, b: np.sum(a == b),
}
