"""What all vocabularies share: markers, BOS and EOS, and decoding in whole characters."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from ggml_core import ArgumentError, IndexRangeError

from .._errors import ModelError
from .._gguf import GgufFile, Strings
from .merging import BytePairs, SentencePieces


class TokenKind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Files name one end token at best, while models have several; llama.cpp also goes by their text.
_ENDINGS = (
    b"</s> <eos> <EOT> <end_of_turn> <|end|> <|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> "
    b"<|im_end|> <|fim_pad|> <|file_sep|> <|repo_name|>"
)

# Stands before a marker that is meant as text. No valid text holds half a surrogate pair.
_QUOTE = "\ud800"


class Vocabulary:
    """Control tokens, such as chat markers, are "special": they are spelled only on request."""

    def __init__(self, file: GgufFile) -> None:
        model = file.get("tokenizer.ggml.model", str, "none")
        if model in ("none", "no_vocab"):
            raise ModelError(f"{file.path} has no vocabulary, so it takes only token ids")
        if model not in ("gpt2", "llama"):
            raise ModelError(
                f"the tokenizer {model!r} of {file.path} is not supported; "
                "only gpt2 (BPE) and llama (SentencePiece) are"
            )
        self._tokens = file.get("tokenizer.ggml.tokens", Strings).raw()
        ids = dict(zip(self._tokens, range(len(self)), strict=True))
        self._pieces = (
            BytePairs(file, ids)
            if model == "gpt2"
            else SentencePieces(file, ids, self._per_token(file, "scores", 0).tolist())
        )
        self.bos = self._named(file, "bos", 1 if model == "llama" else None)
        self.eos = self._named(file, "eos", 2 if model == "llama" else None)
        self.adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, self._pieces.adds_bos)
        self._adds_eos = file.get("tokenizer.ggml.add_eos_token", bool, False)

        endings = {ids[text] for text in _ENDINGS.split() if text in ids}
        named = [self.eos, self._named(file, "eot"), self._named(file, "eom")]
        self.ends = frozenset(endings | {each for each in named if each is not None})

        kinds = self._per_token(file, "token_type", TokenKind.NORMAL)
        controls = np.flatnonzero((kinds == TokenKind.CONTROL) | (kinds == TokenKind.UNKNOWN))
        added = np.flatnonzero(kinds == TokenKind.USER_DEFINED).tolist()
        mistyped = [each for each in added if looks_like_control(self.spelling(each))]
        self._unused = set(np.flatnonzero(kinds == TokenKind.UNUSED).tolist())
        self._controls = {*controls.tolist(), *endings, *mistyped}
        self._literal = {*self._controls, *added}
        self._markers = {self.spelling(each): each for each in self._literal if self._tokens[each]}

    def __len__(self) -> int:
        return len(self._tokens)

    def spelling(self, token: int) -> str:
        """The token as the file spells it."""
        return self._tokens[token].decode(errors="replace")

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Token ids, with BOS and EOS if the file asks for them."""
        ids = self.encode_quoted(_checked(text) if special else self.quote(text))
        if self.adds_bos and self.bos is not None:
            ids.insert(0, self.bos)
        if self._adds_eos and self.eos is not None:
            ids.append(self.eos)
        return ids

    def quote(self, text: str) -> str:
        """Text whose markers `encode_quoted` takes as text, even amid real markers."""
        found = self._find(_checked(text))
        controls = [each for each in found if self._markers[each] in self._controls]
        return re.sub(f"(?={_any_of(controls)})", _QUOTE, text) if controls else text

    def encode_quoted(self, text: str) -> list[int]:
        """Token ids and nothing more. Markers are control tokens, unless they are quoted."""
        parts = re.split(f"(?<!{_QUOTE})({_any_of(self._find(text))})", text)
        known: dict[str, list[int]] = {}
        ids = []
        for number, part in enumerate(parts):
            if number % 2:
                ids.append(self._markers[part])
            elif part:
                for word in self._pieces.words(part.replace(_QUOTE, "")):
                    if word not in known:
                        known[word] = self._pieces.encode(word)
                    ids += known[word]
        return ids

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        stream = self.stream(starts_text=True, special=special)
        return "".join(map(stream.push, ids)) + stream.flush()

    def stream(self, *, starts_text: bool = False, special: bool = False) -> Stream:
        """A decoder for one token at a time. `starts_text` drops the space that `encode` adds."""
        return Stream(self, special, drops_space=starts_text and self._pieces.adds_space)

    def bytes_of(self, token: int, special: bool) -> bytes:
        if not 0 <= token < len(self):
            raise IndexRangeError(f"token {token} is not in the vocabulary of {len(self)} tokens")
        if token in self._unused or (token in self._controls and not special):
            return b""
        spelling = self._tokens[token]
        return spelling if token in self._literal else self._pieces.decode(spelling)

    def _find(self, text: str) -> list[str]:
        """Searching for the few markers at hand is cheaper than compiling hundreds of them."""
        return [marker for marker in self._markers if marker in text]

    def _named(self, file: GgufFile, role: str, default: int | None = None) -> int | None:
        token = file.get(f"tokenizer.ggml.{role}_token_id", int, default)
        return token if token is not None and 0 <= token < len(self) else None

    def _per_token(self, file: GgufFile, name: str, default: int) -> np.ndarray[Any, Any]:
        values = file.get(f"tokenizer.ggml.{name}", np.ndarray, np.full(len(self), default))
        if len(values) != len(self):
            raise ModelError(
                f"{file.path} is damaged: tokenizer.ggml.{name} has {len(values)} entries for "
                f"{len(self)} tokens; convert the model again"
            )
        return values


class Stream:
    """Holds back the bytes of a character until its last token has come."""

    def __init__(self, vocabulary: Vocabulary, special: bool, drops_space: bool) -> None:
        self._vocabulary = vocabulary
        self._special = special
        self._drops_space = drops_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        piece = self._vocabulary.bytes_of(token, self._special)
        if piece and self._drops_space:
            piece, self._drops_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._decoder.decode(b"", final=True)


def looks_like_control(text: str) -> bool:
    """Many tokenizers add their chat markers without calling them special."""
    return re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", text) is not None


def _any_of(markers: list[str]) -> str:
    """A pattern for the longest of these that fits, which never matches if there are none."""
    return "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"the text is not valid Unicode at character {error.start}; give it as UTF-8"
        ) from None
    return text
