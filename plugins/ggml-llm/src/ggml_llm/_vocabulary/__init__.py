"""Text to token ids and back, with the vocabulary that a GGUF file holds."""

from .vocabulary import Stream, TokenKind, Vocabulary, looks_like_control

__all__ = ["Stream", "TokenKind", "Vocabulary", "looks_like_control"]
