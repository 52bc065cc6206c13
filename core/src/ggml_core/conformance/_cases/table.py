"""The variants in which the families of cases run their graphs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ... import Tensor
from ...ops._checks import ENCODABLE, WEIGHTS
from .._draw import Draw, Variant

Graph: TypeAlias = Callable[[Draw], Tensor | tuple[Tensor, ...]]
Graphs: TypeAlias = dict[str, tuple[Sequence[Variant], Graph]]


class Case(NamedTuple):
    graph: Graph
    variant: Variant


def variants(types: Iterable[object], *forms: str) -> list[Variant]:
    """Each type in each form, which is `SIZE` or `SIZE-VIEW`."""
    return [Variant(str(kind), *form.split("-")) for kind in types for form in forms]


SIZES = ("tiny", "even", "ragged", "large")
VIEWS = ("ragged-sliced", "ragged-strided", "ragged-permuted")

ONCE = variants(["f32"], "ragged")
DENSE = variants(["f32"], *SIZES)
F32 = variants(["f32"], *SIZES, *VIEWS)
FLOAT = F32 + variants(["f16"], "ragged", "ragged-permuted") + variants(["bf16"], "ragged")
PLAIN = FLOAT + variants(["i32"], "ragged", "ragged-sliced") + variants(["i8", "i64"], "ragged")
BLOCK = variants(ENCODABLE, "even", "ragged-sliced")
WEIGHT = variants(WEIGHTS, "even", "ragged", "ragged-sliced")
