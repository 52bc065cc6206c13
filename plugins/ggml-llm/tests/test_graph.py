"""The network's arithmetic, against float64 NumPy on weights that the `gguf` package reads."""

import gguf
import numpy as np
import pytest
from support.card import Card
from support.models import tiny

import ggml_core as gg
import ggml_llm
from ggml_llm._runtime import Runtime
from ggml_llm._settings import Settings

TOKENS = np.random.default_rng(0).integers(0, 256, 75).tolist()


def expected_logits(path, tokens):
    reader = gguf.GGUFReader(path)
    arch = reader.fields["general.architecture"].contents()
    keys = {name.removeprefix(f"{arch}."): each.contents() for name, each in reader.fields.items()}
    weights = {
        each.name: gguf.quants.dequantize(each.data, each.tensor_type).astype(np.float64)
        for each in reader.tensors
    }
    count, heads = len(tokens), keys["attention.head_count"]
    kv_heads = keys["attention.head_count_kv"]

    def norm(name, x):
        mean_square = (x * x).mean(-1, keepdims=True) + keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(mean_square) * weights[f"{name}.weight"]

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def rotate(x):
        half = x.shape[-1] // 2
        speeds = keys["rope.freq_base"] ** (-np.arange(half) / half)
        speeds /= weights.get("rope_freqs.weight", 1) * keys.get("rope.scaling.factor", 1)
        real, imaginary = np.s_[..., :half], np.s_[..., half:]
        if arch == "llama":
            real, imaginary = np.s_[..., 0::2], np.s_[..., 1::2]
        turned = (x[real] + 1j * x[imaginary]) * np.exp(
            1j * np.arange(count)[:, None, None] * speeds
        )
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["token_embd.weight"][tokens]
    for block in (f"blk.{layer}" for layer in range(keys["block_count"])):
        normed = norm(f"{block}.attn_norm", x)
        q = linear(f"{block}.attn_q", normed).reshape(count, heads, -1)
        k, v = (linear(f"{block}.attn_{a}", normed).reshape(count, kv_heads, -1) for a in "kv")
        if arch == "qwen3":
            q, k = norm(f"{block}.attn_q_norm", q), norm(f"{block}.attn_k_norm", k)
        k, v = (np.repeat(a, heads // kv_heads, axis=1) for a in (rotate(k), v))
        odds = np.tril(np.exp(np.einsum("nhd,shd->hns", rotate(q), k) / np.sqrt(q.shape[-1])))
        attended = np.einsum("hns,shd->nhd", odds / odds.sum(-1, keepdims=True), v)
        x = x + linear(f"{block}.attn_output", attended.reshape(count, -1))
        normed = norm(f"{block}.ffn_norm", x)
        gate, up = linear(f"{block}.ffn_gate", normed), linear(f"{block}.ffn_up", normed)
        x = x + linear(f"{block}.ffn_down", gate / (1 + np.exp(-gate)) * up)
    weights.setdefault("output.weight", weights["token_embd.weight"])
    return linear("output", norm("output_norm", x))


def worst_error(got, want):
    """The largest relative error of any one position's logits."""
    assert got.shape == want.shape
    return np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1))


def biases(**lengths):
    random = np.random.default_rng(1)
    return {
        f"blk.{layer}.{name}.bias": random.normal(size=length).astype(np.float32)
        for layer in range(2)
        for name, length in lengths.items()
    }


VARIANTS = {
    "llama": {},
    "qwen2": {"arch": "qwen2"},
    "qwen3": {"arch": "qwen3", "head_size": 32},
    "tied": {"tied": True},
    "one-kv-head-each": {"kv_heads": 4},
    "three-heads-per-kv-head": {"width": 96, "heads": 6},
    "base": {"metadata": {"llama.rope.freq_base": 100.0}},
    "linear": {"metadata": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}},
    "factors": {"tensors": {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}},
    "biases": {"tensors": biases(attn_q=64, attn_output=64, ffn_gate=128, ffn_up=128, ffn_down=64)},
}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_right_at_every_position(tmp_path, variant, device):
    path = tiny(tmp_path / "model.gguf", **VARIANTS[variant])
    with ggml_llm.load(path, device=device, strict=True) as model:
        logits = model.logits(TOKENS)
    assert logits.dtype == np.float32
    assert worst_error(logits, expected_logits(path, TOKENS)) < 5e-3


