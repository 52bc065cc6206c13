"""The graphs that a device is asked to compute: single ops, and runs that it might fuse."""

from . import attention, elementwise, movement, products, reductions, runs, sequences, windows
from .table import Case

_FAMILIES = (elementwise, movement, reductions, products, attention, sequences, windows, runs)

CASES = {
    f"{name}.{variant}": Case(graph, variant)
    for family in _FAMILIES
    for name, (variants, graph) in family.GRAPHS.items()
    for variant in variants
}
"""By name, such as `add.tiled.f16-ragged-dense`. Its first word is a row of the report."""
