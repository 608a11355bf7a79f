"""Averaging distributed checkpoints that many ranks saved, from a disk and from a bucket."""

import random
import resource
import zipfile
from pathlib import Path

import pytest
import slow_bucket
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_close, assert_same_bits, averaged, load, refusal, save, spawn, weighted
from simulated_ranks import by_mesh, save_ranks, stacked
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

from emacli.engine import file_order
from emacli.formats import dcp_chunks
from emacli.formats.containers import read_container
from emacli.storage import ranges
from emacli.storage.places import Place
from emacli.tensors import preload
from emacli.tensors.copies import Packing

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SAFETENSORS = {"serialization_format": SerializationFormat.SAFETENSORS}
WRITERS = [{}, {}, {"thread_count": 2}, {"single_file_per_rank": False}, {"_extensions": [ZStandard()]}, SAFETENSORS]


def random_run(seed):
    """Three saves, perhaps on different meshes and by different writers. Returns their weights."""
    draw = random.Random(seed)
    shapes = [tuple(draw.randint(1, 14) for _ in range(draw.choice([0, 1, 2, 2, 2, 3, 4]))) for _ in range(9)]
    kinds = [(shape, draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64])) for shape in shapes]
    states, boxes = [], None
    for step in (1, 2, 3):
        model = {f"layers.{n}.weight": torch.randn(shape).to(dtype) for n, (shape, dtype) in enumerate(kinds)}
        model["transposed.weight"] = torch.randn(5, 12).t()
        if boxes is None or draw.random() < 0.4:
            writer, boxes = draw.choice(WRITERS), by_mesh(draw.randint(1, 6), draw.randint(1, 3))
            boxes = stacked(2, 3) if writer is not SAFETENSORS and draw.random() < 0.2 else boxes
        stored = {name: tensor.contiguous() for name, tensor in model.items()} if writer is SAFETENSORS else model
        state = {"model": stored, "optimizer": {"state": {"0": {"exp_avg": torch.randn(9, 4)}}}, "step": step}
        if step == 2 and draw.random() < 0.2:
            save("run/step-2.pt", state)
        else:
            save_ranks(f"run/step-{step}", state, boxes, **writer)
        states.append(model)
    return states


def inputs(prefix=""):
    return [f"{prefix}{path}" for path in sorted(Path("run").iterdir())]


@pytest.fixture
def small_stretches(monkeypatch, small_chunks):
    def use(seed):
        draw = random.Random(seed)
        small_chunks(scratch=512, slab=draw.choice([256, 4096]))
        for name in ("LOCAL_BYTES", "REMOTE_BYTES"):
            monkeypatch.setattr(file_order, name, draw.choice([5000, 40_000, 1 << 20]))
        monkeypatch.setattr(file_order, "NEIGHBOURS", draw.choice([2, 32]))
        monkeypatch.setattr(file_order, "BAND_BYTES", draw.choice([0, 12_000, 1 << 20, 1 << 20]))
        monkeypatch.setattr(preload, "SMALL_LOCAL", draw.choice([1800, 1 << 20]))
        monkeypatch.setattr(dcp_chunks, "GAP", draw.choice([2100, 1 << 16]))

    return use


@pytest.mark.parametrize("seed", range(24))
def test_any_mesh_and_writer(seed, small_stretches):
    states = random_run(seed)
    usual = averaged(inputs(), no_check=True)
    assert_close(usual, weighted(states, [1 / 3] * 3))
    small_stretches(seed)
    assert_same_bits(averaged(inputs(), "out.pt", no_check=True), usual)
    assert zipfile.ZipFile("out.pt").testzip() is None
    assert_same_bits(averaged(inputs()[-1]), states[-1])


def test_both_kernels(kernel, small_stretches):
    states = random_run(100)
    small_stretches(1)
    assert_close(averaged(inputs(), no_check=True), weighted(states, [1 / 3] * 3))


def model_of(tensors, shape=(64, 8)):
    return {f"layers.{n}.weight": torch.randn(shape) for n in range(tensors)}


def test_torch_loads_the_same():
    model = model_of(5, (13, 7))
    loaded = {"model": {name: torch.zeros_like(tensor) for name, tensor in model.items()}}
    dcp.load(loaded, checkpoint_id=save_ranks("s", {"model": model}, by_mesh(5, 3)), no_dist=True)
    assert_same_bits(averaged("s"), loaded["model"])


@pytest.mark.parametrize("writer", [{}, SAFETENSORS], ids=["zips", "safetensors"])
def test_pieces_point_into_the_files_and_can_be_copied(writer):
    model = model_of(3)
    tree = read_container(Place(save_ranks("s", model, by_mesh(4), **writer))).tree
    for name, tensor in model.items():
        stored = [
            Path(t.storage.source.name).read_bytes()[t.storage.start + t.offset :][:512] for _, t in tree[name].pieces()
        ]
        assert b"".join(stored) == tensor.numpy().tobytes()
    assert Packing(tree.values()).read(2).tobytes() == torch.cat(list(model.values())).numpy().tobytes()


