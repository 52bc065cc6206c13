"""One KV cache, shared by any number of unfinished texts in any number of threads."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

import ggml_core as gg

from ._decoder import SCORED_BATCH, Decoder, Logits, largest_batch


@dataclass(eq=False)
class Text:
    """The tokens that one caller has run."""

    logits: Logits
    """Those of its last token, of shape (1, vocabulary)."""
    tokens: list[int] = field(default_factory=list)
    batch_ends: list[int] = field(default_factory=list)
    saved_rows: list[bytes] = field(default_factory=list)
    """Its part of each cache tensor, while another text has the cache."""
    finished: bool = False

    def __post_init__(self) -> None:
        # Made once, since a decoding step leaves Python's code out of the caches.
        self.flat_logits = self.logits.ravel()

    def append(self, batch: Sequence[int]) -> None:
        self.tokens += batch
        self.batch_ends.append(len(self.tokens))

    def rewind(self, length: int) -> None:
        del self.tokens[length:]
        self.batch_ends = [end for end in self.batch_ends if end <= length]


class Cache:
    """Texts take turns batch by batch, so none waits for another's consumer.

    An unfinished text that loses the cache keeps a copy of its rows, and gets the same results as
    if it had run alone.
    """

    def __init__(self, decoder: Decoder, tensors: Sequence[gg.Tensor]) -> None:
        self.decoder = decoder
        self._tensors = tensors
        self._lock = threading.Lock()
        self._resident: Text | None = None
        self._closed = False

    @contextmanager
    def text(self, prompt: Sequence[int] = ()) -> Iterator[Text]:
        """A new text, which starts with as much of `prompt` as the cache already holds."""
        text = Text(np.empty((1, self.decoder.vocabulary), np.float32))
        with self._lock:
            previous = self._resident
            self._make_resident(text)
            for batch in _reusable_batches(previous, prompt) if previous else ():
                text.append(batch)
        try:
            yield text
        finally:
            text.finished = True

    def extend(self, text: Text, tokens: Sequence[int]) -> Logits:
        """Append tokens that fit the context, and return the last one's logits, in `text`."""
        while tokens:
            size = largest_batch(self.decoder.context - len(text.tokens))
            self._run(text, tokens[:size], text.logits)
            tokens = tokens[size:]
        return text.flat_logits

    def score(self, text: Text, tokens: Sequence[int]) -> Iterator[Logits]:
        """Append tokens that fit the context, and yield the logits of all, batch by batch."""
        while tokens:
            size = largest_batch(min(self.decoder.context - len(text.tokens), SCORED_BATCH))
            yield self._run(text, tokens[:size], None)
            tokens = tokens[size:]

    def close(self) -> None:
        """Wait for the running batch, and refuse all later ones."""
        with self._lock:
            self._closed, self._resident = True, None
            self.decoder.step.close()

    def check_open(self) -> None:
        if self._closed:
            raise gg.FreedError("the model was closed; load it again")

    def _run(self, text: Text, batch: Sequence[int], out: Logits | None) -> Logits:
        with self._lock:
            if self._resident is not text:
                self._make_resident(text)
            logits = self.decoder.run(batch, len(text.tokens), out)
            text.append(batch)
            return logits

    def _make_resident(self, text: Text) -> None:
        self.check_open()
        if (leaving := self._resident) and leaving.tokens and not leaving.finished:
            leaving.saved_rows = [each[: len(leaving.tokens)].tobytes() for each in self._tensors]
        self._resident = None  # in case Ctrl-C leaves the rows half restored
        for tensor, rows in zip(self._tensors, text.saved_rows, strict=False):
            tensor.write(rows)
        self._resident, text.saved_rows = text, []


def _reusable_batches(cached: Text, prompt: Sequence[int]) -> Iterator[Sequence[int]]:
    """Only whole batches: rounding depends on batch size, and a repeated call must repeat exactly.

    The prompt's last token is never among them, since its logits are needed.
    """
    start = 0
    for end in cached.batch_ends:
        if end >= len(prompt) or cached.tokens[start:end] != list(prompt[start:end]):
            return
        yield prompt[start:end]
        start = end
