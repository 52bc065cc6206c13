"""Strict host stand-ins for the Ascend CANN libraries."""

from ._control import Call, fail, live, record
from ._environment import environment

__all__ = ["Call", "environment", "fail", "live", "record"]
