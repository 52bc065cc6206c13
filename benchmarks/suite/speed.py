"""Tokens per second on both sides."""

from dataclasses import replace
from statistics import median
from typing import Any

from .files import FILES, Test, is_real
from .sides import Setup, interleaved, say, tokens_per_second

PROMPT_FLAGS = ("-fa 1", "-fa 0", "-fa 1 -ub 128")
DECODING_FLAGS = ("-fa 1", "-fa 0")


def measure(setup: Setup) -> dict[str, Any]:
    return {
        file: {str(test): _compare(setup, file, test) for test in FILES[file].targets}
        for file in setup.files
    }


def _compare(setup: Setup, file: str, test: Test) -> dict[str, Any]:
    slow = not is_real(file)
    rounds, repetitions = ((setup.rounds + 1) // 2, 1) if slow else (setup.rounds, 2)
    flags = _best_flags(setup, file, test)
    commands = {
        "ours": setup.our_bench(file, test, repetitions),
        "peer": setup.peers_bench(file, test, repetitions, *flags.split()),
    }
    samples = interleaved(rounds, tokens_per_second, commands)
    say(f"{file} {test}: {median(samples['ours']):.1f} against {median(samples['peer']):.1f}")
    return samples | {"flags": flags}


def _best_flags(setup: Setup, file: str, test: Test) -> str:
    """Those of llama.cpp's fastest trial. Trials are shortened, or they would take longest."""
    trial, options = replace(test, decoded=test.decoded // 2), ["--no-warmup"]
    commands = {
        flags: setup.peers_bench(file, trial, 1, *flags.split(), *options)
        for flags in (PROMPT_FLAGS if test.prompt else DECODING_FLAGS)
    }
    samples = interleaved(2 if is_real(file) else 1, tokens_per_second, commands)
    return max(samples, key=lambda flags: max(samples[flags]))
