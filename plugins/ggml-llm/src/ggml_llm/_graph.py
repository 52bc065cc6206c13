"""The network's arithmetic. Ops come in the order that backends fuse best."""

from collections.abc import Mapping
from dataclasses import dataclass

from ggml_core import Tensor, ops

from ._architecture import Architecture


@dataclass(frozen=True)
class _Batch:
    positions: Tensor
    mask: Tensor
    length: Tensor


class Graph:
    """One graph serves llama, qwen2 and qwen3: the tensors that are present tell them apart."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, Tensor]) -> None:
        self._architecture = architecture
        self._tensors = tensors

    def forward(
        self, tokens: Tensor, positions: Tensor, mask: Tensor, length: Tensor, wanted: Tensor | None
    ) -> Tensor:
        """Add `tokens` to the KV cache, and return the logits of the `wanted` rows, or of all.

        `mask` has a row per token and a column per cache row; the first `length` are in use.
        """
        batch = _Batch(positions, mask, length)
        x = ops.get_rows(self._tensors["token_embd.weight"], tokens)
        for layer in range(self._architecture.layers):
            block = f"blk.{layer}"
            attended = self._attention(block, x, batch)
            if wanted is not None and layer == self._architecture.layers - 1:
                x, attended = ops.get_rows(x, wanted), ops.get_rows(attended, wanted)
            x = self._project(f"{block}.attn_output", attended) + x
            x = self._feed_forward(block, x) + x
        head = self._tensors.get("output.weight", self._tensors["token_embd.weight"])
        return self._add_bias("output", ops.mul_mat(head, self._norm("output_norm", x)))

    def _attention(self, block: str, x: Tensor, batch: _Batch) -> Tensor:
        rows, head_size = x.shape[0], self._architecture.head_size
        x = self._norm(f"{block}.attn_norm", x)
        q, k, v = (self._project(f"{block}.attn_{part}", x) for part in "qkv")
        q, k = self._split_heads(q), self._split_heads(k)
        if f"{block}.attn_q_norm.weight" in self._tensors:
            q, k = self._norm(f"{block}.attn_q_norm", q), self._norm(f"{block}.attn_k_norm", k)
        factors = self._tensors.get(f"{block}.rope_freqs.weight")
        q, k = (ops.rope(a, batch.positions, factors, **self._architecture.rope) for a in (q, k))
        k = ops.set_rows(self._tensors[f"{block}.cache_k"], k.reshape(rows, -1), batch.positions)
        v = ops.set_rows(self._tensors[f"{block}.cache_v"], v, batch.positions)
        q, k, v = (a.transpose(1, 0, 2) for a in (q, self._split_heads(k), self._split_heads(v)))
        heads = ops.flash_attn_ext(q, k, v, batch.mask, head_size**-0.5, length=batch.length)
        return heads.reshape(rows, -1)

    def _feed_forward(self, block: str, x: Tensor) -> Tensor:
        x = self._norm(f"{block}.ffn_norm", x)
        gate, up = self._project(f"{block}.ffn_gate", x), self._project(f"{block}.ffn_up", x)
        return self._project(f"{block}.ffn_down", ops.swiglu(gate, up))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return (
            ops.rms_norm(x, eps=self._architecture.norm_epsilon) * self._tensors[f"{name}.weight"]
        )

    def _project(self, name: str, x: Tensor) -> Tensor:
        return self._add_bias(name, ops.mul_mat(self._tensors[f"{name}.weight"], x))

    def _add_bias(self, name: str, x: Tensor) -> Tensor:
        bias = self._tensors.get(f"{name}.bias")
        return x if bias is None else x + bias

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self._architecture.head_size)
