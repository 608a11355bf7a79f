"""Fills DDP and FSDP2 models from four real ranks: `python live_ranks.py FOLDER`."""

import os
import struct
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, init_device_mesh

import emacli


def net():
    model = nn.Sequential(nn.Embedding(1001, 600), nn.Linear(600, 2), nn.BatchNorm1d(2), nn.Linear(600, 1001))
    model[3].weight = model[0].weight
    return model


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1]) if sys.platform == "linux" else 0


def check(rank, folder):
    os.chdir(folder)
    distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=4)
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    expected = torch.load("expected.pt")

    model = nn.parallel.DistributedDataParallel(net())
    emacli.average("run", model, decay=0.99)
    assert all(tensor.equal(expected[name]) for name, tensor in model.module.state_dict().items())

    for mesh, shards in ((line, 4), (grid, 2)):
        model = fully_shard(net(), mesh=mesh)
        emacli.average("run", model, last=1)  # imports what it needs
        before = bytes_read()
        emacli.average("run", model, decay=0.99)
        assert bytes_read() - before < 1.1 * 3 * os.path.getsize("expected.pt") / shards
        for name, tensor in model.state_dict().items():
            assert (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).equal(expected[name]), name

    with pytest.raises(emacli.EmacliError, match=r"CRC.*half-written"):
        emacli.average("corrupt.pt", model)
    with pytest.raises(emacli.EmacliError, match="no such file"):  # on every rank
        emacli.average("run" if rank % 2 else "absent", model)
    columns = fully_shard(nn.Linear(8, 8, bias=False), mesh=line, shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(emacli.EmacliError, match=r"Shard\(dim=1\)"):
        emacli.average("run", columns)
    with pytest.raises(emacli.EmacliError, match="DTensors"):
        emacli.average(model.state_dict(), {})
    with pytest.raises(emacli.EmacliError, match="FSDP 1"):
        emacli.average("run", FullyShardedDataParallel(net(), device_id=torch.device("cpu")))
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.mkdir("run")
    for step in (100, 200, 300):
        torch.save(state := net().state_dict(), f"run/step_{step}.pt")
    emacli.average("run", "expected.pt", decay=0.99)
    data = bytearray(Path("run/step_300.pt").read_bytes())
    data[data.index(struct.pack("<4f", *state["0.weight"][900, :4]))] ^= 1
    Path("corrupt.pt").write_bytes(data)
    torch.multiprocessing.spawn(check, (sys.argv[1],), nprocs=4)
