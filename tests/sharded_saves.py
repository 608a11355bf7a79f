"""Distributed checkpoints with any sharding, written by torch's own writer in one process."""

import io
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class Pieces(torch.Tensor):
    """Saves itself as the boxes in `boxes`, each a tuple of slices."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __create_write_items__(self, name, _):
        chunks = [
            ChunkStorageMetadata(torch.Size(cut.start for cut in box), torch.Size(cut.stop - cut.start for cut in box))
            for box in self.boxes
        ]
        described = [TensorWriteData(chunk, TensorProperties(self.dtype), self.shape) for chunk in chunks]
        return [WriteItem(MetadataIndex(name, d.chunk.offsets), WriteItemType.SHARD, tensor_data=d) for d in described]

    def __get_tensor_shard__(self, index):
        box = next(box for box in self.boxes if tuple(cut.start for cut in box) == tuple(index.offset))
        return self.as_subclass(torch.Tensor)[box].clone()


def cut(tensor, *edges):
    """`edges` has the inner boundaries along each dimension."""
    pieces, boxes = tensor.as_subclass(Pieces), [()]
    for size, own in zip(tensor.shape, edges, strict=True):
        boxes = [(*box, slice(a, b)) for box in boxes for a, b in zip([0, *own], [*own, size], strict=True)]
    pieces.boxes = boxes
    return pieces


def assert_sound_zips(folder):
    """By the standard library, which checks the CRCs that torch does not."""
    for info in dcp.FileSystemReader(folder).read_metadata().storage_data.values():
        data = Path(folder, info.relative_path).read_bytes()[info.offset :][: info.length]
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            assert archive.testzip() is None
            assert all(data.count(own.CRC.to_bytes(4, "little")) >= 2 for own in archive.infolist())
