"""A model whose weights follow a seeded random walk, and the float64 averages of that walk."""

import torch
from torch import nn

import emacli

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.frozen = nn.Linear(40, 6), nn.BatchNorm1d(6), nn.Embedding(300, 40)
        self.frozen.requires_grad_(False)
        self.head = nn.Linear(40, 6, bias=False)
        self.head.weight = self.layer.weight
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))


def walk(steps, seed=0, size=0.01, offset=0.0):
    """The state after each step, from step 1."""
    generator = torch.Generator().manual_seed(seed)

    def drifting(*shape):
        return (torch.randn(steps, *shape, generator=generator, dtype=torch.float64).cumsum(0) * size).float()

    return {
        "layer.weight": drifting(6, 40) + offset,
        "layer.bias": drifting(6) + offset,
        "norm.running_var": drifting(6).mul(3).exp(),
        "norm.num_batches_tracked": torch.arange(1, steps + 1),
    }


def play(model, states, steps, recorder=None):
    tensors = model.state_dict()
    for step in steps:
        for name, values in states.items():
            tensors[name].copy_(values[step - 1])
        if recorder:
            recorder.update(step)


def record(states, steps=None, folder="snapshots", save_every=200, model=None, **options):
    torch.manual_seed(0)
    model = model or Net().to(DEVICE)
    with emacli.Recorder(model, folder, save_every, **options) as recorder:
        play(model, states, steps or range(1, len(states["layer.bias"]) + 1), recorder)
    assert not recorder.problems
    return model


def online(values, decay):
    average = values[0].double()
    for step, value in enumerate(values.double(), 1):
        average = value + decay(step) * (average - value)
    return average


def power(gamma):
    return lambda step: (1 - 1 / step) ** (gamma + 1)


def error(found, values, decay):
    """Where the newest weights score 1."""
    wanted = online(values, decay)
    return ((found.cpu() - wanted).norm() / (values[-1] - wanted).norm()).item()
