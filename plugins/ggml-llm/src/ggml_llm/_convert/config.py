"""config.json as GGUF metadata. What would change the arithmetic is carried over or refused."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import ModelError
from .._repository import Repository

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ROPE_TYPES = ("default", "linear", "yarn", "llama3")

# Any other value of these settings asks for something that GGUF files of these models cannot say.
_NEUTRAL_VALUES = {
    "hidden_act": "silu",
    "quantization_config": None,
    "quantization": None,
    "partial_rotary_factor": 1,
    "attention_factor": None,
    "mscale": None,
    "truncate": True,
}


class Config:
    def __init__(self, repository: Repository) -> None:
        self._where = f"config.json of {repository.name}"
        values = repository.json("config.json")
        # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
        for key in ("rope_parameters", "rope_scaling"):
            if not isinstance(rope := values.get(key) or {}, dict):
                raise self._refusal(key, rope, "it should be an object")
            values |= rope
        self.values = {key: value for key, value in values.items() if value is not None}

        self._model_type = self._choice("model_type", None, tuple(_ARCHITECTURES))
        self._rope_type = self._choice("rope_type", values.get("type", "default"), _ROPE_TYPES)
        for key, neutral in _NEUTRAL_VALUES.items():
            if (value := self.values.get(key, neutral)) != neutral:
                raise self._refusal(key, value, "convert a model without this setting")

        self.architecture = _ARCHITECTURES[self._model_type]
        self.vocabulary = self._count("vocab_size")
        self._heads = self._count("num_attention_heads")
        self._width = self._count("hidden_size")
        usual = 128 if self._model_type == "qwen3" else self._width // self._heads
        self.head_size = self._count("head_dim", usual)
        self._base = self._number("rope_theta", 10000)

    def metadata(self) -> dict[str, Any]:
        entries = {
            "block_count": self._count("num_hidden_layers"),
            "context_length": self._context(),
            "embedding_length": self._width,
            "feed_forward_length": self._count("intermediate_size"),
            "vocab_size": self.vocabulary,
            "attention.head_count": self._heads,
            "attention.head_count_kv": self._count("num_key_value_heads", self._heads),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self._number("rms_norm_eps", 1e-6),
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self._base,
            **{f"rope.scaling.{key}": value for key, value in self._scaling().items()},
        }
        return {f"{self.architecture}.{key}": value for key, value in entries.items()}

    def rope_factors(self) -> NDArray[np.float32] | None:
        """Llama 3 divides slow frequencies by `factor`, keeps fast ones, and blends between."""
        if self._rope_type != "llama3":
            return None
        slow, fast = self._number("low_freq_factor", 1), self._number("high_freq_factor", 4)
        frequencies = self._base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = frequencies * self._count("original_max_position_embeddings", 8192) / math.tau
        kept = np.interp(turns, [slow, fast], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / self._number("factor")), np.float32)

    def _scaling(self) -> dict[str, Any]:
        if self._rope_type not in ("linear", "yarn"):
            return {}
        scaling: dict[str, Any] = {"type": self._rope_type, "factor": self._number("factor")}
        if self._rope_type == "yarn":
            trained = self._count("original_max_position_embeddings", self._context())
            scaling["original_context_length"] = trained
            scaling["yarn_beta_fast"] = self._number("beta_fast", 32)
            scaling["yarn_beta_slow"] = self._number("beta_slow", 1)
        return scaling

    def _context(self) -> int:
        """Full attention equals a sliding window's only while the text fits in the window."""
        context = self._count("max_position_embeddings", 2048)
        if self.values.get("use_sliding_window", self._model_type == "mistral"):
            return min(context, self._count("sliding_window", context))
        return context

    def _choice(self, key: str, default: Any, known: tuple[str, ...]) -> str:
        if (value := self.values.get(key, default)) not in known:
            raise self._refusal(key, value, f"the known ones are {', '.join(known)}")
        return str(value)

    def _number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if value is None:
            raise ModelError(f"{self._where} lacks {key}")
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self._refusal(key, value, "it should be a positive number")
        return float(value)

    def _count(self, key: str, default: int | None = None) -> int:
        value = self._number(key, default)
        if not value.is_integer() or value >= 2**31:
            raise self._refusal(key, value, "it should be a whole number below 2**31")
        return int(value)

    def _refusal(self, key: str, value: object, advice: str) -> ModelError:
        return ModelError(f"{self._where}: {key} = {value!r:.80} is not supported; {advice}")
