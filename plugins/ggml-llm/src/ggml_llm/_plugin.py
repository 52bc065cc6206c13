"""The `llm` plugin. It has no device: its registry lets the core's checks run a real model."""

import ggml_core as gg

from ._runtime import Runtime
from ._settings import Settings

_CHECK_PROMPT = 8


def run_model(path: str, device: gg.Device) -> None:
    """Run a short prompt and one decoding step on `device`."""
    with Runtime(path, Settings(device=device, context=2 * _CHECK_PROMPT)) as runtime:
        cache, vocabulary = runtime.load(), runtime.architecture.vocabulary
        with cache.text() as text:
            spread = [vocabulary * n // _CHECK_PROMPT for n in range(_CHECK_PROMPT)]
            logits = cache.extend(text, spread)
            cache.extend(text, [int(logits.argmax())])


@gg.hookimpl
def ggml_registry() -> gg.Registry:
    return gg.Registry(
        contract=1,
        summary="GGUF language models: llama, qwen2, qwen3",
        extras={"run_model": run_model},
    )
