"""Takes the samples of one unbroken stretch of training, and ends its intervals."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from emacli.base.errors import BadValuesError
from emacli.base.text import listing
from emacli.engine.arithmetic import SENTINEL
from emacli.recording.frozen import Frozen, version_of
from emacli.recording.moments import Interval
from emacli.recording.share import Share, Tensors
from emacli.recording.sums import Sums, to_host
from emacli.recording.writing import Ended, Writer

SMALL = 1 << 16  # values; a buffer of up to so many is followed without waiting to see whether it moves


def host_copies(tensors: Tensors) -> Tensors:
    copies = {name: to_host(tensor.detach().resolve_conj()) for name, tensor in tensors.items()}
    _wait_for(tensor.device for tensor in tensors.values())
    return copies


def _wait_for(devices: Iterable[torch.device]) -> None:
    for device in {device for device in devices if device.type == "cuda"}:
        torch.cuda.current_stream(device).synchronize()


def _can_be_averaged(base: torch.Tensor) -> bool:
    """Not counters, codes, masks, or a minimum that starts out infinite: those are copied from the newest."""
    if not base.is_floating_point() or base.element_size() == 1 or not base.numel():
        return base.is_complex()
    return all(abs(end.item()) < SENTINEL for end in base.aminmax())


class _Check(NamedTuple):
    sums: list[torch.Tensor]  # on the host, and finite if the means are
    ready: list[torch.cuda.Event]


class Sampler:
    def __init__(self, share: Share, writer: Writer, device: torch.device | None, interval: Interval) -> None:
        self._share, self._writer, self._device, self.interval = share, writer, device, interval
        self._sums, self._frozen, self._moving = Sums(device), Frozen(), list[str]()
        self._checks: deque[_Check] = deque()  # of the samples that a GPU may still be taking, oldest first
        self._has_sampled = False
        tensors, trainable = share.now()
        small = {name for name in share.buffers & tensors.keys() if tensors[name].numel() <= SMALL}
        for name in tensors.keys() - trainable - small:
            self._frozen.add(name, writer.base(name))
        self._follow([name for name in tensors if name in trainable or name in small], tensors)
        self._sentries = [tensors[name] for name in tensors if name in trainable][:: max(1, len(trainable) // 4)]
        self._versions: list[object] = []
        self._look(is_thorough=True)

    def _follow(self, names: list[str], tensors: Tensors) -> None:
        """Until now they equalled the base, so that is what the interval's earlier samples were."""
        self._moving += names
        averaged = {name: tensors[name] for name in names if _can_be_averaged(self._writer.base(name))}
        for name, mean in self._sums.track(averaged, self._share.buffers):
            if self.interval.steps:
                mean.copy_(self._writer.base(name))

    def _look(self, is_thorough: bool) -> Tensors:
        tensors, trainable = self._share.now()
        if thawed := self._frozen.thawed(tensors, trainable, is_thorough):
            self._follow(thawed, tensors)
        return tensors

    def mark(self) -> None:
        self._versions = list(map(version_of, self._sentries))

    @property
    def is_as_marked(self) -> bool:
        """False once other weights were loaded, as trainers do with the best ones before they finish."""
        return self._versions == list(map(version_of, self._sentries))

    def sample(self, step: int) -> None:
        self.check(wait=False)
        tensors = self._look(is_thorough=not self._has_sampled)
        self._has_sampled = True
        sums = self._sums.add(tensors, self.interval.add(step))
        on_host = [own.to("cpu", non_blocking=own.is_cuda) for own in sums]
        ready = [torch.cuda.current_stream(gpu).record_event() for gpu in {own.device for own in sums if own.is_cuda}]
        self._checks.append(_Check(on_host, ready))

    def check(self, wait: bool) -> bool:
        """Whether a sample has now proved finite. Without `wait`, the training never waits for its GPU."""
        has_proved = False
        while self._checks and (wait or all(event.query() for event in self._checks[0].ready)):
            sums, ready = self._checks.popleft()
            for event in ready:
                event.synchronize()
            if not math.isfinite(sum(own.item() for own in sums)) and (names := list(self._sums.not_finite())):
                raise BadValuesError(f"NaN or an infinity in {listing(names, 3)}")
            has_proved = has_proved or bool(sums)
        return has_proved

    def end(self, step: int, has_tail: bool) -> Ended:
        self.check(wait=True)
        tensors, interval = self._look(is_thorough=has_tail), self.interval
        moments = interval.moments()
        terms = self._sums.take(moments)
        weights = host_copies({name: tensors[name] for name in self._moving})
        _wait_for([self._device] if self._device else [])
        self.start_again(step + 1)
        return Ended(step, interval, moments, terms, weights, has_tail)

    def start_again(self, first: int) -> None:
        self.interval, self._checks = Interval(first, self.interval.stride), deque()
