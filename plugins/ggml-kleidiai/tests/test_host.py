"""What needs no Arm CPU."""

import platform
from types import SimpleNamespace

import pytest
from support.system import ROOT

import ggml_core as gg

pytest.importorskip("ggml_kleidiai", reason="ggml-kleidiai is not installed")

from ggml_kleidiai import _features, ggml_registry


def test_other_cpus_are_told_that_they_need_nothing(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    with pytest.raises(gg.UnavailableError, match="needs an Arm CPU; ggml-cpu does all"):
        ggml_registry()


def test_macos_features_come_from_sysctl():
    """The keys of an M4, which has SME without SVE. Unknown keys fail and write nothing."""
    known = {"DotProd": 1, "I8MM": 1, "SME": 1, "SME2": 1, "SME2p1": 0}

    def sysctlbyname(name, value, *_):
        key = name.decode().removeprefix("hw.optional.arm.FEAT_")
        if key not in known:
            return -1
        value._obj.value = known[key]
        return 0

    libc = SimpleNamespace(sysctlbyname=sysctlbyname)
    assert _features.macos_features(libc) == {"dotprod", "i8mm", "SME", "SME2"}
    known.update(I8MM=0, SME=0, SME2=0)
    assert _features.macos_features(libc) == {"dotprod"}


def test_the_copy_of_the_kernel_header_is_current():
    copy = ROOT / "plugins/ggml-kleidiai/csrc/ggp_kernel.h"
    assert copy.read_bytes() == (gg.include_dir() / copy.name).read_bytes()
