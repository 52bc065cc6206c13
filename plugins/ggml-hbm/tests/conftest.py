import pytest
from emulators._debian import unpacked
from support.system import apt_install


@pytest.fixture
def memkind():
    """The variables that select memkind. It is Debian 12's, since Debian 13 has none."""
    apt_install("libdaxctl1", "libhwloc15", "libnuma1")
    library = next(unpacked("libmemkind0", "bookworm").rglob("libmemkind.so.0"))
    return {"GGML_HBM_ALLOCATOR": "memkind", "LD_LIBRARY_PATH": library.parent}
