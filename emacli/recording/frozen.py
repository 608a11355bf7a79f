"""Notices when a tensor that seemed frozen begins to move."""

import torch

from emacli.recording.share import Tensors

_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)


def version_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Changes with most writes, at no cost. It misses those through `.data`, and a kernel's own."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The same on every device, since a sum of integers that wraps around has no order."""
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    word = next(own for own in _WORDS if not len(data) % own.itemsize and not data.storage_offset() % own.itemsize)
    return data.view(word).sum(dtype=word) if len(data) else data.sum()


class Frozen:
    """The tensors that still equal the base."""

    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}
        self._versions: dict[str, object] = {}
        self._seen: Tensors = {}  # held, so that a replacement cannot get the same address

    def add(self, name: str, base: torch.Tensor) -> None:
        self._checksums[name] = int(_checksum(base))

    def thawed(self, tensors: Tensors, trainable: set[str], is_thorough: bool) -> list[str]:
        """Those that have changed or become trainable, and so are frozen no longer. A thorough look reads them all."""
        names = [name for name in self._checksums if name in trainable]
        versions = {name: version_of(tensors[name]) for name in self._checksums if name not in trainable}
        suspects = [name for name, own in versions.items() if is_thorough or own != self._versions.get(name)]
        checksums = [_checksum(tensors[name]) for name in suspects]
        names += [name for name, own in zip(suspects, checksums, strict=True) if int(own) != self._checksums[name]]
        self._versions, self._seen = dict(versions), tensors
        for name in names:
            del self._checksums[name]
        return names
