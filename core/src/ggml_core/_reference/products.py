import numpy as np

from .._dtypes import Array
from .axes import Formulas, grouped, in_range, ranked


def mul_mat(weights: Array, x: Array) -> Array:
    x = ranked(x)
    return x @ grouped(weights, x.shape[:2]).mT


def mul_mat_id(experts: Array, x: Array, ids: Array) -> Array:
    x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    result = np.empty((*ids.shape, experts.shape[1]))
    for expert in np.unique(in_range("mul_mat_id", ids, len(experts))):
        result[ids == expert] = x[ids == expert] @ experts[expert].T
    return result


FORMULAS: Formulas = {"mul_mat": mul_mat, "mul_mat_id": mul_mat_id}
