"""Progress bars for long work."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(total: int, description: str, unit: str) -> tqdm[NoReturn]:
    """A bar on stderr that shows only on a terminal, and clears itself when it is closed."""
    from tqdm import tqdm

    return tqdm(
        total=total, desc=description, unit=unit, unit_scale=unit == "B", disable=None, leave=False
    )
