"""What we convert, against llama.cpp's converter and in llama.cpp itself."""

import shutil

import numpy as np
import pytest
from support.checkpoints import LLAMA3_ROPE, checkpoint, use_sentencepiece
from support.models import SMOLLM2, convert_with_llama_cpp, oracle, smollm2, smollm2_folder
from support.system import run

from ggml_llm._convert import convert
from ggml_llm._gguf import GgufFile, Strings
from ggml_llm._repository import Repository, open_repository

pytestmark = pytest.mark.system


def complete(model, prompt):
    options = ["-n", 12, "--temp", 0, "-c", 128, "-t", 1, "-no-cnv", "--ignore-eos"]
    return run([oracle("completion"), "-m", model, "-p", prompt, *options], errors="replace").stdout


def assert_same_model(ours, theirs):
    ours, theirs = GgufFile(ours), GgufFile(theirs)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in theirs.tensors.items():
        assert (ours.tensors[name].dtype, ours.tensors[name].shape) == (tensor.dtype, tensor.shape)
        if name == "rope_freqs.weight":  # They compute it in float32.
            factors = ours.tensors[name].data.view(np.float32)
            np.testing.assert_allclose(factors, tensor.data.view(np.float32), rtol=1e-5)
        else:
            assert np.array_equal(ours.tensors[name].data, tensor.data), name
    for key, value in theirs.metadata.items():
        if not key.startswith("general.") and not key.endswith(("add_space_prefix", "scores")):
            read = list if isinstance(value, Strings | np.ndarray) else str
            assert read(ours.metadata[key]) == read(value), key


@pytest.mark.parametrize("dtype", ["f16", "q8_0", "q4_0"])
def test_llama_cpp_runs_our_smollm2(tmp_path, dtype):
    ours = tmp_path / "ours.gguf"
    convert(open_repository(SMOLLM2), ours, dtype)
    if dtype == "f16":
        assert_same_model(ours, smollm2(dtype))
    assert "Paris" in complete(ours, "The capital of France is")
    ours.unlink()


@pytest.mark.parametrize("arch", ["llama", "qwen2", "qwen3"])
def test_tiny_models_equal_llama_cpps(tmp_path, arch):
    if arch == "llama":
        folder = checkpoint(
            tmp_path / arch, dtype="bf16", shards=2, config={"rope_scaling": LLAMA3_ROPE}
        )
        use_sentencepiece(folder)
    else:  # Their converter knows byte-level tokenizers only by a hash, so this takes a real one.
        embedding = np.random.default_rng(0).standard_normal((49152, 64))
        tensors = {"model.embed_tokens.weight": embedding}
        folder = checkpoint(
            tmp_path / arch, arch, tied=True, config={"vocab_size": 49152}, tensors=tensors
        )
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(smollm2_folder() / name, folder / name)
    ours = tmp_path / "ours.gguf"
    convert(Repository(folder), ours, "q8_0")
    theirs = convert_with_llama_cpp(folder, tmp_path / "theirs.gguf", "q8_0")
    assert_same_model(ours, theirs)
    assert complete(ours, "the quick fox") == complete(theirs, "the quick fox")
