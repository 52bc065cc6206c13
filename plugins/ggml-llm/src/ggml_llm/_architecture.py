"""What a file says about its network, checked against what we can run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ._errors import ModelError
from ._gguf import GgufFile

# Converters reorder the q and k rows of llama files, so that RoPE turns neighbouring pairs.
_ROPE_MODES = {"llama": "normal", "qwen2": "neox", "qwen3": "neox"}
_ROPE_SCALINGS = ("none", "linear", "yarn")

# Any other value of these keys asks for arithmetic that our graph does not have.
_NEUTRAL_VALUES = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.sliding_window": 0,
    "rope.scaling.yarn_log_multiplier": 0,
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes and constants of a decoder-only transformer."""

    name: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    trained_context: int
    norm_epsilon: float
    rope: Mapping[str, Any]
    """The parameters of `ops.rope`."""


def read_architecture(file: GgufFile) -> Architecture:
    """Raises `ModelError`, naming the key or tensor, for anything that we would compute wrongly."""
    keys = _Keys(file)
    if keys.architecture not in _ROPE_MODES:
        raise ModelError(
            f"{file.path}: the architecture {keys.architecture!r} is not supported; "
            f"use a model of one of these: {', '.join(_ROPE_MODES)}"
        )
    for key, neutral in _NEUTRAL_VALUES.items():
        keys.require(key, neutral)

    width = keys.count("embedding_length")
    heads = keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_size = keys.count("attention.key_length", width // heads)
    trained_context = keys.count("context_length")
    keys.require("attention.value_length", head_size)
    keys.require("rope.dimension_count", head_size)
    if heads % kv_heads or head_size % 2:
        raise ModelError(
            f"{file.path}: {heads} heads of {head_size} values with {kv_heads} KV heads are "
            "impossible: the size must be even, and KV heads must divide heads; convert it again"
        )
    embedding = file.tensors.get("token_embd.weight")
    architecture = Architecture(
        name=keys.architecture,
        layers=keys.count("block_count"),
        width=width,
        hidden=keys.count("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=embedding.shape[0] if embedding else 0,
        trained_context=trained_context,
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        rope=_read_rope(keys, head_size, trained_context),
    )
    _check_tensors(file, architecture)
    return architecture


class _Keys:
    """The metadata under the architecture's prefix."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = file.get("general.architecture", str)

    def count(self, key: str, *default: int) -> int:
        value: int = self.file.get(f"{self.architecture}.{key}", int, *default)
        if value < 1:
            raise self.refusal(key, value, "it must be positive")
        return value

    def number(self, key: str, *default: float) -> float:
        value: float = self.file.get(f"{self.architecture}.{key}", float, *default)
        if not 0 <= value < math.inf:
            raise self.refusal(key, value, "it must be finite and not negative")
        return value

    def text(self, key: str, default: str) -> str:
        return self.file.get(f"{self.architecture}.{key}", str, default)

    def require(self, key: str, wanted: float) -> None:
        value = self.file.metadata.get(f"{self.architecture}.{key}", wanted)
        if not isinstance(value, int | float) or value != wanted:
            raise self.refusal(key, value, f"use a model where it is {wanted} or absent")

    def refusal(self, key: str, value: object, advice: str) -> ModelError:
        return ModelError(
            f"{self.file.path}: {self.architecture}.{key} = {value!r} is not supported; {advice}"
        )


def _read_rope(keys: _Keys, head_size: int, trained_context: int) -> dict[str, Any]:
    scaling = keys.text("rope.scaling.type", "linear")
    if scaling not in _ROPE_SCALINGS:
        known = ", ".join(_ROPE_SCALINGS)
        raise keys.refusal("rope.scaling.type", scaling, f"the known RoPE scalings are {known}")
    # Old files have the second key, and a factor of 0 means none.
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0)) or 1.0
    return {
        "n_dims": head_size,
        "mode": _ROPE_MODES[keys.architecture],
        "n_ctx_orig": keys.count("rope.scaling.original_context_length", trained_context),
        "freq_base": keys.number("rope.freq_base", 10000.0),
        "freq_scale": 1.0 if scaling == "none" else 1 / factor,
        "ext_factor": float(scaling == "yarn"),
        "attn_factor": keys.number("rope.scaling.attn_factor", 1.0),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
    }


def _check_tensors(file: GgufFile, architecture: Architecture) -> None:
    unread = dict(file.tensors)
    for name, shape, required in _known_tensors(architecture):
        tensor = unread.pop(name, None)
        if tensor is None and required:
            raise ModelError(f"{file.path}: the tensor {name} is missing; convert the model again")
        if tensor is not None and tensor.shape != shape:
            raise ModelError(
                f"{file.path}: the tensor {name} has shape {tensor.shape}, but the metadata "
                f"implies {shape}; convert the model again"
            )
    if unread:
        raise ModelError(
            f"{file.path}: the tensor {next(iter(unread))} has no place in the "
            f"{architecture.name} graph, so this variant is not supported; use another model"
        )


def _known_tensors(architecture: Architecture) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each tensor's name and shape, and whether a file must have it."""
    width, hidden, head_size = architecture.width, architecture.hidden, architecture.head_size
    queries, keys = architecture.heads * head_size, architecture.kv_heads * head_size
    norms = {"attn_norm": width, "ffn_norm": width}
    if architecture.name == "qwen3":
        norms |= {"attn_q_norm": head_size, "attn_k_norm": head_size}
    products = {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    yield "token_embd.weight", (architecture.vocabulary, width), True
    yield "output_norm.weight", (width,), True
    yield "output.weight", (architecture.vocabulary, width), False
    yield "output.bias", (architecture.vocabulary,), False
    yield "rope_freqs.weight", (head_size // 2,), False
    for layer in range(architecture.layers):
        for name, length in norms.items():
            yield f"blk.{layer}.{name}.weight", (length,), True
        for name, shape in products.items():
            yield f"blk.{layer}.{name}.weight", shape, True
            yield f"blk.{layer}.{name}.bias", shape[:1], False
