"""Writes slabs into a caller's tensors."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from emacli.base.errors import EmacliError
from emacli.engine.arithmetic import Tally
from emacli.engine.kernel import Slabs
from emacli.engine.ranks import Team
from emacli.engine.run import Engine
from emacli.engine.sinks import Sink
from emacli.engine.stretch import Part, Share, Stretch
from emacli.formats.live_output import LiveOutput, LiveTensor
from emacli.plan.jobs import Job
from emacli.plan.plan import Plan
from emacli.plan.tensors import Entry
from emacli.storage.locate import check_unchanged
from emacli.tensors.gather import boxes


class LiveSink(Sink):
    def __init__(self, targets: list[LiveTensor]) -> None:
        """One target per entry of the plan."""
        self._targets = targets
        self.gpus = list(dict.fromkeys(str(target.local.device) for target in targets if target.local.is_cuda))
        self.device = next(iter(self.gpus), None)
        self.is_touched = False

    def share(self, job: Job, entries: list[Entry], team: Team) -> Share:
        own = [self._targets[index] for index in job.entries]
        lows = np.array([target.first for target in own], np.int64)
        return Share(lows, lows + np.array([target.local.numel() for target in own], np.int64))

    def write(self, stretch: Stretch, start: int, stop: int, slabs: Slabs) -> None:
        self.is_touched = True
        slab = slabs[0] if isinstance(slabs, torch.Tensor) else torch.from_numpy(slabs[0])
        with torch.inference_mode():  # which may write both ordinary and inference tensors
            parts = list(stretch.parts(start, stop))
            for part in self._write_whole_tensors(parts, slab) if slab.is_cuda else parts:
                _write(self._targets[part.index], part, slab)

    def _write_whole_tensors(self, parts: list[Part], slab: torch.Tensor) -> list[Part]:
        """In one call, since a launch for each would take longer than the sums. Returns the other parts."""
        first, last = self._targets[parts[0].index].local, parts[-1]
        values = slab[: (last.at + last.length) * first.element_size()].view(first.dtype)
        targets, sources, others = [], [], []
        for part, source in zip(parts, values.split([part.length for part in parts]), strict=True):
            tensor = self._targets[part.index].local
            if part.length == tensor.numel() and not part.walk and _is_plain(tensor):
                targets.append(tensor)
                sources.append(source.view_as(tensor))
            else:
                others.append(part)
        if targets:
            torch._foreach_copy_(targets, sources)
        return others


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _write(target: LiveTensor, part: Part, slab: torch.Tensor) -> None:
    size, start = target.dtype.size, part.start - target.first
    tensor = target.local.permute(part.walk) if part.walk else target.local
    if _is_plain(tensor) and tensor.is_cpu and slab.is_cpu:  # torch would start a pool of threads for each of ours
        ctypes.memmove(tensor.data_ptr() + start * size, slab.data_ptr() + part.at * size, part.length * size)
        return
    values = slab[part.at * size : (part.at + part.length) * size].view(tensor.dtype)
    if tensor.is_contiguous():
        tensor.view(-1)[start : start + part.length].copy_(values)
        return
    for corner, sizes in boxes(tuple(tensor.shape), start, start + part.length):
        box = tensor[tuple(slice(low, low + length) for low, length in zip(corner, sizes, strict=True))]
        box.copy_(values[: math.prod(sizes)].view(sizes))
        values = values[math.prod(sizes) :]


def new_tensors(entries: list[Entry], device: str) -> list[LiveTensor]:
    def allocate(entry: Entry) -> torch.Tensor:
        if not hasattr(torch, entry.dtype.name):
            raise EmacliError(f"'{entry.names[0]}' is {entry.dtype}, which this torch lacks. Write safetensors instead")
        return torch.empty(entry.shape, dtype=getattr(torch, entry.dtype.name), device=device)

    return [LiveTensor(allocate(entry), entry.dtype, entry.shape) for entry in entries]


def fill(plan: Plan, targets: list[LiveTensor], output: LiveOutput, engine: Engine) -> tuple[Tally, str]:
    """Returns what the run learned, and the device that it ran on."""
    sink = LiveSink(targets)
    with _saying_what_is_left(sink, output), _in_step_with_the_caller(sink, targets):
        result = engine.run(plan, sink, lambda: not sink.is_touched)
        check_unchanged(plan.sources)
        engine.team.exchange(None)
    if output.empty is not None:
        pairs = zip(plan.entries, targets, strict=True)
        output.empty.update({name: target.local for entry, target in pairs for name in entry.names})
    return result


@contextmanager
def _in_step_with_the_caller(sink: LiveSink, targets: list[LiveTensor]) -> Iterator[None]:
    """Wait for the caller's GPU work and then for ours, and tell autograd that the tensors changed."""
    for device in sink.gpus:
        torch.cuda.synchronize(device)
    try:
        yield
    finally:
        for target in targets if sink.is_touched else ():
            if not target.local.is_inference():
                torch.autograd.graph.increment_version(target.local)
        for device in sink.gpus:
            torch.cuda.synchronize(device)


@contextmanager
def _saying_what_is_left(sink: LiveSink, output: LiveOutput) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if output.empty is not None or not (sink.is_touched or output.group):
            raise
        warning = f"{output.name} is half-written now, so load its weights again before using it"
        if not isinstance(error, EmacliError | OSError):
            error.add_note(warning)
            raise
        error.args = (f"{error}. {warning}",)
        raise error if isinstance(error, EmacliError) else EmacliError(*error.args) from None
