"""A model file on its way to running: checked and placed at once, and loaded on request."""

import logging
import os
from collections.abc import Iterator
from typing import Self

import ggml_core as gg

from ._architecture import read_architecture
from ._cache import Cache
from ._decoder import Decoder, working_bytes
from ._gguf import GgufFile, StoredTensor
from ._resolve import resolve
from ._settings import Settings

DEFAULT_CONTEXT = 4096
CACHE_TYPE = gg.dtype("f16")

_log = logging.getLogger("ggml.llm")


class Runtime:
    """The core decides where tensors live; this says what they are and how each is used."""

    def __init__(self, model: str | os.PathLike[str], settings: Settings) -> None:
        self.settings = settings
        devices = settings.devices  # a mistyped name should not cost a download
        self.file = GgufFile(resolve(model))
        self.architecture = read_architecture(self.file)
        trained = self.architecture.trained_context
        self.context = int(settings.context or min(trained, DEFAULT_CONTEXT))
        self.cache_weights = list(self._describe_cache())
        self._stored = self._stored_tensors()
        weights = [self._describe(name, tensor) for name, tensor in self._stored.items()]
        self.plan = gg.place(
            weights + self.cache_weights,
            devices=devices,
            buffer_type=settings.buffer_type,
            reserve=working_bytes(self.architecture, self.context),
            strict=settings.strict,
        )
        self._cache: Cache | None = None

    def explain(self, batch: int) -> gg.Report:
        """How a batch of so many tokens runs, or would run once the model is loaded."""
        decoder = self._cache.decoder if self._cache else self._decoder(self.plan.placeholders())
        return decoder.explain(batch)

    def load(self) -> Cache:
        """Carry out the plan. A weight that is copied or repacked gives up its mapped pages."""
        self._say_surprises()
        tensors = self.plan.load(
            {name: tensor.data for name, tensor in self._stored.items()},
            on_copied=lambda name: self._stored[name].drop_pages(),
        )
        self._cache = Cache(
            self._decoder(tensors), [tensors[weight.name] for weight in self.cache_weights]
        )
        return self._cache

    def close(self) -> None:
        if self._cache:
            self._cache.close()
        self.plan.free()
        self._stored = {}
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decoder(self, tensors: dict[str, gg.Tensor]) -> Decoder:
        # Layers on one device read one copy of the RoPE factors, so that it can share their sines.
        factors: dict[gg.Device, gg.Tensor] = {}
        for placed in self.plan:
            if (name := placed.weight.name).endswith(".rope_freqs.weight"):
                tensors[name] = factors.setdefault(placed.device, tensors[name])
        return Decoder(self.architecture, tensors, self.context, self.settings)

    def _stored_tensors(self) -> dict[str, StoredTensor]:
        tensors = dict(self.file.tensors)
        # Each layer gets its own RoPE factors, or they would pull every `rope` to one device.
        if factors := tensors.pop("rope_freqs.weight", None):
            for layer in range(self.architecture.layers):
                tensors[f"blk.{layer}.rope_freqs.weight"] = factors
        return tensors

    def _describe(self, name: str, tensor: StoredTensor) -> gg.Weight:
        group = int(name.split(".")[1]) if name.startswith("blk.") else self.architecture.layers
        uses: tuple[str, ...] = ("mul_mat",) if len(tensor.shape) == 2 else ()
        read = tensor.nbytes
        if name == "token_embd.weight" and "output.weight" in self._stored:
            uses, read = ("get_rows",), tensor.nbytes // self.architecture.vocabulary
        elif name == "token_embd.weight":
            uses = ("mul_mat", "get_rows")
        return gg.Weight(
            name, tensor.dtype, tensor.shape, uses=uses, bytes_per_step=read, group=group
        )

    def _describe_cache(self) -> Iterator[gg.Weight]:
        shape = (self.context, self.architecture.kv_heads * self.architecture.head_size)
        read = CACHE_TYPE.nbytes(shape) // 2  # on average the cache is half full
        uses = ("set_rows", "flash_attn_ext")
        for layer in range(self.architecture.layers):
            for name in (f"blk.{layer}.cache_k", f"blk.{layer}.cache_v"):
                yield gg.Weight(
                    name, CACHE_TYPE, shape, uses=uses, bytes_per_step=read, group=layer
                )

    def _say_surprises(self) -> None:
        if self.context > (trained := self.architecture.trained_context):
            _log.warning(
                "ggml: the context of %d exceeds the %d of training", self.context, trained
            )
        for plugin in gg.plugins():
            if plugin.status == "broken":
                _log.warning(
                    "ggml: the plugin %s is broken, and not used: %s", plugin.name, plugin.reason
                )
