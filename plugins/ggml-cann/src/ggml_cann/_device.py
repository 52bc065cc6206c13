import functools
import math
from collections.abc import Mapping

import ggml_core as gg

from ._backend import CannBackend
from ._lowering import Emitter, Refusal, lower
from ._memory import CannMemory
from ._native import Card
from ._pinned import CannHostMemory, pinning_is_allowed
from ._pools import choose_pool
from ._toolkit import Toolkit, load_toolkit

_MIN_OFFLOADED_ROWS = 32
_MAX_WORKSPACE = 2 << 30
_PAGE = 2 << 20  # the pool of virtual memory grows by whole huge pages


class CannDevice(gg.Device):
    kind = "gpu"
    automatic = False  # until it has been checked on real cards
    capabilities = frozenset({"async", "events"})
    memory: CannMemory

    def __init__(self, toolkit: Toolkit, card: Card, pinned: CannHostMemory) -> None:
        self.name = card.name
        self.description = toolkit.chip_name
        # Copies between 310P cards have been seen to succeed and deliver wrong data.
        self.memory = CannMemory(card, toolkit.chip_name, trusts_peers=not toolkit.chip.is_310p)
        self.host_memory = pinned if pinning_is_allowed() else None
        self.toolkit = toolkit
        self.pinned = pinned

    @property
    def details(self) -> Mapping[str, str]:  # type: ignore[override]
        # Asked late, because it opens the card.
        return {"pool": str(choose_pool(self.memory.card)), "acl": self.toolkit.version}

    @functools.cached_property
    def workspace(self) -> int:  # type: ignore[override]
        share = self.memory.capacity()[1] // 8
        return min(share + -share % _PAGE, _MAX_WORKSPACE)

    def supports(self, op: gg.Op) -> gg.Support:
        """An op is supported if it can be lowered, so the answer cannot drift from the code."""
        try:
            return gg.Support.yes(lower(Emitter(self.toolkit), op).kernel)
        except Refusal as refusal:
            return gg.Support.no(str(refusal))

    def offloads(self, op: gg.Op) -> bool:
        # Attention's last axis but one counts heads, for which no cache is worth copying.
        shape = op.output.shape[:-1] if op.name == "flash_attn_ext" else op.output.shape
        rows = math.prod(shape[-2:-1])
        return rows >= _MIN_OFFLOADED_ROWS and op.name != "get_rows"

    def open_backend(self, options: gg.BackendOptions) -> gg.Backend:
        return CannBackend(self, options)


@functools.cache
def find_devices() -> list[CannDevice]:
    toolkit = load_toolkit()
    cards = [Card(index) for index in range(toolkit.device_count)]
    pinned = CannHostMemory(cards[0])
    return [CannDevice(toolkit, card, pinned) for card in cards]
