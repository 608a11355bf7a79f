"""Steps that a save does not state: its optimizer's, its EMA's, and Lightning's batches."""

from pathlib import Path

import pytest
import torch
from helpers import planned, python, save, save_dcp, weights

import emacli


def adam(*counts, kind=lambda count: torch.tensor(float(count))):
    state = {at: {"step": kind(count), "exp_avg": torch.zeros(2)} for at, count in enumerate(counts)}
    return {"state": state, "param_groups": [{"params": list(state)}]}


def step(path):
    return emacli.inspect(path).checkpoint.step


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"optimizer": adam(500)}, 500),
        ({"optimizer": adam(500, kind=int)}, 500),
        ({"anything": {"deep": [{"down": adam(500)}]}}, 500),
        ({"opt_g": adam(100), "opt_d": adam(500)}, 500),
        ({"optimizer": adam(*[20] * 300, 500)}, 500),
        ({"optimizer": adam(500, *[20] * 300)}, 500),
        ({"optimizer": {"state": {}, "param_groups": [{"step": 500}]}}, 500),
        ({"optimizer": adam(500), "global_step": 2000}, 2000),
        ({"optimizer": adam(256, kind=lambda count: torch.tensor(count).bfloat16())}, None),
        ({"optimizer": {"state": {0: {"momentum_buffer": torch.zeros(2)}}, "param_groups": [{}]}}, None),
        ({"optimizer": {"state": None, "param_groups": 3}}, None),
        ({"ema": {"decay": 0.9, "num_updates": 500, "shadow_params": [*weights(2).values()]}}, 500),
    ],
)
def test_the_step_of_a_save_that_records_an_epoch(entries, expected):
    assert step(save("a.pt", {"model": weights(1), "epoch": 4, **entries})) == expected


def test_a_real_optimizer_with_a_layer_that_started_late():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20))).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    for at in range(6):
        (model if at > 3 else model[7]).requires_grad_(True)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert step(save("a.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})) == 6
    assert step(save("b.pt", {"model": model.state_dict(), "optimizer": optimizer})) == 6


def test_an_optimizer_in_a_file_of_the_save():
    for n in (1, 2):
        save(f"run/epoch_{n}/model.safetensors", weights(n))
        save(f"run/epoch_{n}/optimizer.bin", adam(300 * n))
    assert [input.step for input in planned("run", decay=0.99).inputs] == [300, 600]
    Path("run/epoch_2/optimizer.bin").write_bytes(b"PK\3\4 cut short")
    assert step("run/epoch_2") is None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_optimizer_in_a_distributed_checkpoint():
    optimizer = adam(500)
    optimizer["state"] = {"layer.bias": optimizer["state"][0]}
    assert step(save_dcp("epoch_1", {"model": weights(1), "optim": optimizer})) == 500


def test_reading_the_count_loads_no_numpy():
    save("a.pt", {"model": weights(1), "optimizer": adam(500)})
    code = "import sys, emacli; print(emacli.inspect('a.pt').checkpoint.step, 'numpy' in sys.modules)"
    assert python(code).stdout.split() == ["500", "False"]


def lightning(global_step, optimizers, stepped, begun, version="2.6.0"):
    loop = {"epoch_loop.state_dict": {"_batches_that_stepped": stepped} if stepped else {}}
    loop["epoch_loop.batch_progress"] = {"total": {"ready": begun}}
    state = {"global_step": global_step, "pytorch-lightning_version": version, "loops": {"fit_loop": loop}}
    return state | {"state_dict": weights(1)} | ({"optimizer_states": [adam(1)] * optimizers} if optimizers else {})


@pytest.mark.parametrize(
    "state",
    [
        pytest.param(lightning(40, 1, 39, 40), id="one optimizer, saved within a batch"),
        pytest.param(lightning(40, 0, 39, 160), id="accumulating, weights only"),
        pytest.param(lightning(40, 1, 160, 160), id="accumulating by hand"),
        pytest.param(lightning(80, 2, 40, 40), id="a GAN at the end of an epoch"),
        pytest.param(lightning(80, 2, 39, 40), id="a GAN after validation"),
        pytest.param(lightning(80, 0, 39, 40), id="a GAN, weights only"),
        pytest.param(lightning(48, 2, 39, 40), id="a generator that steps in every fifth batch"),
        pytest.param(lightning(80, 2, 39, 160, "1.9.5"), id="two optimizers that accumulate"),
        pytest.param(lightning(80, 2, None, 40, "1.6.2"), id="before the counter was saved"),
        pytest.param(lightning(40, 2, None, 40, "1.4.2"), id="when global_step counted batches"),
    ],
)
def test_lightning_counts_batches_that_stepped(state):
    assert step(save("a.ckpt", state)) == 40


@pytest.mark.parametrize(("latest", "expected"), [(80, 40), (60, 30)])
def test_lightnings_average_is_on_the_same_clock(latest, expected):
    callback = {"callbacks": {"WeightAveraging": {"latest_update_step": latest}}, "current_model_state": weights(2)}
    path = save("a.ckpt", lightning(80, 2, 40, 40) | callback | {"averaging_state": {"n_averaged": torch.tensor(9)}})
    assert planned(path, source="ema").inputs[0].step == expected
