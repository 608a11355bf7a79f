"""The metadata of distributed checkpoints, with torch's own reader as the judge."""

import os
import pickle
import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import planned, refusal
from simulated_ranks import by_mesh, save_ranks, stacked
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

import emacli
from emacli.base import limits
from emacli.formats import dcp_metadata, dcp_skimming
from emacli.formats.containers import interpreting
from emacli.formats.torch import unpickle
from emacli.storage.places import Place
from emacli.storage.sources import Memory


def as_read(data):
    """Each tensor's boxes, and where each item is stored."""
    metadata = dcp_metadata.Metadata()
    with interpreting(Place("metadata")):
        metadata.add(Memory("metadata", data))
    boxes, names, corners, paths, encodings = map(
        list, (metadata.boxes, metadata.names, metadata.corners, metadata.paths, metadata.encodings)
    )
    rows = zip(*(column.tolist() for column in metadata.take_items()), strict=True)
    stored = {(names[n], corners[c]): (paths[p], at, size, encodings[e]) for n, c, p, e, at, size in rows}
    return {name: [boxes[number] for number in own] for name, own in metadata.chunks.items()}, stored


def as_torch_has(metadata):
    chunks = {name: getattr(item, "chunks", ()) for name, item in metadata.state_dict_metadata.items()}
    return {name: [(tuple(c.offsets), tuple(c.sizes)) for c in own] for name, own in chunks.items()}, {
        (index.fqn, None if index.offset is None else tuple(index.offset)): (
            *(info.relative_path, info.offset, info.length),
            tuple(info.transform_descriptors or ()),
        )
        for index, info in metadata.storage_data.items()
    }


def training_state(layers=4):
    shapes = [(70, 6), (3, 40), (300,), (9, 2, 2, 3), ()]
    model = {f"layers.{n}.w{m}": torch.randn(shape) for n in range(layers) for m, shape in enumerate(shapes)}
    moments = {name: {"exp_avg": tensor, "step": torch.tensor(5.0)} for name, tensor in model.items()}
    return {"model": model, "optimizer": {"state": moments, "lr": 0.1}, "step": 5}


@pytest.fixture
def interpreted(monkeypatch):
    """The classes of the objects that the interpreter built one by one."""
    names, after_build = [], dcp_skimming.Skimmer.after_build

    def noting(skimmer, stack, data, at):
        names.append(stack[-1].name)
        return after_build(skimmer, stack, data, at)

    monkeypatch.setattr(dcp_skimming.Skimmer, "after_build", noting)
    monkeypatch.setattr(dcp_metadata, "Memo", None)  # and it never starts over
    return names


@pytest.mark.parametrize(
    ("boxes", "settings"),
    [
        (by_mesh(48), {}),
        (by_mesh(12, 4), {"thread_count": 2}),
        (stacked(12, 4), {}),
        (by_mesh(48), {"_extensions": [ZStandard()]}),
    ],
    ids=["rows", "mesh", "several chunks a rank", "zstd"],
)
def test_what_torch_writes_is_skimmed(boxes, settings, interpreted):
    expected = as_torch_has(FileSystemReader(save_ranks("s", training_state(), boxes, **settings)).read_metadata())
    assert as_read(Path("s/.metadata").read_bytes()) == expected
    assert interpreted.count(dcp_skimming.INFO) < len(expected[1]) / 50
    assert interpreted.count(dcp_skimming.CHUNK) < 1.2 * len(expected[0])


def made_up(seed, ranks=30, tensors=12):
    """Metadata in which any object may be shared, with names and numbers of every length."""
    draw, kept = random.Random(seed), {}
    odds = {kind: draw.choice([0, 0, 0.1, 1]) for kind in ("name", "size", "chunk", "list", "path", "info", "odd")}

    def either(kind, key, make):
        return kept.setdefault((kind, key), make()) if draw.random() < odds[kind] else make()

    def size(*numbers):
        return either("size", numbers, lambda: torch.Size(numbers))

    def text(kind, value):
        return either(kind, value, lambda: value.encode().decode())

    def chunk(rank, rows, rest):
        corner, sizes = (rank * rows, *[0] * len(rest)), (rows, *rest)
        return either("chunk", (corner, sizes), lambda: ChunkStorageMetadata(size(*corner), size(*sizes)))

    def chunks(rows, rest):
        return either("list", (rows, rest), lambda: [chunk(rank, rows, rest) for rank in range(ranks)])

    def info(rank):
        numbers = [draw.randrange(1 << draw.choice([7, 15, 31, 32, 39, 45])) for _ in range(2)]
        encoding = ["stream.zstd/1"] if draw.random() < odds["odd"] else None
        return either("info", rank, lambda: _StorageInfo(text("path", f"__{rank}_0.distcp"), *numbers, encoding))

    described = {}
    for number in range(tensors):
        name = f"w{number}" + (draw.choice(["”", "x" * 148, "y" * 300, "ub"]) if draw.random() < odds["odd"] else "")
        rows, rest = draw.choice([1, 0x94, 0x6275, 1 << 27]), draw.choice([(), (3,), (2, 2, 0x52)])
        described[name] = TensorStorageMetadata(TensorProperties(), size(ranks * rows, *rest), chunks(rows, rest))
    pairs = [(name, rank) for name in described for rank in range(ranks)]
    pairs.sort(key=lambda pair: pair[1] * (seed % 2))
    stored = {MetadataIndex(text("name", n), described[n].chunks[r].offsets, r): info(r) for n, r in pairs}
    return Metadata(described, None, stored)


