"""Finds CANN's libraries and the cards."""

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import ggml_core as gg

from ._native import call, ffi, lib

_MAX_DEVICES = 16

# Each library under its old name, then the ones that replace it. The two must not be mixed.
_RUNTIME = ("ascendcl", ["acl_rt"])
_DESCRIPTORS = ("nnopbase", list[str]())
_OPERATORS = ("opapi", ["opapi_math", "opapi_nn", "opapi_cv", "opapi_transformer"])

_INSTALL = "install the CANN toolkit and its kernels, and source its set_env.sh"
_FIND_CARD = "check that `npu-smi info` lists a card, and that you may open /dev/davinci*"


@dataclass(frozen=True)
class Chip:
    name: str
    """Its models add a digit. A bare "Ascend910B" is a model of the first-generation 910."""
    is_310p: bool
    """The 310P lacks BF16, F32 products, and the operators for transformers."""

    def __str__(self) -> str:
        return self.name


_CHIPS = (Chip("Ascend910B", is_310p=False), Chip("Ascend310P", is_310p=True))


@dataclass(frozen=True)
class Operator:
    position: int
    """In the shim's table."""
    kinds: str
    """A letter for each parameter; csrc/program.c lists them."""


@dataclass(frozen=True)
class Toolkit:
    version: str
    chip_name: str
    chip: Chip
    device_count: int
    operators: Mapping[str, Operator]
    """Those that this CANN has, by their names without "aclnn"."""


@functools.cache
def load_toolkit() -> Toolkit:
    """Load and start CANN, or raise `UnavailableError`."""
    count, version = ffi.new("uint32_t *"), ffi.new("int32_t[3]")
    try:
        _open_libraries()
    except gg.BackendError as error:
        raise gg.UnavailableError(str(error), _INSTALL) from None
    try:
        call(lib.ggp_cann_start, count, version)
    except gg.GgmlError as error:
        raise gg.UnavailableError(str(error), _FIND_CARD) from None
    if count[0] == 0:
        raise gg.UnavailableError("CANN finds no Ascend card", _FIND_CARD)

    name = _text(lib.ggp_cann_chip_name())
    chip = next((each for each in _CHIPS if re.match(rf"{each}\d", name)), None)
    if chip is None:
        raise gg.UnavailableError(
            f"the chip {name} is not supported" if name else "CANN does not name the chip",
            "use a 910B1 to 910B4 (Atlas A2), a 310P, or another device",
        )
    return Toolkit(
        ".".join(map(str, version)), name, chip, min(count[0], _MAX_DEVICES), _find_operators()
    )


def _open_libraries() -> None:
    """All come from one place, the toolkit's folder or else the loader's path."""
    home = os.environ.get("ASCEND_TOOLKIT_HOME")
    folder = Path(home, "lib64") if home else Path()
    old, new = _RUNTIME
    if not (home and any((folder / f"lib{name}.so").exists() for name in (old, *new))):
        folder = Path()
    for old, new in (_RUNTIME, _DESCRIPTORS, _OPERATORS):
        _open_either(folder, old, new)
    call(lib.ggp_cann_find_functions)


def _open_either(folder: Path, old: str, new: Sequence[str]) -> None:
    old_failure = _open(folder, old)
    if old_failure is None:
        return
    # An operator library that is absent costs only the ops that need it.
    failures = [_open(folder, name) for name in new]
    if all(failures):
        raise gg.BackendError("; ".join(filter(None, [old_failure, *failures[:1]])))


def _open(folder: Path, name: str) -> str | None:
    """Returns the loader's complaint, if any."""
    try:
        call(lib.ggp_cann_open_library, os.fsencode(folder / f"lib{name}.so"))
    except gg.BackendError as error:
        return str(error)
    return None


def _find_operators() -> dict[str, Operator]:
    found = {}
    kinds = ffi.new("const char **")
    for position in itertools.count():
        name = _text(lib.ggp_cann_find_operator(position, kinds))
        if not name:
            break
        if kinds[0]:
            found[name.removeprefix("aclnn")] = Operator(position, _text(kinds[0]))
    return found


def _text(pointer: object) -> str:
    return str(ffi.string(pointer).decode(errors="replace")) if pointer else ""
