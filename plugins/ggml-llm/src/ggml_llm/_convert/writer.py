"""Which tensors a converted file holds, in which types, and how it reaches the disk."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import ggml_core as gg

from .._architecture import read_architecture
from .._errors import ModelError
from .._gguf import GgufFile
from .._progress import progress
from .._repository import Repository
from .config import Config
from .safetensors import SourceTensor, read_tensors
from .tokenizer import tokenizer_metadata

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_VALUES_AT_ONCE = 1 << 17  # few enough to stay in the cache while they are quantized


@dataclass(frozen=True)
class _Planned:
    shape: tuple[int, ...]
    dtype: gg.DType
    pieces: Iterable[NDArray[np.float32]]


def convert(repository: Repository, target: Path, dtype: str) -> None:
    """Write `target` whole, or leave it as it was."""
    config = Config(repository)
    metadata = {
        "general.name": repository.title,
        "general.file_type": int(gguf.LlamaFileType[_file_type(dtype)]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **config.metadata(),
        **tokenizer_metadata(repository, config),
    }
    plan = _plan(repository, config, gg.dtype(dtype))
    with _whole_or_nothing(target) as draft:
        _write_header(draft, config.architecture, metadata, plan)
        layout = GgufFile(draft)
        layout.path = Path(repository.name)  # so that a refusal names the source
        read_architecture(layout)
        total = sum(each.nbytes for each in layout.tensors.values())
        with draft.open("r+b") as file, progress(total, "converting", "B") as bar:
            for name, tensor in plan.items():
                file.seek(layout.tensors[name].start)
                for values in tensor.pieces:
                    _check_range(repository, name, values, tensor.dtype)
                    bar.update(file.write(tensor.dtype.encode(values).data))


def _file_type(dtype: str) -> str:
    return "ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"


def _plan(repository: Repository, config: Config, dtype: gg.DType) -> dict[str, _Planned]:
    sources = {
        _gguf_name(repository, name): tensor
        for name, tensor in read_tensors(repository).items()
        if not name.endswith("rotary_emb.inv_freq")
    }
    if config.values.get("tie_word_embeddings", "output.weight" not in sources):
        sources.pop("output.weight", None)
    elif "output.weight" not in sources:
        raise ModelError(
            f"{repository.name} has no lm_head.weight, and its config.json does not set "
            "tie_word_embeddings; convert a model that was saved with its head"
        )
    head = "output.weight" if "output.weight" in sources else "token_embd.weight"
    plan = {}
    if (factors := config.rope_factors()) is not None:
        plan["rope_freqs.weight"] = _Planned(factors.shape, gg.dtype("f32"), [factors])
    for name, source in sources.items():
        stored_as = _stored_type(source.shape, dtype, is_head=name == head)
        plan[name] = _Planned(source.shape, stored_as, _pieces(name, source, config))
    return plan


def _gguf_name(repository: Repository, name: str) -> str:
    match = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)", name)
    if not match or match[2] not in _NAMES:
        raise ModelError(f"{repository.name}: the tensor {name} is not one that we can convert")
    layer = f"blk.{match[1]}." if match[1] else ""
    return f"{layer}{_NAMES[match[2]]}.{match[3]}"


def _stored_type(shape: tuple[int, ...], dtype: gg.DType, is_head: bool) -> gg.DType:
    if len(shape) == 1:
        return gg.dtype("f32")
    if shape[-1] % dtype.block_size:
        return gg.dtype("f16")
    # The head's errors go straight into the logits, so llama.cpp also gives it more bits.
    return gg.dtype("q8_0") if is_head and dtype.is_quantized else dtype


def _pieces(name: str, source: SourceTensor, config: Config) -> Iterator[NDArray[np.float32]]:
    interleaved = config.architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k")
    rows = max(1, _VALUES_AT_ONCE // math.prod(source.shape[1:]))
    for values in source.pieces(config.head_size if interleaved else rows):
        if interleaved:  # RoPE pairs a head's two halves in transformers, but neighbours here.
            halves = values.reshape(-1, 2, config.head_size // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        yield values


def _check_range(
    repository: Repository, name: str, values: NDArray[np.float32], dtype: gg.DType
) -> None:
    largest = float(np.abs(values).max())
    if not math.isfinite(largest):
        raise ModelError(f"{repository.name}: {name} holds NaN or infinity; the model is broken")
    if dtype not in ("f32", "bf16") and largest > float(np.finfo(np.float16).max):
        raise ModelError(f"{repository.name}: {name} overflows {dtype}; convert to bf16 instead")


def _write_header(
    path: Path, architecture: str, metadata: dict[str, Any], plan: dict[str, _Planned]
) -> None:
    """The file gets its full length too, so that it can be checked before the data is in it."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    sizes = {name: each.dtype.nbytes(each.shape) for name, each in plan.items()}
    for name, tensor in plan.items():
        kind_id = gguf.GGMLQuantizationType(tensor.dtype.id)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), sizes[name], kind_id)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    parts = [path.stat().st_size, *sizes.values()]
    os.truncate(path, sum(writer.ggml_pad(size, writer.data_alignment) for size in parts))


@contextmanager
def _whole_or_nothing(target: Path) -> Iterator[Path]:
    """A draft that replaces `target` at the end. Where it can be nameless, no kill leaves it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise gg.ArgumentError(f"{target.parent} is not writable; put {target.name} elsewhere")
    named = target.with_name(f".{target.name}.{os.urandom(4).hex()}.part")
    try:
        descriptor = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        draft = Path(f"/proc/self/fd/{descriptor}")
    except (AttributeError, OSError):
        descriptor = os.open(named, os.O_CREAT | os.O_RDWR, 0o666)
        draft = named
    try:
        yield draft
        os.fsync(descriptor)
        if draft != named:  # Given a descriptor, Python calls linkat, which follows the link.
            os.link(draft, named, src_dir_fd=descriptor)
        named.replace(target)
    finally:
        os.close(descriptor)
        named.unlink(missing_ok=True)