def test_safetensors_of_another_rank_are_refused():
    save_ranks("s", model_of(2), by_mesh(4), **SAFETENSORS)
    Path("s/__2_0.distcp").write_bytes(Path("s/__3_0.distcp").read_bytes())
    assert "__2_0.distcp: it lacks the float32 chunk" in refusal("s")


@pytest.mark.parametrize("small", [0, 1 << 20])
def test_one_zip_is_parsed_for_each_shape(small, monkeypatch):
    model, parsed, read_zip = model_of(20), [], dcp_chunks.read_zip
    monkeypatch.setattr(preload, "SMALL_LOCAL", small)
    monkeypatch.setattr(dcp_chunks, "read_zip", lambda *arguments: parsed.append(1) or read_zip(*arguments))
    assert_same_bits(averaged(save_ranks("s", model, by_mesh(16))), model)
    assert len(parsed) <= preload.LOCAL_THREADS


def flip_a_bit(folder, model):
    file = Path(folder, "__5_0.distcp")
    data = bytearray(file.read_bytes())
    data[data.index(model["layers.2.weight"][40].numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("small", [0, 1 << 20])
def test_a_flipped_bit_is_found(small, monkeypatch):
    monkeypatch.setattr(preload, "SMALL_LOCAL", small)
    flip_a_bit(save_ranks("s", model := model_of(4), by_mesh(8)), model)
    assert "__5_0.distcp: the data of" in refusal("s") and "CRC" in refusal(["s"], dtype="float16")


def test_more_files_than_descriptors():
    states = [model_of(2, (300, 2)) for _ in range(2)]
    for step, model in enumerate(states):
        save_ranks(f"run/step-{step + 1}", model, by_mesh(300))
    limit = (resource.RLIMIT_NOFILE, (200, 200))
    process = spawn("average", "run", "-o", "out.safetensors", preexec_fn=lambda: resource.setrlimit(*limit))
    assert process.wait() == 0, process.stderr.read()
    assert_close(load("out.safetensors"), weighted(states, [0.5, 0.5]))


@pytest.fixture
def bucket(monkeypatch):
    pytest.importorskip("s3fs")
    import fsspec

    with slow_bucket.serving(".") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", server.settings)
        yield server


@pytest.mark.parametrize("seed", range(30, 36))
def test_a_bucket_gives_the_same_bits(seed, bucket, small_stretches, monkeypatch):
    random_run(seed)
    local = averaged(inputs(), no_check=True)
    monkeypatch.setattr("emacli.formats.dcp.REQUEST", 1000)  # so the metadata is read ahead, in several requests
    monkeypatch.setattr(ranges, "REQUEST", 3000)
    small_stretches(seed)
    assert_same_bits(averaged(inputs("s3://bucket/"), no_check=True), local)


@pytest.mark.parametrize(
    ("boxes", "writer"), [(by_mesh(8), {}), (by_mesh(4, 2), {}), (by_mesh(8), SAFETENSORS)], ids=["rows", "mesh", "st"]
)
def test_neighbours_share_requests_and_the_optimizer_stays(boxes, writer, bucket, monkeypatch):
    monkeypatch.setattr(file_order, "REMOTE_BYTES", 3 << 20)  # less than one save, as at any real size
    monkeypatch.setattr(file_order, "LOCAL_BYTES", 1 << 20)
    states = [model_of(48, (256, 128)) for _ in range(2)]
    for step, model in enumerate(states, 1):
        moments = {name: {"exp_avg": tensor + 1} for name, tensor in model.items()}
        save_ranks(f"run/step-{step}", {"model": model, "optimizer": {"state": moments}, "step": step}, boxes, **writer)
    bucket.delay = 0.01
    assert_close(averaged("s3://bucket/run"), weighted(states, [0.5, 0.5]))
    stored = sum(path.stat().st_size for path in Path("run").rglob("*.distcp"))
    assert len(bucket.requests) < 0.25 * 2 * 48 * 8 and bucket.bytes_sent < 0.55 * stored
    assert bucket.most_in_flight > 1


def test_a_flipped_bit_in_a_bucket(bucket):
    flip_a_bit(save_ranks("s", model := model_of(4), by_mesh(8)), model)
    assert "'layers.2.weight' fails the zip's CRC" in refusal("s3://bucket/s")


@pytest.mark.parametrize("seed", range(5))
def test_merged_ranges_cover_each_range_once(seed):
    draw = random.Random(seed)
    starts = [draw.randrange(1 << 25) for _ in range(500)]
    wanted = [(start, start + draw.randrange(1 << 17), label) for label, start in enumerate(starts)]
    requests = list(ranges.merged(wanted))
    assert sorted(item for *_, own in requests for item in own) == sorted(wanted) and len(requests) < 200
    for first, last, own in requests:
        assert (first, last) == (own[0][0], max(end for _, end, _ in own)) and last - first <= ranges.REQUEST
