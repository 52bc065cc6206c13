"""Memory-mapped GGUF files. `gguf.GGUFReader` takes seconds over a vocabulary, so we read them."""

from .file import GgufFile, shard_paths
from .header import Strings
from .tensor import StoredTensor

__all__ = ["GgufFile", "StoredTensor", "Strings", "shard_paths"]
