"""GGUF language models on any device of ggml-core."""

from ._errors import ContextError, ModelError, ModelNotFoundError, TemplateError
from ._generation import Generation, Usage
from ._model import Model, load

__all__ = [
    "ContextError",
    "Generation",
    "Model",
    "ModelError",
    "ModelNotFoundError",
    "TemplateError",
    "Usage",
    "load",
]
