"""`ggml convert`"""

from pathlib import Path

import click

from ggml_core import ArgumentError, format_bytes

from .._repository import open_repository
from .._resolve import DEFAULT_TYPE, TYPES


@click.command()
@click.argument("source")
@click.option(
    "-o",
    "--outfile",
    type=click.Path(),
    default=".",
    help="The file to write, or a folder for NAME-DTYPE.gguf.  [default: this folder]",
)
@click.option(
    "--dtype",
    "--outtype",
    type=click.Choice(TYPES, case_sensitive=False),
    default=DEFAULT_TYPE,
    show_default=True,
    help="The type of the weight matrices.",
)
def command(source: str, outfile: str, dtype: str) -> None:
    """Convert safetensors to GGUF.

    SOURCE is a Hugging Face folder or a hub name, of a llama, qwen2 or qwen3 model.
    """
    from .._convert import convert

    repository = open_repository(source)
    target = Path(outfile)
    if target.is_dir() or outfile.endswith("/"):
        target /= f"{repository.title}-{dtype}.gguf"
    if target.exists() and target.suffix != ".gguf" and not _holds_a_model_or_nothing(target):
        raise ArgumentError(f"{target} exists and is no GGUF file; choose another name with -o")
    convert(repository, target, dtype)
    click.echo(f"Wrote {target} ({format_bytes(target.stat().st_size)})", err=True)


def _holds_a_model_or_nothing(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"GGUF", b"")
