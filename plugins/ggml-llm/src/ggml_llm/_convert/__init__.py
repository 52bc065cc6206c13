"""Hugging Face safetensors to GGUF, a few megabytes at a time and without PyTorch."""

from .writer import convert

__all__ = ["convert"]
