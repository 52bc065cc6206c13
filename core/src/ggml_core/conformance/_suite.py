"""Runs the checks of ops, buffers and streams."""

import contextlib
import functools
from collections.abc import Sequence

from .._catalog import BufferTypeLike, DeviceLike, devices
from .._compile import compile
from .._contract.device import BackendOptions
from .._contract.host import HOST_MEMORY
from .._errors import ArgumentError
from ._buffers import LAYOUT_CHECKS, MEMORY_CHECKS, Storage
from ._cases import CASES
from ._draw import Draw, generator
from ._replay import Replay
from ._report import Report
from ._streams import CARD_STREAM_CHECKS, STREAM_CHECKS, Streams
from ._target import Target
from ._trial import Interceptor, Trial


def check(
    device: DeviceLike,
    buffer_type: BufferTypeLike | None = None,
    *,
    seed: int = 0,
    only: Sequence[str] | str = (),
) -> Report:
    """Compare each op that `device` claims with the reference, and test the contract itself.

    The device and the buffer type are names or objects, which need not be registered. `only`
    keeps the checks that have those names, or whose names start with one and a dot.
    """
    if seed < 0:
        raise ArgumentError(f"seed must not be negative, but is {seed}")
    target = Target.find(device, buffer_type, "--seed", str(seed))
    suite = _Suite(target, seed, [only] if isinstance(only, str) else only)
    suite.check_ops()
    if not only:
        target.require_claims()
    suite.check_buffers()
    suite.check_streams()
    for wanted in suite.only:
        if not any(_selects(wanted, result.name) for result in target.report.results):
            raise ArgumentError(
                f"no check is called {wanted}; name an op such as mul_mat, runs, buffers or streams"
            )
    return target.report


def _selects(wanted: str, name: str) -> bool:
    return f"{name}.".startswith(f"{wanted}.")


class _Suite:
    def __init__(self, target: Target, seed: int, only: Sequence[str]) -> None:
        self.target = target
        self.report = target.report
        self.seed = seed
        self.only = only

    def wants(self, name: str) -> bool:
        return not self.only or any(_selects(each, name) for each in self.only)

    def check_ops(self) -> None:
        target = self.target
        for layout in target.layouts if target.only_packed else (None, *target.layouts):
            for case in CASES:
                name = f"{case}.{layout}" if layout else case
                if self.wants(name):
                    trial = recorded_trial(case, self.seed)
                    with self.report.checking(name, str(trial)) as result:
                        replay = Replay(trial, target.memory, layout)
                        if layout is None or replay.is_packed:
                            target.attempt(replay, result)
                        else:
                            self.report.results.pop()

    def check_buffers(self) -> None:
        device, memory = self.target.device, self.target.memory
        siblings = [each.memory for each in devices() if type(each) is type(device)]
        pinned = [device.host_memory] if device.host_memory else []
        peers = list(dict.fromkeys([HOST_MEMORY, device.memory, *pinned, *siblings]))
        places = [(each, None) for each in dict.fromkeys([memory, *pinned])]
        for home, layout in [*places, *((memory, each) for each in self.target.layouts)]:
            for test in LAYOUT_CHECKS if layout else MEMORY_CHECKS:
                if self.wants(name := f"buffers.{test.__name__}.{layout or home}"):
                    with self.report.checking(name):
                        test(Storage(home, layout, peers, generator(self.seed, name)))

    def check_streams(self) -> None:
        for test in STREAM_CHECKS if self.target.memory.is_host else CARD_STREAM_CHECKS:
            if self.wants(name := f"streams.{test.__name__}"):
                with self.report.checking(name) as result:
                    if self.sample is None:
                        result.status, result.reason = (
                            "refused",
                            "no op passed that could be queued",
                        )
                    else:
                        test(Streams(self.target.device, self.sample, generator(self.seed, name)))

    @functools.cached_property
    def sample(self) -> Replay | None:
        """A case that the device gets right, so that only the order of work is left in doubt."""
        device = self.target.device
        for case in sorted(CASES, key=lambda case: CASES[case].variant.size != "even"):
            replay = Replay(recorded_trial(case, self.seed), self.target.memory)
            with contextlib.suppress(Exception, SystemExit):  # check_ops reports it
                if replay.trial.inputs and not replay.trial.error and replay.support(device):
                    replay.run(device.open_backend(BackendOptions()))
                    return replay
        return None


@functools.lru_cache(maxsize=len(CASES))
def recorded_trial(case: str, seed: int) -> Trial:
    """The reference's side of a case. It is kept, since a test run checks many devices."""
    graph, variant = CASES[case]
    trials: list[Trial] = []
    recorder = Interceptor(lambda ops: trials.append(Trial.record(ops)))
    compile(lambda: graph(Draw(generator(seed, case), variant, recorder)), devices=[recorder])()
    (trial,) = trials
    return trial
