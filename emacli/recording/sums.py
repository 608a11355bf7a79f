"""The running means of the tensors that move, in float32."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from emacli.recording.moments import Moments
from emacli.recording.share import Tensors

# Differences are stored times this, so that float16 resolves them as finely as float32 does a typical weight.
SCALE = 256.0
GROUP = 1 << 25  # values that are converted at once, unless one tensor has more
_HALF_MAX = torch.finfo(torch.float16).max


def stored_type(difference: torch.Tensor, is_exact: bool) -> torch.dtype:
    """float16, if it fits."""
    if is_exact or not difference.numel() or max(map(abs, torch.stack(difference.aminmax()).tolist())) > _HALF_MAX:
        return difference.dtype
    return torch.float16


def host_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks for huge pages. In small ones, getting a save's memory takes longer than its arithmetic."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def to_host(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy, which is whole once its device has been waited for."""
    if tensor.is_cuda:
        return tensor.to(dtype or tensor.dtype).contiguous().to("cpu", non_blocking=True)
    return host_tensor(tensor.shape, dtype or tensor.dtype).copy_(tensor)


class _Group:
    """Tensors of one kind, end to end, so that most operations take one call for all."""

    def __init__(self, tensors: Tensors, device: torch.device, is_exact: bool) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        dtype = torch.complex64 if next(iter(tensors.values())).is_complex() else torch.float32
        self.is_exact = is_exact or dtype.is_complex
        # Each tensor starts on 16 bytes, which a GPU's list operations need for their full speed.
        self._lengths = [-(-shape.numel() // 4) * 4 for shape in self.shapes.values()]
        self.sums = torch.zeros(3, sum(self._lengths), dtype=dtype, device=device)
        self.means = self.cut(self.sums[0])

    def cut(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(flat.split(self._lengths), self.shapes.values(), strict=True)
        return [piece[: shape.numel()].view(shape) for piece, shape in pairs]

    def named(self, flat: torch.Tensor) -> Tensors:
        return dict(zip(self.shapes, self.cut(flat), strict=True))


class Sums:
    def __init__(self, device: torch.device | None) -> None:
        """Without a device, each tensor's sums lie beside it."""
        self._device = device
        self._groups: list[_Group] = []
        self._scratch: dict[object, torch.Tensor] = {}
        self._staged: dict[_Group, list[torch.Tensor]] = {}

    def track(self, tensors: Tensors, buffers: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each name with its three means, for the caller to say what the samples so far were."""
        kinds: dict[tuple[torch.device, torch.dtype, bool], Tensors] = {}
        for name, tensor in tensors.items():
            kinds.setdefault((tensor.device, tensor.dtype, name in buffers), {})[name] = tensor
        for (device, _, is_buffer), own in kinds.items():
            for batch in _batches(own):
                self._groups.append(group := _Group(batch, self._device or device, is_exact=is_buffer))
                for row in group.sums:
                    yield from group.named(row).items()

    def add(self, tensors: Tensors, shares: list[float]) -> list[torch.Tensor]:
        """Take in a sample. Returns a number per group, which is finite if the group's means are."""
        checks = []
        for group in self._groups:
            own, (mean, *others) = [tensors[name] for name in group.shapes], group.sums
            if shares[0] == 1:
                torch._foreach_copy_(group.means, own)
            elif all(tensor.dtype is mean.dtype for tensor in own) and own[0].device == mean.device:
                torch._foreach_lerp_(group.means, own, shares[0])
            else:
                torch._foreach_lerp_(group.means, self._converted(group, own), shares[0])
            for other, share in zip(others, shares[1:], strict=False):
                other.copy_(mean) if share == 1 else other.lerp_(mean, share)
            checks.append(mean.sum().abs())
        return checks

    def _converted(self, group: _Group, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        mean = group.sums[0]
        kind = (mean.device, mean.dtype)
        if kind not in self._scratch or len(self._scratch[kind]) < len(mean):
            is_pinned = mean.is_cpu and tensors[0].is_cuda
            self._scratch[kind] = torch.empty(len(mean), dtype=mean.dtype, device=mean.device, pin_memory=is_pinned)
            self._staged.clear()
        if group not in self._staged:
            self._staged[group] = group.cut(self._scratch[kind][: len(mean)])
        torch._foreach_copy_(self._staged[group], tensors)
        return self._staged[group]

    def take(self, moments: Moments) -> dict[str, Tensors]:
        """Host copies of the mean, and of the other terms as they are stored. This uses the sums up."""
        terms: dict[str, Tensors] = {name: {} for name in moments.terms}
        for group in self._groups:
            mean, line, parabola = group.sums
            terms["mean"] |= group.named(to_host(mean))
            if "trend" in terms:
                line.sub_(mean).mul_(-SCALE)
                terms["trend"] |= group.named(to_host(line, stored_type(line, group.is_exact)))
            if "curvature" in terms:
                parabola.sub_(mean).mul_(SCALE).add_(line, alpha=moments.slope)
                terms["curvature"] |= group.named(to_host(parabola, stored_type(parabola, group.is_exact)))
        return terms

    def not_finite(self) -> Iterable[str]:
        for group in self._groups:
            yield from (name for name, mean in zip(group.shapes, group.means, strict=True) if not mean.isfinite().all())


def _batches(tensors: Tensors) -> Iterator[Tensors]:
    batch: Tensors = {}
    size = 0
    for name, tensor in tensors.items():
        if batch and size + tensor.numel() > GROUP:
            yield batch
            batch, size = {}, 0
        batch[name] = tensor
        size += tensor.numel()
    yield batch
