"""Saves a sharded model from real ranks: `python distributed_saves.py FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh


def whole(step):
    torch.manual_seed(step)
    return {
        "a.rows": torch.randn(7, 5),
        "a.columns": torch.randn(6, 9),
        "a.both": torch.randn(5, 3, 7),
        "a.conv": torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "a.one": torch.randn(1),
        "a.replicated": torch.randn(3),
    }


def save_all(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=4)
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    for step in (1, 2):
        cuts = [[Shard(0)], [Shard(1)], [Shard(0), Shard(2)], [Shard(0)], [Shard(0)], [Replicate()]]
        if step == 2:  # resumed on another mesh
            cuts = [[Shard(0), Shard(0)], [Replicate(), Shard(0)], [Shard(1)], [Shard(1)], [Replicate()], [Shard(0)]]
        model = {
            name: distribute_tensor(tensor, grid if len(cut) == 2 else line, cut, src_data_rank=None)
            for (name, tensor), cut in zip(whole(step).items(), cuts, strict=True)
        }
        state, name = {"model": model, "step": step}, f"step-{step}"
        dcp.save(state, checkpoint_id=folder / "plain" / name)
        dcp.save(state, checkpoint_id=folder / "per-rank-metadata" / name, use_collectives=False)
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "zstd" / name, _extensions=[ZStandard()]))
        dcp.save({"model": model}, checkpoint_id=folder / "accelerate" / name / "pytorch_model_fsdp_0")
        dense = {key: tensor.contiguous() for key, tensor in model.items()}
        dcp.save(
            dense, storage_writer=dcp.HuggingFaceStorageWriter(folder / "safetensors" / name, save_distributed=True)
        )
        (folder / "dtensors" / name).mkdir(parents=True, exist_ok=True)
        (folder / "dtensors" / name / "metadata.pkl").touch()
        torch.save(model, folder / "dtensors" / name / f"model_{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(save_all, (Path(sys.argv[1]),), nprocs=4)
