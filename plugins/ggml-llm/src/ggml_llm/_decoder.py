"""The compiled graph, run on one batch of tokens at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import ggml_core as gg

from ._architecture import Architecture
from ._graph import Graph
from ._settings import Settings

Logits: TypeAlias = NDArray[np.float32]

# Each size is traced once, on first use. The largest bounds the memory that a prompt needs.
BATCH_SIZES = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
# With logits for every token, they are most of a batch's memory.
SCORED_BATCH = 64


def largest_batch(room: int) -> int:
    """The most tokens to run at once, if they and their padding must fit into `room`."""
    return BATCH_SIZES[bisect_right(BATCH_SIZES, room) - 1]


def working_bytes(architecture: Architecture, context: int) -> int:
    """An upper estimate of the memory that a batch needs besides weights and cache."""
    batch = largest_batch(context)
    activations = batch * (3 * architecture.hidden + 4 * architecture.width)
    logits = min(SCORED_BATCH, context) * architecture.vocabulary
    return 4 * (activations + logits) + 2 * batch * context


class Decoder:
    """Runs tokens at given positions. It does not know what the KV cache holds, and has no lock."""

    def __init__(
        self,
        architecture: Architecture,
        tensors: Mapping[str, gg.Tensor],
        context: int,
        settings: Settings,
    ) -> None:
        self.vocabulary = architecture.vocabulary
        self.context = context
        self.step = gg.compile(
            Graph(architecture, tensors).forward,
            strict=settings.strict,
            devices=settings.devices,
            threads=settings.threads,
            profile=settings.profile,
        )
        tokens = np.zeros(BATCH_SIZES[-1], np.int32)
        # Made once, since a step leaves NumPy's code out of the caches.
        self._token_ids, self._batches = tokens.data, {size: tokens[:size] for size in BATCH_SIZES}
        self._counts = np.arange(context + 1, dtype=np.int32)
        # Row p of the causal mask is p + 1 zeros and then -inf: each a window on one such run.
        ramp = np.repeat(np.array([0, -np.inf], np.float16), [context, context - 1])
        self._masks = sliding_window_view(ramp, context)[::-1]

    def run(self, tokens: Sequence[int], past: int, out: Logits | None = None) -> Logits:
        """Run one batch after `past` tokens, and return each token's logits.

        Given `out`, of shape (1, vocabulary), only the last token's are computed, into it.
        """
        size = BATCH_SIZES[bisect_left(BATCH_SIZES, len(tokens))]
        # Padding is run as tokens. No real one sees it, and later ones overwrite its cache rows.
        for at in range(size):
            self._token_ids[at] = tokens[at] if at < len(tokens) else 0
        if out is not None:
            self.step(*self._inputs(size, past, len(tokens) - 1), out=out)
            return out
        out = np.empty((size, self.vocabulary), np.float32)
        self.step(*self._inputs(size, past, None), out=out)
        return out[: len(tokens)]

    def explain(self, size: int) -> gg.Report:
        """How a batch of `size` tokens would run."""
        return self.step.explain(*self._inputs(size, 0, size - 1))

    def _inputs(self, size: int, past: int, last: int | None) -> tuple[Any, ...]:
        """The arguments of `Graph.forward`, all views, so that a step allocates nothing."""
        counts, end = self._counts, past + size
        wanted = None if last is None or size == 1 else counts[last : last + 1]
        length = counts[end : end + 1]
        return self._batches[size], counts[past:end], self._masks[past:end], length, wanted
