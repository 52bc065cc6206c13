"""Picking the next token. Filters act in llama.cpp's order: top-k, top-p, min-p, temperature."""

import math
import random
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from numbers import Real
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggml_core import ArgumentError

from ._errors import ModelError
from ._settings import check_count

Floats: TypeAlias = NDArray[np.floating]
Indices: TypeAlias = NDArray[np.intp]

_FEW = 256
_GROUPS = 256


@dataclass(kw_only=True)
class Sampler:
    """Draws tokens from logits. The defaults are llama.cpp's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None

    def __post_init__(self) -> None:
        limits = {"temperature": math.inf, "top_p": 1, "min_p": 1}
        for name, limit in limits.items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) <= limit):
                raise ArgumentError(f"{name} must be a number from 0 to {limit}, not {value!r}")
        check_count("top_k", self.top_k, least=0)
        check_count("seed", self.seed, least=0)
        self._random = random.Random(None if self.seed is None else int(self.seed))

    def pick(self, logits: Floats) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(peak := logits.item(best)):
            raise ModelError(
                f"the model computed a logit of {peak}: its weights are damaged, or a "
                "device is at fault; try the file with the device `reference`"
            )
        if self.temperature == 0:
            return best
        if self.min_p:
            likely = (logits >= peak + math.log(self.min_p)).nonzero()[0]
            if likely.size <= _FEW:
                return self._pick_among_few(logits, peak, likely.tolist())
        return self._pick_among_many(logits, peak)

    def _pick_among_few(self, logits: Floats, peak: float, tokens: list[int]) -> int:
        """Pick from the `tokens` that min-p leaves, in plain Python.

        A step pushes NumPy's code out of the caches, so each of its functions costs some 10 us.
        """
        tokens.sort(key=logits.item, reverse=True)
        odds = [math.exp(logits.item(token) - peak) for token in tokens[: self.top_k or None]]
        sums = list(accumulate(odds))
        tempered = list(accumulate([each ** (1 / self.temperature) for each in odds]))
        rank = bisect_left(tempered, self._random.random() * tempered[-1])
        # Top-p also counts tokens that min-p drops. They can only raise its limit, and are slow
        # to find, so they matter only to a draw that is beyond the limit without them.
        if rank > bisect_left(sums, self.top_p * sums[-1]):
            last = bisect_left(sums, self.top_p * self._candidates(logits, peak)[2])
            if rank > last:
                rank = bisect_left(tempered, self._random.random() * tempered[last])
        return tokens[rank]

    def _pick_among_many(self, logits: Floats, peak: float) -> int:
        tokens, odds, total = self._candidates(logits, peak)
        kept = min(
            int(odds.cumsum().searchsorted(self.top_p * total)) + 1,
            int(np.count_nonzero(odds >= self.min_p)),
        )
        tempered = (odds[:kept] ** (1 / self.temperature)).cumsum()
        return int(tokens[tempered.searchsorted(self._random.random() * tempered[-1])])

    def _candidates(self, logits: Floats, peak: float) -> tuple[Indices, Floats, float]:
        """Tokens, best first; their odds against the best; the sum of odds that top-k leaves."""
        if self.top_k:
            tokens = _largest(logits, self.top_k)
            odds = np.exp(logits[tokens] - peak, dtype=np.float64)
            return tokens, odds, odds.sum()
        odds = np.exp(logits - peak, dtype=np.float64)
        total = odds.sum()
        # Sorting is the cost. All tokens below this together are less than what top-p cuts off.
        floor = max(self.min_p, (1 - self.top_p) * total / odds.size)
        tokens = (odds >= floor).nonzero()[0]
        tokens = tokens[(-logits[tokens]).argsort()]
        return tokens, odds[tokens], total


def _largest(logits: Floats, count: int) -> Indices:
    """Indices of the `count` largest logits, largest first."""
    if not count <= _GROUPS <= logits.size:
        return np.argsort(-logits)[:count]
    # `count` groups each have a value that reaches `peaks[-count]`, so no smaller one is wanted.
    # That leaves little more than `count` to sort, in a fraction of the time of `argpartition`.
    peaks = logits[: logits.size // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    peaks.sort()
    candidates: Indices = (logits >= peaks[-count]).nonzero()[0]
    return candidates[(-logits[candidates]).argsort(kind="stable")[:count]]
