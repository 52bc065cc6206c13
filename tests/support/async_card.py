"""A card that puts off all work for as long as the contract allows."""

from collections import deque
from functools import partial

import ggml_core as gg

from .card import Card


class Mark(gg.Event):
    def __init__(self, stream):
        self.stream, self.reached = stream, False

    def reach(self):
        self.reached = True

    def synchronize(self):
        while not self.reached:
            self.stream.queue.popleft()()


class QueuedProgram(gg.Program):
    def __init__(self, stream, program):
        self.stream, self.program = stream, program

    def run(self):
        self.stream.queue.append(self.program.run)


class Stream(gg.Backend):
    def __init__(self, device):
        super().__init__(device)
        self.queue = deque()

    def prepare(self, ops):
        return QueuedProgram(self, super().prepare(ops))

    def write(self, slot, data, start=0):
        self.queue.append(partial(slot.write, data, start))

    def read(self, slot, out, start=0):
        self.queue.append(partial(slot.read, out, start))

    def copy(self, slot, source):
        self.queue.append(partial(slot.copy_from, source))

    def record(self):
        mark = Mark(self)
        self.queue.append(mark.reach)
        return mark

    def wait(self, event):
        self.queue.append(event.synchronize)

    def synchronize(self):
        while self.queue:
            self.queue.popleft()()


class AsyncCard(Card):
    capabilities = frozenset({"async", "events"})
    stream = Stream

    def open_backend(self, options):
        return self.stream(self)
