"""Memory-mapped GGUF files. `gguf.GGUFReader` takes seconds over a vocabulary, so we read them."""

from .file import GgufFile, shard_paths
from .header import Strings, identify
from .tensor import StoredTensor

__all__ = ["GgufFile", "StoredTensor", "Strings", "identify", "shard_paths"]