@pytest.mark.parametrize("seed", range(60))
def test_any_sharing_of_objects(seed, monkeypatch):
    monkeypatch.setattr(unpickle, "WINDOW", [1 << 16, 2000][seed % 3 == 0])
    metadata = made_up(seed, ranks=1100 if seed < 2 else 30, tensors=3 if seed < 2 else 12)
    assert as_read(pickle.dumps(metadata, [4, 4, 4, 5, 2][seed % 5])) == as_torch_has(metadata)


def test_damage_gives_a_refusal_or_what_the_interpreter_alone_gives(monkeypatch):
    draw, whole = random.Random(0), Path(save_ranks("s", training_state(1), by_mesh(3)), ".metadata").read_bytes()
    for _ in range(500):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.choice([draw.randrange(256), draw.choice(whole)])
        with suppress(emacli.EmacliError), monkeypatch.context() as patch:
            skimmed = as_read(bytes(data))
            patch.setattr(dcp_skimming.Skimmer, "after_build", unpickle.Memo.after_build)
            assert skimmed == as_read(bytes(data))


def rewrite(folder, change):
    metadata = FileSystemReader(folder).read_metadata()
    change(metadata)
    Path(folder, ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nothing_runs_and_megatrons_plans_are_not_read(interpreted):
    def add(metadata):
        metadata.mcore_data = Trap()
        metadata.all_local_plans = [MetadataIndex("planned", [n]) for n in range(5000)]

    planned(rewrite(save_ranks("s", training_state(1), by_mesh(4)), add))
    assert not Path("ran").exists() and len(interpreted) < 200


def test_an_overlap_cannot_hide_a_hole():
    def shift(metadata):
        old, new = MetadataIndex("w", [4, 0]), MetadataIndex("w", [3, 0])
        metadata.state_dict_metadata["w"].chunks[1].offsets = new.offset
        metadata.storage_data[new] = metadata.storage_data.pop(old)

    assert "do not make up" in refusal(rewrite(save_ranks("s", {"w": torch.ones(8, 2)}, by_mesh(2)), shift))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda m: m.storage_data.popitem(), "does not say where"),
        (lambda m: setattr([*m.storage_data.values()][-1], "offset", 1 << 62), "cut short"),
        (lambda m: setattr([*m.storage_data.values()][-1], "length", -1), "negative"),
        (lambda m: setattr([*m.storage_data.values()][-1], "relative_path", "../x"), "outside the folder"),
        (lambda m: setattr([*m.storage_data.values()][-1], "transform_descriptors", ["rot13"]), "rot13"),
        (lambda m: setattr(m.state_dict_metadata["w"].properties, "dtype", torch.int32), "lacks the int32 chunk"),
    ],
)
def test_metadata_that_does_not_fit_the_files(change, said):
    assert said in refusal(rewrite(save_ranks("s", {"w": torch.ones(8, 2), "v": torch.ones(8)}, by_mesh(4)), change))


def test_limits(monkeypatch):
    def repeat(metadata):
        metadata.state_dict_metadata |= dict.fromkeys(map(str, range(100)), metadata.state_dict_metadata["w"])

    save_ranks("s", {"w": torch.ones(64)}, by_mesh(64))
    monkeypatch.setattr(limits, "CHUNKS", 50)
    assert "more chunks than the limit of 50" in refusal("s")
    monkeypatch.setattr(limits, "CHUNKS", 1000)
    assert "more chunks than the limit of 1,000" in refusal(rewrite("s", repeat))
    os.truncate("s/.metadata", limits.METADATA_BYTES + 1)
    assert "over the limit" in refusal("s")


def test_skimmed_records_count_as_neither_pickle_nor_objects(monkeypatch):
    described, stored = {}, {}
    for name in map(str, range(40)):
        chunks = [ChunkStorageMetadata(torch.Size([rank]), torch.Size([1])) for rank in range(256)]
        described[name] = TensorStorageMetadata(TensorProperties(), torch.Size([256]), chunks)
        stored |= {MetadataIndex(name, [rank], rank): _StorageInfo("a.distcp", 0, 9) for rank in range(256)}
    metadata = Metadata(described, None, stored)
    monkeypatch.setattr(limits, "PICKLE_OBJECTS", 15_000)
    monkeypatch.setattr(limits, "PICKLE_BYTES", 200_000)
    assert as_read(pickle.dumps(metadata)) == as_torch_has(metadata)
