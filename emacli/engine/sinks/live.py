"""Writes slabs into a caller's tensors."""

import ctypes
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from emacli.engine.kernel import Slabs
from emacli.engine.ranks import Team
from emacli.engine.sinks import Sink
from emacli.engine.stretch import Part, Share, Stretch
from emacli.formats.live_output import LiveTensor
from emacli.plan.jobs import Job
from emacli.plan.tensors import Entry
from emacli.tensors.gather import boxes
from emacli.tensors.records import Shape, dense_order, unusual_strides
from emacli.tensors.table import Indices


@dataclass(frozen=True)
class Targets:
    """Where each entry of a plan goes. It holds no tensor, so keeping it keeps no model alive."""

    devices: NDArray[np.str_]
    addresses: Indices
    firsts: Indices  # under FSDP2, the first element that this rank holds
    lengths: Indices  # and how many it holds
    strides: list[Shape | None]  # None if row-major
    is_dense: NDArray[np.bool_]  # its values fill one range of memory, as they are
    is_plain: NDArray[np.bool_]  # and in row-major order

    @staticmethod
    def of(targets: list[LiveTensor]) -> "Targets":
        tensors = [target.local for target in targets]
        strides = [None if t.is_contiguous() else unusual_strides(tuple(t.shape), t.stride()) for t in tensors]
        is_dense = np.array([not tensor.is_conj() and not tensor.is_neg() for tensor in tensors], bool)
        for index, (target, order) in enumerate(zip(targets, strides, strict=True)):
            if order and (target.local.shape != target.shape or not dense_order(target.shape, order)):
                is_dense[index] = False
        return Targets(
            devices=np.array(["cpu" if tensor.is_cpu else str(tensor.device) for tensor in tensors], str),
            addresses=np.array([tensor.data_ptr() for tensor in tensors], np.int64),
            firsts=np.array([target.first for target in targets], np.int64),
            lengths=np.array([tensor.numel() for tensor in tensors], np.int64),
            strides=strides,
            is_dense=is_dense,
            is_plain=is_dense & np.array([order is None for order in strides], bool),
        )

    @cached_property
    def is_plain_on_host(self) -> NDArray[np.bool_]:
        return self.is_plain & (self.devices == "cpu")

    @cached_property
    def gpus(self) -> list[str]:
        return [device for device in dict.fromkeys(self.devices.tolist()) if device.startswith("cuda")]


class LiveSink(Sink):
    def __init__(self, targets: Targets, tensors: list[torch.Tensor]) -> None:
        """One tensor per entry of the plan."""
        self._targets, self._tensors, self.gpus = targets, tensors, targets.gpus
        self.is_done = np.zeros(len(tensors), bool)  # for those that were filled another way

    def share(self, job: Job, entries: list[Entry], team: Team) -> Share:
        firsts = self._targets.firsts[job.entries]
        return Share(firsts, firsts + np.where(self.is_done, 0, self._targets.lengths)[job.entries])

    def write(self, stretch: Stretch, start: int, stop: int, slabs: Slabs) -> None:
        size = stretch.job.dtype.size
        slab = slabs[0] if isinstance(slabs, torch.Tensor) else torch.from_numpy(slabs[0])
        indices, starts, ats, lengths, is_row_major = stretch.ranges(start, stop)
        if slab.is_cpu and (self._targets.is_plain_on_host[indices] & is_row_major).all():
            # Not through torch, which would start a pool of threads for each of ours.
            addresses = self._targets.addresses[indices] + (starts - self._targets.firsts[indices]) * size
            sources = slab.data_ptr() + ats * size
            list(map(ctypes.memmove, addresses.tolist(), sources.tolist(), (lengths * size).tolist()))
            return
        with torch.inference_mode():  # which may write both ordinary and inference tensors
            values = slab[: (stop - start) * size].view(self._tensors[indices[0]].dtype)
            parts = list(stretch.parts(start, stop))
            if self.gpus:
                values = values.to(self.gpus[0]) if values.is_cpu else values
                parts = self._write_whole_tensors(parts, values)
            for part in parts:
                self._write(part, values[part.at : part.at + part.length])

    def _write_whole_tensors(self, parts: list[Part], values: torch.Tensor) -> list[Part]:
        """In one call, since a launch for each would take longer than the sums. Returns the other parts."""
        targets, sources, others = [], [], []
        for part, source in zip(parts, values.split([part.length for part in parts]), strict=True):
            tensor = self._tensors[part.index]
            if part.length == tensor.numel() and not part.walk and self._targets.is_plain[part.index]:
                targets.append(tensor.detach())
                sources.append(source.view_as(tensor))
            else:
                others.append(part)
        if targets:
            torch._foreach_copy_(targets, sources)
        return others

    def _write(self, part: Part, values: torch.Tensor) -> None:
        start = part.start - int(self._targets.firsts[part.index])
        tensor = self._tensors[part.index].detach()
        tensor = tensor.permute(part.walk) if part.walk else tensor
        if tensor.is_contiguous() and tensor.is_cpu and values.is_cpu and self._targets.is_dense[part.index]:
            ctypes.memmove(tensor.data_ptr() + start * tensor.element_size(), values.data_ptr(), values.nbytes)
        elif tensor.is_contiguous():
            tensor.view(-1)[start : start + part.length].copy_(values)
        else:
            for corner, sizes in boxes(tuple(tensor.shape), start, start + part.length):
                box = tensor[tuple(slice(low, low + length) for low, length in zip(corner, sizes, strict=True))]
                box.copy_(values[: math.prod(sizes)].view(sizes))
                values = values[math.prod(sizes) :]
