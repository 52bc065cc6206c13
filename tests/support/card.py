"""A made-up accelerator: private memory that the host cannot address, and a chosen set of ops."""

import numpy as np

import ggml_core as gg


class CardBuffer(gg.Buffer):
    def __init__(self, memory, size):
        super().__init__(memory, size, address=1 << 40)
        self.bytes = np.full(size, 0xFF, np.uint8)

    def write(self, slot, data, start):
        self.bytes[slot.offset + start :][: data.size] = data

    def read(self, slot, out, start):
        out[:] = self.bytes[slot.offset + start :][: out.size]

    def clear(self, value=0):
        self.bytes[:] = value


class CardMemory(gg.Memory):
    is_host = False
    alignment = 128

    def __init__(self, name, total):
        self.name, self.total, self.buffers = name, total, []

    def allocate(self, size):
        if size > self.capacity()[0]:
            raise gg.OutOfMemoryError(f"{self}: no room for {size} bytes")
        self.buffers.append(CardBuffer(self, size))
        return self.buffers[-1]

    def capacity(self):
        return self.total - sum(b.size for b in self.buffers if not b.freed), self.total


class Card(gg.Device):
    """Computes with the reference's arithmetic. `ran` lists its ops, `prepared` its runs."""

    def __init__(self, name="card", ops=None, total=1 << 24, weights=None):
        self.name, self.ops, self.weights = name, ops, weights
        self.memory = CardMemory(name.upper(), total)
        self.ran, self.prepared = [], []

    def supports(self, op):
        if self.ops is not None and op.name not in self.ops:
            return gg.Support.no(f"no {op.name} here")
        if op.name == "mul_mat" and self.weights and op.inputs[0].dtype not in self.weights:
            return gg.Support.no(f"no kernel for {op.inputs[0].dtype} weights")
        return gg.Support.yes(f"card_{op.name}")

    def open_backend(self, options):
        device = self

        class Recording(gg.Backend):
            def prepare(self, ops):
                device.prepared.append(list(ops))
                return super().prepare(ops)

        return Recording(self)

    def run(self, op):
        self.ran.append(op.name)
        return gg.device("reference").run(op)
