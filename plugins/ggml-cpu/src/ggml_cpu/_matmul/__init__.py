"""Fast matrix products: their kernel, the layout that suits it, and fusion around it."""

from .fusion import fuse_products
from .kernel import PRODUCT
from .layout import REPACK

__all__ = ["PRODUCT", "REPACK", "fuse_products"]
