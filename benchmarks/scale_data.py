"""Makes the checkpoints of `scale.py`: `python benchmarks/scale_data.py NAME FOLDER`."""

import gc
import io
import pickle
import re
import sys
from functools import cache
from pathlib import Path

import data
import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from simulated_ranks import by_mesh, save_ranks

FIRST_OFFSET = 1 << 16  # from here on, a pickle spells an offset in four bytes


def llama(width=8192, layers=80, hidden=28672, heads=1024, vocabulary=128256):
    """By default the 723 tensors of Llama 3 70B."""
    shapes = {"tok_embeddings.weight": (vocabulary, width)}
    for layer in range(layers):
        own = {"attention.wq": (width, width), "attention.wk": (heads, width), "attention.wv": (heads, width)}
        own |= {"attention.wo": (width, width), "feed_forward.w1": (hidden, width), "feed_forward.w2": (width, hidden)}
        own |= {"feed_forward.w3": (hidden, width), "attention_norm": (width,), "ffn_norm": (width,)}
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return shapes | {"norm.weight": (width,), "output.weight": (vocabulary, width)}


@cache
def zipped(sizes):
    torch.save(torch.randn(sizes, generator=torch.Generator().manual_seed(0)).bfloat16(), buffer := io.BytesIO())
    return buffer.getvalue()


def metadata_of(shapes, ranks):
    """Pickled, and each file's size. No object is shared that would not be after a gather from real ranks."""
    boxes, stored, ends = by_mesh(ranks), {}, []
    described = {
        name: dcp.TensorStorageMetadata(dcp.TensorProperties(torch.bfloat16), torch.Size(shape), [])
        for name, shape in shapes.items()
    }
    for rank in range(ranks):
        file, at = f"__{rank}_0.distcp", FIRST_OFFSET
        own = {shape: boxes(0, shape, rank)[0] for shape in set(shapes.values())}
        for name, shape in shapes.items():
            corner, sizes = own[shape]
            described[name].chunks.append(dcp.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes)))
            stored[dcp.MetadataIndex(name.encode().decode(), corner, rank)] = _StorageInfo(file, at, len(zipped(sizes)))
            at += len(zipped(sizes))
        ends.append(at)
    return pickle.dumps(dcp.Metadata(described, {name: (name,) for name in shapes}, stored), 4), ends


def for_planning(folder, ranks, saves):
    """Planning samples only the first rank's values, so the other files are holes. Each save has its own offsets."""
    gc.disable()
    shapes = llama()
    pickled, ends = metadata_of(shapes, ranks)
    key = re.search(rb"\.distcp\x94(j....)J", pickled, re.S)[1]
    starts = np.array([found.end() for found in re.finditer(re.escape(key) + rb"(?:\x95.{8})?J", pickled, re.S)])
    words = np.ndarray(len(pickled) - 3, "<i4", pickled := bytearray(pickled), strides=1)
    for number in range(1, saves + 1):
        (save := folder / f"step-{number}000").mkdir()
        words[starts] += 64  # as when the data loader's state, which comes first, has grown
        (save / ".metadata").write_bytes(pickled)
        for rank, end in enumerate(ends):
            with (save / f"__{rank}_0.distcp").open("wb") as file:
                file.truncate(end + 64 * number)
                if not rank:
                    file.seek(FIRST_OFFSET + 64 * number)
                    file.writelines(zipped(by_mesh(ranks)(0, shape, 0)[0][1]) for shape in shapes.values())


def for_averaging(folder, shapes, ranks, moments):
    for step, weights in data.run(shapes, 4):
        optimizer = {name: dict.fromkeys(moments, tensor) for name, tensor in weights.items() if moments}
        state = {"model": weights, "optimizer": {"state": optimizer}, "step": step}
        save_ranks(folder / f"step-{step}", state, by_mesh(ranks))


DATASETS = {
    "512": lambda folder: for_planning(folder, 512, 1),
    "4096": lambda folder: for_planning(folder, 4096, 10),
    "adam": lambda folder: for_averaging(folder, llama(512, 12, 1792, 128, 8192), 16, ("exp_avg", "exp_avg_sq")),
    "weights": lambda folder: for_averaging(folder, llama(512, 12, 1792, 128, 8192), 16, ()),
}

if __name__ == "__main__":
    DATASETS[sys.argv[1]](Path(sys.argv[2]))
