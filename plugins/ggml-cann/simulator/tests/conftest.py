"""A small client of the vendor's C interface, on a fresh simulated machine."""

import _ctypes
import ctypes
import os
from contextlib import suppress
from ctypes import byref, c_double, c_int64, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import acl_simulator

TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 12}
ND = 2


@dataclass
class Tensor:
    """A view of device memory; a descriptor is made for each call that gets it."""

    address: int
    dtype: np.dtype
    shape: tuple
    strides: tuple
    storage: int
    offset: int = 0
    format: int = ND
    type: int | None = None

    but = replace

    @property
    def T(self):
        return self.but(shape=self.shape[::-1], strides=self.strides[::-1])


class Refusal(Exception):
    pass


def argument(value):
    if isinstance(value, np.ndarray):
        return c_void_p(value.ctypes.data)
    if isinstance(value, int):
        return c_int64(value)
    return c_double(value) if isinstance(value, float) else value


class Acl:
    """`acl.rtFree(p)` calls aclrtFree, and raises "CODE: text" unless it succeeds."""

    def __init__(self, folder):
        self.libraries = [ctypes.CDLL(path) for path in sorted(folder.glob("*.so"))]

    def function(self, name, result=ctypes.c_int):
        library = next(library for library in self.libraries if hasattr(library, name))
        function = library[name]
        function.restype = result
        return lambda *values: function(*map(argument, values))

    def message(self):
        return self.function("aclGetRecentErrMsg", ctypes.c_char_p)()

    def __getattr__(self, name):
        def call(*values):
            if status := self.function(f"acl{name}")(*values):
                raise Refusal(f"{status}: {self.message().decode()}")

        return call

    def get(self, name, *values):
        """Call a function whose first parameter receives the result."""
        result = c_int64()
        getattr(self, name)(byref(result), *values)
        return result.value

    def create(self, kind, *values):
        handle = self.function(f"aclCreate{kind}", c_void_p)(*values)
        if not handle:
            raise Refusal(f"NULL: {self.message().decode()}")
        return handle

    def refuses(self, code, text=""):
        return pytest.raises(Refusal, match=f"^{code}: .*{text}")

    def put(self, array, **changes):
        array = np.array(array, order="C")
        address = self.get("rtMalloc", array.nbytes, 0)
        self.rtMemcpy(address, array.nbytes, array, array.nbytes, 1)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor(address, array.dtype, array.shape, strides, array.size).but(**changes)

    def zeros(self, *shape, dtype="float32", **changes):
        return self.put(np.zeros(shape, dtype), **changes)

    def peek(self, tensor):
        """What the memory holds now, without waiting for queued work."""
        flat = np.empty(tensor.storage, tensor.dtype)
        self.rtMemcpy(flat, flat.nbytes, tensor.address, flat.nbytes, 2)
        strides = [stride * flat.itemsize for stride in tensor.strides]
        return np.lib.stride_tricks.as_strided(flat[tensor.offset :], tensor.shape, strides)

    def describe(self, value):
        """The kind and handle of a descriptor for a Tensor, a list of them, a tuple or a scalar."""
        if isinstance(value, Tensor):
            shape, strides = np.int64(value.shape), np.int64(value.strides)
            type_ = TYPES[value.dtype.name] if value.type is None else value.type
            view = (shape, len(shape), type_, strides, value.offset, value.format)
            kind, values = "Tensor", (*view, np.int64([value.storage]), 1, value.address)
        elif isinstance(value, list):
            handles = np.int64([self.describe(item)[1] for item in value])
            kind, values = "TensorList", (handles, len(value))
        elif isinstance(value, tuple):
            kind, values = "IntArray", (np.int64(value), len(value))
        else:
            kind, values = "Scalar", (np.array(value), TYPES[value.dtype.name])
        return kind, self.create(kind, *values)

    def plan(self, name, *values):
        """Phase 1: the workspace's size, the executor, and the descriptors that it refers to."""
        described = {
            index: self.describe(value)
            for index, value in enumerate(values)
            if isinstance(value, Tensor | list | tuple | np.generic)
        }
        handles = [described[i][1] if i in described else value for i, value in enumerate(values)]
        size, executor = c_int64(), c_int64()
        getattr(self, f"nn{name}GetWorkspaceSize")(*handles, byref(size), byref(executor))
        return size.value, executor.value, list(described.values())

    def queue(self, name, *values):
        size, executor, descriptors = self.plan(name, *values)
        workspace = self.get("rtMalloc", size, 0) if size else None
        getattr(self, f"nn{name}")(workspace, size, executor, self.stream)
        for kind, handle in descriptors:
            getattr(self, f"Destroy{kind}")(handle)

    def run(self, name, *values):
        self.queue(name, *values)
        self.rtSynchronizeStream(self.stream)


def unload(folder):
    """Drop the libraries with their state, so that no later test finds them in this process."""
    for path in sorted(folder.glob("*.so"), reverse=True):
        with suppress(OSError):
            while True:
                handle = ctypes.CDLL(path, os.RTLD_NOLOAD)._handle
                _ctypes.dlclose(handle)
                _ctypes.dlclose(handle)


@pytest.fixture
def machine(monkeypatch):
    """`machine(**settings)` gives an Acl; unless `start=False`, on device 0 and with a stream."""
    folders = []

    def load(start=True, **settings):
        for name, value in acl_simulator.environment(**settings).items():
            monkeypatch.setenv(name, value)
        folders.append(Path(os.environ["ASCEND_TOOLKIT_HOME"], "lib64"))
        acl = Acl(folders[-1])
        if start:
            acl.Init(None)
            acl.rtSetDevice(0)
            acl.stream = acl.get("rtCreateStream")
        return acl

    yield load
    for folder in folders:
        unload(folder)


@pytest.fixture
def acl(machine):
    return machine()
