"""Saves as any number of ranks would, from one process, through torch's own planner and writer."""

import io
import pickle
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


def by_mesh(rows, columns=1):
    """FSDP's cuts, with uneven and empty chunks, and tensor parallelism's on each matrix's rows or columns in turn."""

    def part(start, size, count, index):
        step = -(-size // count)
        low = min(step * index, size)
        return start + low, min(step, size - low)

    def boxes(number, shape, rank):
        if not shape:
            return [] if rank else [((), ())]
        extents, (row, column) = [(0, size) for size in shape], divmod(rank, columns)
        inner = number % 2 if len(shape) > 1 else 0
        extents[inner] = part(*extents[inner], columns, column)
        extents[0] = part(*extents[0], rows, row)
        extents = [own if own[1] else (size, 0) for own, size in zip(extents, shape, strict=True)]  # as DTensor does
        return [tuple(zip(*extents, strict=True))]

    boxes.ranks = rows * columns
    return boxes


def stacked(ranks, each):
    """Several chunks of a tensor on each rank, as Megatron saves its layers."""
    rows = by_mesh(ranks * each)

    def boxes(number, shape, rank):
        found = [box for turn in range(each) for box in rows(number, shape, rank + turn * ranks)]
        return [box for box in found if 0 not in box[1]]

    boxes.ranks = ranks
    return boxes


def flattened(state, path=()):
    for key, value in state.items():
        yield from flattened(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]


def sent(value):
    """Between ranks, which decides what the metadata's pickle can take from its memo."""
    return pickle.loads(pickle.dumps(value))


class _Values:
    def __init__(self, values):
        self._values = values

    def resolve_data(self, item):
        value = self._values[item.index.fqn]
        if item.tensor_data is None:
            torch.save(value, buffer := io.BytesIO())
            return buffer
        chunk = item.tensor_data.chunk
        return value[
            tuple(slice(low, low + size) for low, size in zip(chunk.offsets, chunk.sizes, strict=True))
        ].clone()


def save_ranks(folder, state, boxes, **settings):
    """`boxes(tensor's number, shape, rank)` gives a rank's corners and sizes. The settings are the writer's."""
    paths = {".".join(path): path for path, _ in flattened(state)}
    values = {".".join(path): value for path, value in flattened(state)}

    def items(rank):
        for number, (name, value) in enumerate(values.items()):
            if not torch.is_tensor(value):
                if rank == number % boxes.ranks:
                    yield WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
                continue
            for corner, sizes in boxes(number, tuple(value.shape), rank):
                chunk = ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
                data = TensorWriteData(chunk, TensorProperties(value.dtype), value.shape)
                yield WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data)

    Path(folder).mkdir(parents=True)
    plans, metadata = create_default_global_save_plan([sent(SavePlan(list(items(r)))) for r in range(boxes.ranks)])
    writer = FileSystemWriter(folder, sync_files=False, **settings)
    writer.set_up_storage_writer(True)
    results = [
        sent(writer.write_data(sent(plan), _Values(values)).value()) for plan in writer.prepare_global_plan(plans)
    ]
    writer.finish(replace(metadata, planner_data=paths), results)
    return str(folder)