def test_the_layers_on_one_device_share_their_rope_factors(tmp_path):
    path, cards = tiny(tmp_path / "m.gguf", layers=4, **VARIANTS["factors"]), [Card("a"), Card("b")]
    with ggml_llm.load(path, device=cards, strict=True) as model:
        assert worst_error(model.logits(TOKENS[:8]), expected_logits(path, TOKENS[:8])) < 5e-3
    for card in cards:
        factors = [op.inputs[2] for run in card.prepared for op in run if op.name == "rope"]
        assert (len(factors), len(set(factors))) == (4, 1)


def test_each_tensor_is_read_in_its_own_type(tmp_path):
    types = {"ffn_down": "q4_1", "output": "q6_k"}
    path = tiny(tmp_path / "model.gguf", dtype="q4_0", types=types, width=256)
    with ggml_llm.load(path) as model:
        assert worst_error(model.logits(TOKENS), expected_logits(path, TOKENS)) < 0.06


def test_an_untied_head_in_the_last_shard_is_used(tmp_path):
    whole, split = tiny(tmp_path / "whole.gguf"), tiny(tmp_path / "split.gguf", shards=3)
    with ggml_llm.load(split) as model:
        assert worst_error(model.logits(TOKENS), expected_logits(whole, TOKENS)) < 5e-3


@pytest.mark.parametrize("seed", range(4))
def test_any_way_of_batching_gives_the_same_logits(tmp_path, seed):
    random = np.random.default_rng(seed)
    context = int(random.integers(30, 400))
    tokens = random.integers(0, 256, context).tolist()
    cuts = sorted({*random.integers(1, context, 3).tolist(), context - 2, context - 1, context})
    path = tiny(tmp_path / "model.gguf", context=context)
    with Runtime(path, Settings()) as runtime, (cache := runtime.load()).text() as text:
        got = [cache.extend(text, tokens[len(text.tokens) : cut]).copy() for cut in cuts]
    assert worst_error(np.array(got), expected_logits(path, tokens)[np.array(cuts) - 1]) < 5e-3


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "'mamba'.*llama, qwen2, qwen3"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope.*yarn"),
        ({"metadata": {"llama.expert_count": 8}}, "expert_count = 8"),
        ({"metadata": {"llama.attention.sliding_window": 64}}, "sliding_window = 64"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "dimension_count = 8"),
        ({"metadata": {"llama.rope.freq_base": float("nan")}}, "freq_base = nan"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count = 0"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "3 KV heads"),
        ({"metadata": {"llama.embedding_length": None}}, "embedding_length"),
        ({"metadata": {"llama.block_count": 2**31 - 1}}, r"blk\.2\.attn_norm\.weight is missing"),
        ({"metadata": {"llama.block_count": 1}}, r"blk\.1\..* has no place"),
        ({"metadata": {"llama.feed_forward_length": 96}}, r"\(128, 64\).*\(96, 64\)"),
        ({"tensors": {"token_embd.weight": None}}, r"token_embd\.weight is missing"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}}, "attn_sinks"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ggml_llm.ModelError, match=named):
        ggml_llm.load(tiny(tmp_path / "model.gguf", **changes))


def test_the_plugin_runs_a_model_on_a_given_device(tmp_path):
    class Recorder(type(gg.device("reference"))):
        name = "recorder"

        def run(self, op):
            if op.name == "flash_attn_ext":
                lengths.append(int(op.inputs[4].numpy()[0]))
            return super().run(op)

    lengths = []
    (plugin,) = (each for each in gg.plugins() if each.name == "llm")
    plugin.extras["run_model"](str(tiny(tmp_path / "model.gguf", vocabulary=None)), Recorder())
    assert lengths == [8, 8, 9, 9]
