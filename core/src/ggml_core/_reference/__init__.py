"""The `reference` device: every op in plain NumPy. Other devices are judged against it."""

import numpy as np

from .._contract.device import Device
from .._contract.hooks import Registry, hookimpl
from .._contract.op import Op, Support
from .._dtypes import Array
from . import attention, elementwise, movement, products, reductions, sequences, windows

_FAMILIES = (attention, elementwise, movement, products, reductions, sequences, windows)
_FORMULAS = {name: formula for family in _FAMILIES for name, formula in family.FORMULAS.items()}


def evaluate(op: Op) -> Array:
    """What `op.output.raw()` must hold after `op`. Computes in float64 and changes nothing."""
    kind = op.output.dtype
    if op.name in ("cont", "cast") and op.operands[0].dtype is kind:
        return op.operands[0].raw().copy()
    with np.errstate(all="ignore"):
        if op.name in movement.ON_STORED_ROWS:
            return movement.ON_STORED_ROWS[op.name](*op.operands).reshape(_stored_shape(op))
        values = _FORMULAS[op.name](*map(_widened, op.arrays()), **op.params)
    return kind.encode(np.reshape(values, op.output.shape))


def _widened(values: Array | None) -> Array | None:
    if values is None or values.dtype.kind == "i":
        return values
    return values.astype(np.float64)


def _stored_shape(op: Op) -> tuple[int, ...]:
    return (*op.output.shape[:-1], -1)


class ReferenceDevice(Device):
    name = "reference"
    description = "NumPy in float64: slow, and the measure of all others"
    kind = "cpu"
    priority = -100

    def supports(self, op: Op) -> Support:
        return Support.yes("numpy")

    def run(self, op: Op) -> None:
        op.output.write(evaluate(op))


@hookimpl
def ggml_registry() -> Registry:
    return Registry(contract=1, devices=[ReferenceDevice()], summary=f"NumPy {np.__version__}")
