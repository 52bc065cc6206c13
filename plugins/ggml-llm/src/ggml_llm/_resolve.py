"""From what a user calls a model to a GGUF file on disk."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from ._errors import ModelNotFoundError
from ._gguf import shard_paths
from ._repository import HUB_NAME, Repository, local_path, open_repository

DEFAULT_TYPE = "q8_0"
TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
"""What safetensors can be converted to."""

# Of a repository's GGUF files, llama.cpp's first choice comes first.
_PREFERRED = ("q4_k_m", "q8_0", "q4_0")


def resolve(model: str | os.PathLike[str]) -> Path:
    """The GGUF file for a file, a folder, `owner/repo` or `owner/repo:QUANT`."""
    path = local_path(model)
    if not model:
        raise ModelNotFoundError("the name of the model is empty")
    if path.is_dir() or (path.is_file() and path.suffix == ".safetensors"):
        return _from_folder(path if path.is_dir() else path.parent)
    if path.exists():
        return path
    if isinstance(model, str) and (name := HUB_NAME.fullmatch(model)):
        return _from_hub(name["repo"], name["quant"] and name["quant"].lower())
    raise ModelNotFoundError(
        f"{path} does not exist; give a GGUF file, a Hugging Face folder, or a hub name such as "
        "owner/repo or owner/repo:Q4_0"
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("GGML_CACHE"):
        return local_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ggml-llm")


def _from_folder(folder: Path) -> Path:
    repository = Repository(folder)
    if not _has_safetensors(repository):
        return _fetch_gguf(repository, None)
    stats = {name: repository.path(name).stat() for name in repository.files}
    state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    entries = cache_folder() / "folders" / f"{repository.title}-{_digest(folder.resolve())}"
    entry = entries / f"{_digest(state)}.gguf"
    if not entry.exists():
        outdated = list(entries.glob("*.gguf"))
        _convert(repository, entry, DEFAULT_TYPE)
        for each in set(outdated) - {entry}:
            each.unlink(missing_ok=True)
    return entry


def _from_hub(name: str, quant: str | None) -> Path:
    """An entry is a converted file, or a link into the hub client's cache. It needs no network."""
    entry = cache_folder() / "hub" / name / f"{quant or 'default'}.gguf"
    known = entry.readlink() if entry.is_symlink() else entry
    if all(each.exists() for each in shard_paths(known)):
        return known
    repository = open_repository(name)
    convertible = _has_safetensors(repository) and (quant or DEFAULT_TYPE) in TYPES
    if convertible and not (quant and _matching(_gguf_files(repository), quant)):
        _convert(repository, entry, quant or DEFAULT_TYPE)
        return entry
    first = _fetch_gguf(repository, quant).absolute()
    entry.parent.mkdir(parents=True, exist_ok=True)
    link = entry.with_suffix(f".{os.getpid()}")
    link.symlink_to(first)
    link.replace(entry)
    return first


def _convert(repository: Repository, entry: Path, dtype: str) -> None:
    from ._convert import convert

    print(f"Converting {repository.name} to {dtype.upper()}, once: {entry}", file=sys.stderr)
    convert(repository, entry, dtype)


def _fetch_gguf(repository: Repository, quant: str | None) -> Path:
    files = _gguf_files(repository)
    if quant:
        chosen = _matching(files, quant)
    else:
        chosen = next(filter(None, (_matching(files, each) for each in _PREFERRED)), files)
    if len(chosen) != 1:
        raise ModelNotFoundError(_why_not(repository, quant, chosen))
    first, *_ = [repository.path(each.as_posix()) for each in shard_paths(Path(chosen[0]))]
    return first


def _why_not(repository: Repository, quant: str | None, chosen: list[str]) -> str:
    wanted = f"{quant.upper()} file" if quant else "GGUF file"
    if chosen:
        return f"{repository.name} has more than one {wanted}; name one of {', '.join(chosen)}"
    if files := _gguf_files(repository):
        return f"{repository.name} has no {wanted}; it has {', '.join(files)}"
    if _has_safetensors(repository):
        return f"{repository.name} has no {wanted}; its safetensors convert to {', '.join(TYPES)}"
    return f"{repository.name} has neither GGUF nor safetensors files, the two formats we can read"


def _gguf_files(repository: Repository) -> list[str]:
    """One name per model: no later shards, projectors, importance matrices or macOS sidecars."""
    return [
        name
        for name in repository.files
        if name.endswith(".gguf")
        and shard_paths(Path(name))[:1] == [Path(name)]
        and not re.search(r"mmproj|imatrix\.gguf|^\._", name)
    ]


def _matching(files: list[str], quant: str) -> list[str]:
    """Q4_0 is not Q4_0_4_4, nor is F16 BF16. A file's whole name matches too."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", re.IGNORECASE)
    return [name for name in files if pattern.search(name)]


def _has_safetensors(repository: Repository) -> bool:
    return any(name.endswith(".safetensors") for name in repository.files)


def _digest(value: object) -> str:
    import hashlib  # loads OpenSSL, which a run from a GGUF file need not wait for

    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
