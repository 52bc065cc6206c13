"""Evaluation outside `compile`: pending ops run when a result is read or an input is written."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable

from ._contract.device import BackendOptions
from ._contract.op import Slot
from ._errors import ArgumentError, FreedError, IndexRangeError
from ._graph import IN_PLACE, Node, pending_nodes
from ._report import Report
from ._scheduler.executor import Backends, Executable, allocate
from ._scheduler.placement import Placer
from ._scheduler.plan import Plan


class ForkSafeLock:
    """A reentrant lock that a forked child finds open, since its holder is not in the child."""

    def __init__(self) -> None:
        self.reset()
        _locks.add(self)

    def reset(self) -> None:
        self.lock = threading.RLock()


def _reset_locks() -> None:
    for each in _locks:
        each.reset()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_locks)

graph = ForkSafeLock()
"""Guards every node that is not part of a trace."""
_backends = Backends(BackendOptions())

readers_added = 0
"""While it stands still, a compiled call need not look for readers of what it writes."""


def watch_sources(node: Node) -> None:
    """Record that the pending `node` needs what its inputs hold now."""
    global readers_added
    with graph.lock:
        for source in node.sources:
            if source.readers is None:
                source.readers = weakref.WeakSet()
            source.readers.add(node)
        readers_added += 1


def prepare_to_write(node: Node) -> None:
    """Evaluate `node`, and whatever still needs its present contents."""
    with graph.lock:
        evaluate([node])
        for reader in sorted(node.readers or (), key=lambda reader: reader.order):
            # That mistake is the reader's, and is raised when it is read.
            with contextlib.suppress(FreedError, IndexRangeError):
                evaluate([reader])


def stored_slot(node: Node) -> Slot:
    """The slot of `node`, which is evaluated if it is pending."""
    if node.slot is None:
        evaluate([node])
    assert node.slot is not None
    return node.slot


def evaluate(targets: Iterable[Node]) -> None:
    with graph.lock:
        plan, placer, results = _plan(list(targets))
        if not plan.stages and not results:
            return
        plan.admit_fallbacks(strict=False)
        for slot in results.values():
            slot.buffer = allocate(slot.memory, slot.size)
        arenas = {memory: allocate(memory, size) for memory, size in plan.arena_sizes.items()}
        try:
            Executable(plan, arenas, _backends).run()
        finally:
            for arena in arenas.values():
                arena.free()
        for node, slot in results.items():
            for source in node.sources:
                if source.readers is not None:
                    source.readers.discard(node)
            node.device = placer.home(node) if not slot.memory.is_host else node.device
            node.slot, node.call, node.report = slot, None, plan.report


def explain(node: Node) -> Report:
    with graph.lock:
        return node.report or _plan([node])[0].report


def _plan(targets: list[Node]) -> tuple[Plan, Placer, dict[Node, Slot]]:
    if any(node.trace for node in targets):
        raise ArgumentError(
            "this tensor belongs to a compiled function and has no values of its own; "
            "return it from the function and use the result"
        )
    nodes = pending_nodes(targets)
    placer = Placer(nodes, ())
    placer.place_all()
    # Intermediate results that the user still holds are kept, so nothing is computed twice.
    wanted = set(targets)
    results = {
        node: placer.bring_home(node)
        for node in nodes
        if (node in wanted or (node.handle and node.handle() is not None))
        and not (node.call and node.call.name == IN_PLACE)
    }
    stored = {source.slot for node in nodes for source in node.sources if source.slot}
    return Plan(placer.actions, stored.union(results.values())), placer, results
