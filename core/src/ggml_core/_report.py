"""What the scheduler decided, for people to read."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Item = TypeVar("Item")


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Left-aligned columns, as the `ggml` commands print them."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_bytes(count: int) -> str:
    """A size such as `91.7 MiB`."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"


def warn(message: str) -> None:
    """Say that work or data went somewhere slower. Unless configured, logging uses stderr."""
    import logging

    logging.getLogger("ggml").warning("ggml: %s", message)


@dataclass(frozen=True, slots=True)
class Step:
    """One op: where it runs, on which kernel, and why there."""

    op: str
    device: str
    kernel: str
    reason: str
    fallback: bool = False


class Rows(Sequence[Item]):
    """A read-only list that prints as a table."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = tuple(items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return str(self)

    @abstractmethod
    def __str__(self) -> str: ...


class Report(Rows[Step]):
    """The steps of a computation, in order."""

    def __init__(
        self, steps: Iterable[Step], copies: Mapping[str, int], arenas: Mapping[str, int]
    ) -> None:
        super().__init__(steps)
        self.copies = copies
        """Bytes copied on each run, by route."""
        self.arenas = arenas
        """Bytes for intermediate results, by memory."""

    def summary(self) -> str:
        """A table that counts equal steps."""
        rows = [(count, *_cells(step)) for step, count in Counter(self).items()]
        return self._table("COUNT", rows)

    def __str__(self) -> str:
        return self._table("STEP", [(at, *_cells(step)) for at, step in enumerate(self, 1)])

    def _table(self, first: str, rows: Iterable[Sequence[object]]) -> str:
        lines = [format_table((first, "OP", "DEVICE", "KERNEL", "REASON"), rows)]
        lines += [f"copies {route}: {format_bytes(n)}" for route, n in self.copies.items()]
        lines += [f"arena in {memory}: {format_bytes(n)}" for memory, n in self.arenas.items()]
        return "\n".join(lines)


def _cells(step: Step) -> tuple[str, ...]:
    return step.op, step.device, step.kernel, "fallback: " * step.fallback + step.reason
