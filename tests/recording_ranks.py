"""Records DDP and FSDP2 models on four real ranks, and resumes with other shards. Works in the current folder."""

import os
from pathlib import Path

import torch
from recording import error, power
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import emacli


def net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 4), nn.Linear(4, 8), nn.Linear(8, 11), nn.Linear(11, 2))
    model[3].weight = model[0].weight
    model[4].requires_grad_(False)
    model.register_parameter("drift", nn.Parameter(torch.zeros(6), requires_grad=False))
    model.register_buffer("count", torch.tensor(0))
    return model


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {name: (own.full_tensor() if hasattr(own, "full_tensor") else own).clone() for name, own in state.items()}


def placed_like(own, tensor):
    return distribute_tensor(tensor, own.device_mesh, own.placements) if hasattr(own, "placements") else tensor


def load(model, state):
    for name, own in model.state_dict().items():
        own.copy_(placed_like(own, state[name]))


def train(model, folder, steps, history):
    """Only some values of `drift` move, so some ranks' shards never do; one of them moves past float16."""
    optimizer, inner = torch.optim.SGD(model.parameters(), 0.05, foreach=False), getattr(model, "module", model)
    del history[steps[0] - 1 :]
    with emacli.Recorder(model, folder, 8) as recorder:
        for step in steps:
            optimizer.zero_grad()
            model(torch.randint(11, (5,))).tanh().sub(0.5).square().mean().backward()
            optimizer.step()
            inner.drift.add_(placed_like(inner.drift, torch.tensor([100, 0, 0, 0, 0, 0.01])))
            inner.count += 1
            history.append(whole(model))
            recorder.update(step)
    assert not recorder.problems
    distributed.barrier()
    return recorder


def check(folder, history):
    bound = 3 * emacli.average(folder, found := {}, gamma=2).outputs[0].fit_error
    assert found.keys() == history[-1].keys() and found["count"] == len(history)
    assert found["4.weight"].equal(history[0]["4.weight"])
    for name in ("0.weight", "1.weight", "drift", "2.weight", "3.weight", "3.bias"):
        assert error(found[name], torch.stack([state[name] for state in history]), power(2)) < bound < 0.1, name
    distributed.barrier()
    return found


def run(rank):
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=4)
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    train(nn.parallel.DistributedDataParallel(net()), "ddp", range(1, 25), history := [])
    assert len(os.listdir("ddp")) == 5
    check("ddp", history)

    train(fully_shard(net(), mesh=line), "fsdp", range(1, 21), history := [])
    check("fsdp", history)
    hybrid = fully_shard(net(), mesh=grid)
    load(hybrid, history[15])
    train(hybrid, "fsdp", range(17, 25), history)
    styles = {"1": ColwiseParallel(), "2": RowwiseParallel()}
    split = fully_shard(parallelize_module(net(), grid["inner"], styles), mesh=grid["outer"])
    load(split, history[-1])
    train(split, "fsdp", range(25, 33), history)
    check("fsdp", history)
    load(alone := net(), history[-1])
    train(nn.parallel.DistributedDataParallel(alone), "fsdp", range(33, 41), history)
    load(model := fully_shard(net(), mesh=line), history[-1])
    recorder = train(model, "fsdp", range(41, 45), history)
    expected = check("fsdp", history)
    assert len(list(Path("fsdp").glob("*.tail.*"))) == 4

    with recorder.averaged(gamma=2), torch.no_grad():
        assert all(tensor.equal(expected[name]) for name, tensor in whole(model).items())
        model(torch.arange(5))
    assert all(tensor.equal(history[-1][name]) for name, tensor in whole(model).items())
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(run, nprocs=4)
    Path("fsdp/step-000000044.interval.2-of-4.safetensors").unlink()
    report = emacli.average("fsdp", {}, gamma=2)
    assert report.inputs[-1].step == 40 and "only 3 of its 4 ranks" in report.warnings[0]
    Path("fsdp/step-000000001.base.2-of-4.safetensors").unlink()
