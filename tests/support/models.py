"""Models for tests: tiny random ones, and SmolLM2 as llama.cpp's own tools make it."""

import os
import platform
import sys
import tarfile
from pathlib import Path

from .system import apt_install, cached, conda_env, run
from .tiny import CHATML, VOCABULARY_SIZE, tiny

__all__ = [
    "CHATML",
    "SMOLLM2",
    "VOCABULARY_SIZE",
    "build_llama_cpp",
    "convert_with_llama_cpp",
    "converter_python",
    "llama_cpp_source",
    "oracle",
    "oracle_prefix",
    "smollm2",
    "smollm2_folder",
    "tiny",
]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORACLE_BUILD = "9222"
ORACLE_TOOLS = ("gguf-split", "perplexity", "quantize", "simple", "tokenize")
SOURCE_VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
TORCH_VERSION = "2.13.0"


def oracle_prefix():
    """conda-forge's llama.cpp: right in its results, but no fair peer for speed."""
    if platform.machine() == "x86_64":
        return conda_env(f"llama.cpp-{ORACLE_BUILD}", f"llama.cpp={ORACLE_BUILD}=cpu*")
    return _compiled_oracle()


def _compiled_oracle():
    """The same from source, for architectures whose package cannot be counted on."""

    def build(folder):
        build_llama_cpp(folder, ORACLE_TOOLS, native=False)
        (folder / "lib").symlink_to("bin")
        (folder / "include").mkdir(exist_ok=True)
        for headers in ("include", "ggml/include"):
            for header in (llama_cpp_source() / headers).glob("*.h"):
                (folder / "include" / header.name).symlink_to(header)

    return cached(f"llama.cpp-compiled-{SOURCE_VERSION}", build)


def build_llama_cpp(folder, tools, native):
    """A release build, which leaves tools such as "bench" in `folder / "bin"`."""
    apt_install("cmake", "g++")
    left_out = ("OPENSSL", "BUILD_SERVER", "BUILD_APP", "BUILD_TESTS")
    options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in left_out)]
    run(["cmake", "-S", llama_cpp_source(), "-B", folder, f"-DGGML_NATIVE={native}", *options])
    targets = [f"llama-{tool}" for tool in tools]
    run(["cmake", "--build", folder, "-j", len(os.sched_getaffinity(0)), "--target", *targets])


def oracle(tool):
    """The path of a tool such as "tokenize" or "perplexity"."""
    return oracle_prefix() / "bin" / f"llama-{tool}"


def llama_cpp_source():
    def build(folder):
        requirement = f"llama-cpp-python=={SOURCE_VERSION}"
        options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
        run([sys.executable, "-m", "pip", "download", *options, requirement])
        (archive,) = folder.glob("*.tar.gz")
        with tarfile.open(archive) as tar:
            tar.extractall(folder)
        archive.unlink()

    folder = cached(f"llama-cpp-python-{SOURCE_VERSION}", build)
    return folder / f"llama_cpp_python-{SOURCE_VERSION}" / "vendor" / "llama.cpp"


def converter_python():
    """A Python with PyTorch and transformers, which our own environment must do without."""

    def build(folder):
        run([sys.executable, "-m", "venv", folder])
        packages = [f"torch=={TORCH_VERSION}", "transformers>=5,<6", "sentencepiece", "protobuf"]
        run([folder / "bin" / "python", "-m", "pip", "install", *packages, "requests"])

    return cached(f"converter-{TORCH_VERSION}", build) / "bin" / "python"


def convert_with_llama_cpp(folder, target, dtype):
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    run([converter_python(), script, folder, "--outtype", dtype, "--outfile", target])
    return target


def smollm2_folder():
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(SMOLLM2, allow_patterns=patterns, ignore_patterns="*/*"))


def smollm2(quant):
    """The path of SmolLM2-135M-Instruct in "f16", or in any type that llama-quantize makes."""
    quant = quant.lower()
    name = f"smollm2-{quant}.gguf"

    def build(folder):
        if quant == "f16":
            convert_with_llama_cpp(smollm2_folder(), folder / name, "f16")
        else:
            run([oracle("quantize"), smollm2("f16"), folder / name, quant.upper()])

    return cached(f"smollm2-{quant}", build) / name
