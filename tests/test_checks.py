"""The checks on the values: they catch gross contradictions, and never trouble a real run."""

import copy
from functools import cache

import pytest
import torch
from helpers import averaged, planned, refusal, save, series
from torch import nn
from torch.optim import lr_scheduler

import emacli

SCHEDULES = {
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1),
    "drops": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [120, 180], 0.03),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 60),
    "cycles": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-4, 0.1, 20, cycle_momentum=False),
    "late start": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1e-3, 120),
}


@cache
def trained(schedule="constant", seed=0, rate=0.01, weight_decay=0.01):
    """A small network's raw weights and EMA, by step."""
    torch.manual_seed(seed)
    teacher, net = (nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8)) for _ in range(2))
    optimizer = torch.optim.AdamW(net.parameters(), rate, weight_decay=weight_decay)
    scheduler, ema, saves = SCHEDULES[schedule](optimizer), copy.deepcopy(net.state_dict()), {}
    for step in range(1, 241):
        inputs = torch.randn(16, 16)
        optimizer.zero_grad()
        nn.functional.mse_loss(net(inputs), teacher(inputs).detach() + 0.3 * torch.randn(16, 8)).backward()
        optimizer.step()
        scheduler.step()
        for name, tensor in net.state_dict().items():
            ema[name].lerp_(tensor, 0.03)
        if step % 20 == 0:
            saves[step] = copy.deepcopy({"model": net.state_dict(), "ema": ema})
    return saves


def write_run(saves, steps=None, swapped=False):
    return [
        save(f"run/step_{step}.pt", {"model": state["ema"], "ema": state["model"]} if swapped else state)
        for step, state in saves.items()
        if steps is None or step in steps
    ]


@pytest.mark.parametrize("schedule", ["constant", "drops", "restarts", "cycles"])
@pytest.mark.parametrize("steps", [None, (20, 40, 240), (60, 120, 180, 240), (20, 200, 220, 240)], ids=str)
@pytest.mark.parametrize(("rate", "weight_decay"), [(0.01, 0.01), (0.1, 0.5)])
def test_a_real_run_raises_no_alarm(schedule, steps, rate, weight_decay):
    paths = write_run(trained(schedule, 0, rate, weight_decay), steps)
    for source in ("raw", "ema"):
        report = planned("run", source=source)
        assert len(report.inputs) == len(paths) and not report.warnings


@pytest.mark.parametrize("rate", [0.01, 0.1])
def test_a_learning_rate_that_jumps_raises_no_alarm(rate):
    paths = write_run(trained("late start", 0, rate, 0.5))
    assert len(planned("run").inputs) == len(paths)


def test_the_checks_leave_their_evidence():
    write_run(trained())
    evidence = " ".join(own.evidence for own in emacli.inspect("run", explain=True).decisions)
    assert "follows from the one before" in evidence and "its values lag" in evidence


def test_swapped_sets(cli):
    write_run(trained(), swapped=True)
    assert "runs ahead" in refusal("run", source="ema", last=1)
    assert "runs ahead" in refusal("run", "ema/{}.pt", command=emacli.extract_ema)
    assert "--source .model" in cli("average", "run", "-o", "out.pt").err
    assert averaged("run", source=".model", last=1)["0.weight"].equal(trained()[240]["ema"]["0.weight"])
    assert cli("average", "run", "--no-check", "-o", "out.pt").code == 0


def test_two_runs_under_one_naming():
    write_run(trained(), (120, 160, 200))
    paths = write_run(trained(seed=1), (140, 180, 220))
    assert "two runs under one naming" in refusal("run")
    assert len(planned("run", no_check=True).inputs) == 6 and len(planned(paths, decay=0.99).inputs) == 3


def test_two_fine_tunes_of_one_base_under_one_naming():
    base, drifts = torch.randn(32, 32), 0.1 * torch.randn(2, 32, 32)
    for n in range(1, 7):
        save(f"run/step_{n}00.pt", {"a.weight": base + drifts[n % 2] + 0.001 * torch.randn(32, 32)})
    assert "two runs under one naming" in refusal("run")


def test_one_spike_is_not_a_second_run():
    base = torch.randn(32, 32)
    for n in range(1, 7):
        save(f"run/step_{n}00.pt", {"a.weight": base + (0.3 if n == 4 else 0.001) * torch.randn(32, 32)})
    assert len(planned("run").inputs) == 6


@pytest.mark.parametrize("step", [240, 1000])
def test_a_stranger_with_the_highest_number(step):
    paths = [*write_run(trained(), (160, 180, 200, 220)), save(f"run/step_{step}.pt", trained(seed=1)[240])]
    message = refusal("run", last=2)
    assert message.startswith(paths[-1]) and "unrelated" in message
    assert len(planned("run", to_step=220).inputs) == 4


def test_a_mean_of_named_files_is_a_soup():
    paths = write_run(trained(), (180, 200, 220)) + write_run(trained(seed=1), (240,))
    assert len(planned(paths).inputs) == 4
    assert "unrelated" in refusal(paths, decay=0.99)


def test_too_few_values_are_no_evidence():
    series([1, 90, 1, 90, 1])
    assert len(planned("run").inputs) == 5
    pair = torch.randn(2, 4, 4)
    for n in range(1, 6):
        save(f"small/step_{n}00.pt", {"a.weight": pair[n % 2] + n / 1000})
    assert len(planned("small").inputs) == 5


@pytest.mark.parametrize(("step", "words"), [(250, "under one naming"), (5000, "unrelated")])
def test_one_stranger_among_saves_that_barely_move(step, words):
    base = torch.randn(8, 16, 16)
    for at in (100, 200, 300, 400, step):
        layers = torch.randn(8, 16, 16) if at == step else base + 0.001 * torch.randn(8, 16, 16)
        save(f"run/step_{at}.pt", {f"{n}.weight": layer for n, layer in enumerate(layers)})
    assert words in refusal("run")
