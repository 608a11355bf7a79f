"""Readers, with torch and safetensors as the judges."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import distributed_saves
import pytest
import torch
from helpers import (
    assert_close,
    assert_same_bits,
    averaged,
    full,
    level,
    load,
    refusal,
    save,
    series,
    weighted,
    weights,
)

import emacli
from emacli.storage import sources
from emacli.tensors import dtypes

TORCH_DTYPES = [getattr(torch, d.name) for d in dtypes.ALL if hasattr(torch, d.name)]


def repack(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        new.comment = b"x" * 3000
        for name, data in members.items():
            with new.open(name, "w", force_zip64=True) as member:
                member.write(change(name, data))


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_dtype_survives_a_conversion(dtype):
    state = {"t": (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype).view(2, 3)}
    emacli.average(save("a.pt", state), "out.pt")
    assert load("out.pt")["t"].dtype == dtype and load("out.pt")["t"].view(torch.uint8).equal(
        state["t"].view(torch.uint8)
    )
    if dtypes.BY_NAME[str(dtype)[6:]].safetensors:
        emacli.average("a.pt", "b.safetensors")
        emacli.average("b.safetensors", "c.pt")
        assert load("b.safetensors")["t"].shape == load("c.pt")["t"].shape == (2, 3)
    else:
        assert ".pt" in refusal("a.pt")


@pytest.mark.parametrize(
    "style", ["protocol 4", "legacy", "no crc", "zip64", "deflated", "cuda", "pickle", "gzip nemo"]
)
def test_ways_to_save(style, small_chunks, monkeypatch):
    small_chunks(scratch=1 << 17, slab=1 << 16)
    flat = torch.randn(300_000)
    state = {
        "a.w": flat[:200_000].view(400, 500).t(),
        "b.w": flat[250_000:],
        "c.w": torch.randn(99_999),
        "n": torch.tensor(4),
    }
    if style == "cuda":
        monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    torch.serialization.set_crc32_options(style != "no crc")
    torch.save(
        state,
        "a.pt",
        pickle_protocol=4 if style == "protocol 4" else 2,
        _use_new_zipfile_serialization=style != "legacy",
    )
    torch.serialization.set_crc32_options(True)
    if style in ("zip64", "deflated"):
        repack("a.pt", compression=zipfile.ZIP_DEFLATED * (style == "deflated"))
    if style == "pickle":
        Path("a.pt").write_bytes(pickle.dumps(state))
    if style == "gzip nemo":
        os.rename("a.pt", "inner")
        with tarfile.open("a.pt", "w:gz") as archive:
            archive.add("inner", "./model_weights.ckpt")
    assert_same_bits(averaged("a.pt"), state)


def test_big_endian():
    save("a.pt", {"w": torch.tensor([1.5, -2.0]).t()})
    swap = {"byteorder": lambda _: b"big", "0": lambda data: data[3::-1] + data[:3:-1]}
    repack("a.pt", lambda name, data: swap.get(name.rpartition("/")[2], bytes)(data))
    assert averaged("a.pt")["w"].tolist() == torch.load("a.pt")["w"].tolist() == [1.5, -2.0]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nothing_in_a_pickle_runs_or_is_imported():
    save("a.pt", {"model": weights(2), "trap": Trap(), "thing": json.JSONEncoder})
    repack("a.pt", lambda name, data: data.replace(b"json.encoder", b"absent.thing"))
    assert level("a.pt") == 2 and not Path("ran").exists()
    assert emacli.inspect("a.pt").checkpoint.inert_classes == [f"{os.name}.mkdir"]


def test_optimizer_bytes_are_never_read(monkeypatch):
    state = {"optimizer": {"state": {0: {"exp_avg": torch.zeros(1 << 20)}}, "param_groups": []}}
    paths = [save(f"{n}.pt", state | {"model": weights(n)}) for n in (1, 3)]
    counts, read = [], sources._read_at
    monkeypatch.setattr(sources, "_read_at", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    assert level(paths) == 2 and sum(counts) < 20_000


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    subprocess.run([sys.executable, distributed_saves.__file__, folder], check=True, timeout=300)
    return folder


@pytest.mark.parametrize("kind", ["plain", "per-rank-metadata", "zstd", "accelerate", "safetensors", "dtensors"])
def test_distributed_checkpoints(kind, sharded, small_chunks):
    small_chunks(scratch=256, slab=128)
    expected = weighted([distributed_saves.whole(1), distributed_saves.whole(2)], [0.5, 0.5])
    assert_close(averaged(sharded / kind), expected)
    assert_close(averaged([sharded / kind / "step-1", save("step-2.pt", distributed_saves.whole(2))]), expected)


@pytest.mark.parametrize("kind", ["plain", "safetensors", "dtensors"])
def test_a_missing_rank_is_refused(kind, sharded):
    shutil.copytree(sharded / kind / "step-1", "step-1")
    sorted(path for path in Path("step-1").rglob("*") if path.is_file())[-2].unlink()
    assert "missing" in refusal("step-1")


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_with_frozen_tied_and_padded_parameters(stage):
    torch.manual_seed(0)
    trained, frozen, world = {"a.w": torch.randn(5, 2), "b.w": torch.randn(7)}, torch.randn(4), 3

    def share(tensor, rank):
        padded = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % world))
        return padded.chunk(world)[rank].clone()

    for rank in range(world):
        if stage == 2:
            flat = torch.cat([trained["a.w"].flatten(), torch.zeros(2), trained["b.w"]])
            state = {"single_partition_of_fp32_groups": [share(flat, rank)], "param_alignment_paddings": [[2, 0]]}
        else:
            state = {"fp32_flat_groups": [torch.cat([share(tensor, rank) for tensor in trained.values()])]}
        state |= {"zero_stage": stage, "partition_count": world}
        save(f"global_step5/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", {"optimizer_state_dict": state})
        model = {
            "module": dict.fromkeys(("a.w", "b.w", "c.w", "tied.w"), torch.zeros(0)) | {"buffer": full(3)},
            "param_shapes": [{name: tensor.shape for name, tensor in trained.items()}],
            "frozen_param_shapes": {"c.w": frozen.shape},
            "frozen_param_fragments": {"c.w": frozen if stage == 2 else share(frozen, rank)},
            "shared_params": {"tied.w": "a.w"},
        }
        save("global_step5/" + f"zero_pp_rank_{rank}_" * (stage == 3) + "mp_rank_00_model_states.pt", model)
    assert_same_bits(averaged("global_step5"), trained | {"c.w": frozen, "tied.w": trained["a.w"], "buffer": full(3)})
    assert "folder" in refusal(next(Path("global_step5").glob("*model_states.pt")), "x.pt")
    Path("global_step5/zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    assert "saved by 3 ranks" in refusal("global_step5", "x.pt")


def shards(folder, value, suffix="bin"):
    stem = "pytorch_model" if suffix == "bin" else "model"
    files = {name: f"{stem}-{n:05}-of-00002.{suffix}" for n, name in enumerate(weights(0), 1)}
    for name, file in files.items():
        save(f"{folder}/{file}", {name: weights(value)[name]})
    index = Path(f"{folder}/{stem}.{suffix}.index.json")
    index.write_text(json.dumps({"weight_map": files}))
    return index


def test_shards():
    index = shards("run/checkpoint-1", 1)
    shards("run/checkpoint-2", 3, "safetensors")
    assert level("run") == 2 and level(index) == 1
    assert "one shard" in refusal("run/checkpoint-1/pytorch_model-00001-of-00002.bin", "x.pt")
    Path("run/checkpoint-1/pytorch_model-00002-of-00002.bin").unlink()
    assert "missing: pytorch_model-00002-of-00002.bin" in refusal("run", "x.pt")


@pytest.mark.parametrize("target", ["../outside.bin", "{}/outside.bin", "..\\outside.bin"])
def test_an_index_cannot_leave_its_folder(target):
    save("outside.bin", weights(1))
    shards("model", 1).write_text(json.dumps({"weight_map": {"layer.bias": target.format(Path.cwd())}}))
    assert "outside the folder" in refusal("model")


@pytest.mark.parametrize(
    ("files", "given", "named"),
    [
        (["it/mp_rank_00/model_optim_rng.pt", "it/mp_rank_01/model_optim_rng.pt"], "it", "tensor-parallel"),
        (
            ["it/mp_rank_00/model_optim_rng.pt", "it/mp_rank_01/a.pt"],
            "it/mp_rank_00/model_optim_rng.pt",
            "tensor-parallel",
        ),
        (["consolidated.00.pth", "consolidated.01.pth"], "consolidated.00.pth", "tensor-parallel"),
        (["s1/mp_rank_00_model_states.pt", "s1/mp_rank_01_model_states.pt"], ".", "tensor-parallel"),
    ],
)
def test_unsupported_folders_are_refused_by_name(files, given, named):
    for file in files:
        save(file, weights(1))
    assert named in refusal(given)


def test_speechbrain_records_its_step_as_text():
    for name, step in (("CKPT+b", 10), ("CKPT+a", 20)):
        save(f"save/{name}/model.ckpt", weights(step))
        Path(f"save/{name}/CKPT.yaml").write_text("unixtime: 1.5\nWER: 3.5\n")
        Path(f"save/{name}/brain.ckpt").write_text(f"avg_train_loss: 0.5\noptimizer_step: {step}\nstep: 0\n")
        Path(f"save/{name}/dataloader-TRAIN.ckpt").write_text("7")
    assert level("save", last=1) == 20 and emacli.inspect("save/CKPT+a").checkpoint.metrics["WER"] == 3.5


def test_portable_reads_and_writes(monkeypatch):
    for call in ("preadv", "pwrite", "posix_fadvise", "sched_getaffinity"):
        monkeypatch.delattr(os, call, raising=False)
    assert level(series([1, 3]), output="out.pt") == 2
