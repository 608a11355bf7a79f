"""Stored averages: recorded, stated and measured profiles, against step-by-step float64 recurrences."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import averaged, planned, refusal, run_offered, save, weights

import emacli
from emacli.profiles.schedules import Schedule, gamma_for, stored_schedule, warmup_of
from emacli.profiles.solve import Problem

STEPS, GAP = 3000, 250
SAVES = range(GAP, STEPS + 1, GAP)
RANDOM = np.random.default_rng(0)
KICKS = 0.004 * RANDOM.normal(size=(STEPS + 1, 1024))
WALK = RANDOM.normal(size=1024) + KICKS.cumsum(0)  # row `t` is the weights after step `t`


def online(decay, walk=WALK):
    average, saved = walk[0], {}
    for t in range(1, STEPS + 1):
        average = decay(t) * average + (1 - decay(t)) * walk[t]
        if t in SAVES:
            saved[t] = average
    return saved


def state(values, prefix=""):
    return {f"{prefix}layer.weight": torch.tensor(values, dtype=torch.float32).reshape(32, 32)}


def own_trainer(decay, walk=WALK, name="run/step_{}.pt"):
    for t, average in online(decay, walk).items():
        save(name.format(t if "step" in name else t // GAP), {"model": state(walk[t]), "ema": state(average)})


def error(true=None, **options):
    """On a scale where the final weights score 1. The default target is a debiased decay of 0.999."""
    if true is None:
        shares = 0.999 ** np.arange(STEPS)[::-1]
        true, options = shares / shares.sum() @ WALK[1:], options | {"decay": 0.999}
    found = averaged("run", **options)["layer.weight"].flatten().numpy()
    return np.linalg.norm(found - true) / np.linalg.norm(WALK[-1] - true)


def counting(t, after=1):
    return (1 + t - after) / (10 + t - after) if t > after else 0


def power(t, after=1, gamma=1, exponent=2 / 3):
    return 1 - (1 + max(t - after, 0) / gamma) ** -exponent


@pytest.mark.parametrize("stated", ["auto", 0.9999])
@pytest.mark.parametrize(
    ("settings", "decay"),
    [
        ({}, counting),
        ({"update_after_step": 400}, lambda t: counting(t, 401)),
        ({"use_ema_warmup": True, "power": 0.75, "inv_gamma": 2.0}, lambda t: power(t, 1, 2, 0.75)),
        ({"min_decay": 0.997}, lambda t: max(counting(t), 0.997) * (t > 1)),
    ],
)
def test_diffusers_records_its_whole_schedule(settings, decay, stated):
    for t, average in online(decay).items():
        config = {"decay": 0.9999, "optimization_step": t, "use_ema_warmup": False, **settings}
        for part, values, own in (("unet", WALK[t], {}), ("unet_ema", average, config)):
            save(f"run/checkpoint-{t}/{part}/diffusion_pytorch_model.safetensors", state(values))
            Path(f"run/checkpoint-{t}/{part}/config.json").write_text(json.dumps(own))
        save(f"run/checkpoint-{t}/optimizer.bin", {"state": {}})
    assert error(stored_decay=stated, no_check=True) == error(stored_decay=stated) < 0.03


LAYOUTS = {
    "diffusers' list": (
        counting,
        lambda t, ema: {
            "ema": {"decay": 0.9999, "optimization_step": t, "use_ema_warmup": False, "shadow_params": [*ema.values()]}
        },
    ),
    "torch-ema": (
        lambda t: counting(t, 0),
        lambda t, ema: {"ema": {"decay": 0.9999, "num_updates": t, "shadow_params": [*ema.values()]}},
    ),
    "a class with those keys and no ramp": (
        lambda t: 0.9999,
        lambda t, ema: {"ema": {"decay": 0.9999, "num_updates": t, "shadow": ema}},
    ),
    "ema-pytorch": (
        lambda t: power(t, 101) if t % 10 == 1 else 1,
        lambda t, ema: {
            "ema": {"initted": torch.tensor(True), "step": torch.tensor(t)}
            | {f"ema_model.{name}": tensor for name, tensor in ema.items()}
        },
    ),
    "timm": (
        power,
        lambda t, ema: {
            "arch": "net",
            "version": 2,
            "args": argparse.Namespace(model_ema_decay=0.9999, model_ema_warmup=True),
            "state_dict_ema": ema,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_known_class_brings_its_ramp(layout):
    decay, contents = LAYOUTS[layout]
    for t, average in online(decay).items():
        save(f"run/step_{t}.pt", {"state_dict": state(WALK[t]), **contents(t, state(average))})
    assert error(stored_decay=0.9999) < 0.04 and error(stored_decay="auto") < 0.04


@pytest.mark.parametrize(
    ("decay", "stated", "remedy"),
    [
        (lambda t: 0.998, 0.9999, "--stored-decay 0.998)"),
        (lambda t: 0.9995, 0.999, "--stored-decay 0.9995)"),
        (lambda t: power(t, exponent=0.75), 0.9999, "--stored-warmup timm:power=0.75"),
        (lambda t: 1 if t % 10 else 0.99, 0.99, "--stored-every 10"),
    ],
)
def test_a_contradiction_names_what_fits(decay, stated, remedy):
    own_trainer(decay)
    assert remedy in refusal("run", stored_decay=stated, decay=0.999)
    planned("run", stored_decay=stated, decay=0.999, no_check=True)
    planned("run", stored_decay=stated, decay=0.999, solver="paper")


def test_a_clock_of_epochs_is_named_as_the_cause():
    own_trainer(lambda t: 0.998, name="run/epoch_{}.pt")
    assert "--steps-per-epoch" in refusal("run", stored_decay=0.998, decay=0.999)
    assert error(stored_decay=0.998, steps_per_epoch=GAP) < 0.03


def test_weights_that_only_jitter_raise_no_false_alarm():
    """Then the old average predicts the new one far better than its decay says."""
    for decay in (0.98, 0.995, 0.999):
        own_trainer(lambda t, d=decay: d, WALK[0] + KICKS)
        planned("run", stored_decay=decay, decay=0.999)


@pytest.mark.parametrize(
    ("decay", "within"),
    [
        (lambda t: 0.9985, 0.02),
        (counting, 0.03),
        (lambda t: (1 - 1 / t) ** 4, 0.03),
        (lambda t: 0.996 if t <= 1500 else 0.9995, 0.04),
    ],
)
def test_an_unrecorded_schedule_is_measured(decay, within):
    own_trainer(decay)
    assert error(stored_decay="auto") < min(within, error() / 3)
    assert error(stored_decay="auto", no_check=True) == error(stored_decay="auto")


def test_a_short_average_is_measured_with_a_warning_and_does_no_harm():
    own_trainer(lambda t: 0.9)
    assert "roughly" in planned("run", stored_decay="auto", decay=0.999).warnings[0]
    assert error(stored_decay="auto") < error()


def test_side_files_and_two_averages_are_each_measured():
    for t, average in online(lambda t: 0.998).items():
        save(f"run/model_{t}.pt", state(WALK[t]))
        save(f"run/model_{t}_ema.pt", state(average))
    assert error(stored_decay="auto") < 0.02
    short, long = online(lambda t: 0.997), online(lambda t: 0.9995)
    for t in SAVES:
        save(f"two/step_{t}.pt", {"model": state(WALK[t]), "ema": state(short[t]), "ema2": state(long[t])})
    assert [own.decay for own in emacli.inspect("two").series.averages] == [0.997, 0.9995]
    assert "contradict" in refusal("two", stored_decay=[0.9995, 0.997], decay=0.999)


def test_auto_refuses_what_it_cannot_measure():
    for t in (100, 200, 300):
        save(f"few/step_{t}.pt", {"model": weights(t), "ema": weights(t / 2)})
    assert "cannot be measured" in refusal("few", stored_decay="auto", decay=0.99)
    assert emacli.inspect("few").series.averages[0].profile is None
    own_trainer(lambda t: 1)
    assert "no EMA" in refusal("run", stored_decay="auto", decay=0.999)


@pytest.mark.parametrize(("every", "within"), [(1, 0.01), (10, 0.06), (100, 0.4)])
def test_post_hoc_ema_and_its_update_every(every, within):
    for index, width in enumerate((0.05, 0.28)):
        exponent = gamma_for(width) + 1
        saved = online(lambda t, e=exponent: 1 if (t - 1) % every else (1 - 1 / (t + 1)) ** e * (t > 1))
        for t, average in saved.items():
            save(f"run/{index}.{t}.pt", {"initted": torch.tensor(True), **state(average, "ema_model.")})
    exponent = gamma_for(0.15) + 1
    true, options = online(lambda t: (1 - 1 / t) ** exponent)[STEPS], {"stored_sigma_rel": "0.05,0.28"}
    assert error(true, sigma_rel=0.15, stored_every=every, **options) < within
    if every == 100:
        assert "cannot be measured" in refusal("run", sigma_rel=0.15, stored_decay="auto")
    else:
        assert error(true, sigma_rel=0.15, stored_decay="auto") < 0.25
    if every == 10:
        assert "--stored-every 10)" in refusal("run", sigma_rel=0.15, **options)
    else:
        assert error(true, sigma_rel=0.15, **options) < within


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        (Schedule(rate=0.1, every=7, debiased=False), lambda t: 1 if t % 7 else np.exp(-0.1)),
        (Schedule(gamma=2, every=5, phase=1, debiased=False), lambda t: (1 - 1 / t) ** 3 if t % 5 == 1 else 1),
        (
            stored_schedule(Schedule(rate=1e-4, debiased=False), warmup_of("ema-pytorch")),
            lambda t: power(t, 101) if t % 10 == 1 else 1,
        ),
        (
            stored_schedule(Schedule(rate=1e-4, debiased=False), warmup_of("diffusers"), 4),
            lambda t: 1 if t % 4 else counting(t // 4),
        ),
    ],
)
def test_rare_updates_have_the_recurrences_own_curve(schedule, decay):
    expected = [np.prod([decay(step) for step in range(t + 1, 204)]) for t in range(204)]
    assert Problem([203], [schedule]).achieved(np.ones(1), np.arange(204.0)) == pytest.approx(expected, abs=1e-9)


def test_coefficients_do_not_amplify_16_bit_rounding_beyond_their_use():
    for t, average in online(lambda t: 0.9999).items():
        sets = {"model": state(WALK[t]), "ema": state(average)}
        save(f"run/step_{t}.pt", {key: {n: w.bfloat16() for n, w in own.items()} for key, own in sets.items()})
    assert error(stored_decay=0.9999, dtype="float32") < 1.05 * error(dtype="float32")


def test_inspect_and_average_point_to_the_stored_ema():
    own_trainer(lambda t: 0.998)
    result = emacli.inspect("run")
    (found,) = result.series.averages
    assert (found.set, found.origin, found.decay) == ("ema", "measured", 0.998)
    assert any(own.question == "profile of ema" and own.answer == "decay 0.998" for own in result.decisions)
    assert re.search("decay 0.998.*--stored-decay auto", planned("run", decay=0.999).notes[-1])
    assert not planned("run").notes and not planned("run", decay=0.999, source="raw").notes


def test_stored_every_needs_a_stored_profile():
    assert "--stored-decay" in refusal("run", decay=0.999, stored_every=10)
    assert "whole numbers" in refusal("run", decay=0.999, stored_decay=0.99, stored_every=0)


def test_a_contradicted_decay_is_answered_with_the_one_that_fits(cli):
    own_trainer(lambda t: 0.995)
    fitting, unchecked = run_offered(cli("average", "run", "--stored-decay", "0.999", "--decay", "0.999", "-o", "a.pt"))
    assert "--stored-decay 0.995 " in fitting and "--no-check" in unchecked
    with pytest.raises(emacli.EmacliError, match=r"\(stored_decay=0\.995\)"):
        emacli.average("run", "a.pt", stored_decay=0.999, decay=0.999)
