"""Training that resumes from a bundle goes on from the average."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_close, load, python, save, weighted

import emacli


def start():
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
    return model, torch.optim.Adam(model.parameters(), 0.1)


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.eye(4)).sub(3).square().mean().backward()
    optimizer.step()
    return copy.deepcopy(model.state_dict())


def test_a_loop_resumes_with_the_average_and_the_newest_optimizer():
    (model, optimizer), states = start(), []
    for step in (1, 2, 3):
        states.append(train_step(model, optimizer))
        save(f"run/{step}.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
    emacli.average("run", "bundle.pt", bundle=True)
    (resumed, its_optimizer), saved = start(), load("bundle.pt")
    resumed.load_state_dict(saved["model"])
    its_optimizer.load_state_dict(saved["optimizer"])
    model.load_state_dict(weighted(states, [1 / 3] * 3))
    torch.testing.assert_close(train_step(resumed, its_optimizer), train_step(model, optimizer))


RESUMES = """
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
whole = StateDictOptions(full_state_dict=True)
set_model_state_dict(model, torch.load("bundle/pytorch_model_fsdp.bin"), options=whole)
torch.save(get_model_state_dict(model, options=whole), "resumed.pt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="gloo")
def test_fsdp_resumes_from_its_own_copy():
    (model, optimizer), states = start(), []
    for step in (1, 2, 3):
        states.append(train_step(model, optimizer))
        save(f"run/checkpoint-{step}/model.safetensors", states[-1])
        save(f"run/checkpoint-{step}/pytorch_model_fsdp.bin", states[-1])
        Path(f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps({"global_step": step}))
    emacli.average("run", "bundle", bundle=True)
    done = python(RESUMES)
    assert done.returncode == 0, done.stderr
    for path in ("resumed.pt", "bundle/model.safetensors"):
        assert_close(load(path), weighted(states, [1 / 3] * 3))


def test_tensors_that_share_a_storage_are_averaged_whole():
    states = [{"qkv.weight": (whole := torch.randn(6, 4)), "k.weight": whole[2:4]} for _ in range(3)]
    paths = [save(f"run/step_{step}.pt", {"model": state}) for step, state in enumerate(states, 1)]
    emacli.average(paths, "bundle.pt", bundle=True)
    assert_close(load("bundle.pt")["model"], weighted(states, [1 / 3] * 3))
