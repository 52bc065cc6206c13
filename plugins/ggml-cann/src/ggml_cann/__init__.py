"""Ascend NPUs as the devices `cann:0`, `cann:1` and so on."""

import uuid

import ggml_core as gg

__all__: list[str] = []

_GUID = uuid.UUID("a194afac-bd4f-4734-be1a-9e711f9eed64")


@gg.hookimpl
def ggml_registry() -> gg.Registry:
    from ._toolkit import load_toolkit

    toolkit = load_toolkit()

    # Only a machine with a card pays for importing the rest.
    from ._device import make_devices

    return gg.Registry(
        contract=1,
        devices=make_devices(toolkit),
        summary=f"{toolkit.device_count} x {toolkit.chip_name}",
        extras={"guid": _GUID},
    )
