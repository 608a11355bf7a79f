"""Coefficients, against published values and step-by-step float64 recurrences."""

import math
import random
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import assert_close, averaged, full, level, planned, refusal, save, series, weights

import emacli
from emacli.profiles.samples import Samples
from emacli.profiles.schedules import Schedule, gamma_for
from emacli.profiles.solve import Problem

FOUR = [1000, 2000, 3000, 4000]


def shares(steps, **options):
    return planned(series(range(len(steps)), steps=steps), **options).outputs[0].coefficients


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (FOUR, {"decay": 0.999}, [0.068373, 0.149595, 0.406846, 0.375186]),
        (FOUR, {"decay": 0.999, "no_debias": True}, [0.085402, 0.146861, 0.399409, 0.368328]),
        (FOUR, {"sigma_rel": 0.1}, [0.000909, 0.032347, 0.379644, 0.587100]),
        (FOUR, {"decay": 0.9, "per": "checkpoint"}, [0.211980, 0.235534, 0.261704, 0.290782]),
        ([90000, 90500, 92000], {"decay": 0.999}, [0.101706, 0.372713, 0.525582]),
        (FOUR, {"profile": "wsm-sqrt"}, [0.5, 0.207107, 0.158919, 0.133975]),
        (FOUR, {"profile": "wsm-cosine"}, [0.146447, 0.353553, 0.353553, 0.146447]),
        (FOUR, {"profile": "linear"}, [0.1, 0.2, 0.3, 0.4]),
        (FOUR, {"decay": 0.999, "solver": "paper"}, [0.049712, 0.085488, 0.232495, 0.632305]),
    ],
)
def test_known_coefficients(steps, options, expected):
    assert shares(steps, **options) == pytest.approx(expected, abs=1e-6)


def test_known_gammas():
    assert [gamma_for(0.1), gamma_for(0.05)] == pytest.approx([6.937204, 16.972199], abs=1e-6)


DECAYS = [
    ({"decay": 0.9}, lambda t: 0.9),
    ({"half_life": 7}, lambda t: 0.5 ** (1 / 7)),
    ({"gamma": 3}, lambda t: (1 - 1 / t) ** 4),
    ({"gamma": 1, "max_decay": 0.9}, lambda t: min(0.9, (1 - 1 / t) ** 2)),
    ({"half_life": 5, "rampup": 0.2}, lambda t: 0.5 ** (1 / min(5, 0.2 * t))),
    ({"decay": 0.8, "warmup": "latent-diffusion"}, lambda t: min(0.8, (1 + t) / (10 + t))),
    ({"decay": 0.8, "warmup": "diffusers"}, lambda t: min(0.8, t / (9 + t)) * (t > 1)),
    ({"decay": 0.9, "warmup": "timm"}, lambda t: min(0.9, 1 - t ** (-2 / 3))),
    ({"decay": 0.9, "warmup": "timm:power=0.75,after=4"}, lambda t: min(0.9, 1 - (1 + max(t - 4, 0)) ** -0.75)),
    ({"decay": 0.9, "warmup": "mmengine:gamma=3"}, lambda t: 1 - max(0.1, 3 / (3 + t - 1))),
    ({"decay": 0.99, "warmup": "ultralytics:tau=10"}, lambda t: 0.99 * (1 - math.exp(-t / 10))),
]


@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.parametrize(("options", "decay"), DECAYS)
def test_a_checkpoint_at_every_step_gives_the_online_recurrence(options, decay, debias):
    walk = torch.randn(40, 50, generator=torch.Generator().manual_seed(1)).cumsum(0)
    paths = [save(f"step_{t}.safetensors", {"w": w.clone()}) for t, w in enumerate(walk, 1)]
    ema, total = (torch.zeros(50).double(), 0.0) if debias else (walk[0].double(), 1.0)
    for t, w in enumerate(walk.double(), 1):
        ema, total = decay(t) * ema + (1 - decay(t)) * w, decay(t) * total + 1 - decay(t)
    assert_close(averaged(paths, no_debias=not debias, **options), {"w": ema / total})


@pytest.mark.parametrize("seed", range(12))
def test_gaps_give_the_recurrence_over_interpolated_weights(seed):
    rng = random.Random(seed)
    steps = sorted(rng.sample(range(5000, 40000), 5))
    options, decay = rng.choice(
        [
            ({"decay": 0.9999}, lambda t: np.full_like(t, 0.9999)),
            ({"gamma": 6}, lambda t: (1 - 1 / t) ** 7),
            ({"gamma": 2, "max_decay": 0.9998}, lambda t: np.minimum(0.9998, (1 - 1 / t) ** 3)),
            ({"decay": 0.9999, "warmup": "latent-diffusion"}, lambda t: np.minimum(0.9999, (1 + t) / (10 + t))),
        ]
    )
    t = np.arange(max(0, 2 * steps[0] - steps[1]) + 1, steps[-1] + 1, dtype=float)
    per_step = (1 - decay(t)) * np.append(np.cumprod(decay(t)[::-1])[::-1][1:], 1)
    expected = [per_step @ np.interp(t, steps, row) / per_step.sum() for row in np.eye(5)]
    assert shares(steps, per="step", **options) == pytest.approx(expected, abs=3e-7)


def test_huge_clocks_keep_their_precision():
    scale = 10**9
    assert shares([step * scale for step in FOUR], half_life=1000 * scale) == pytest.approx(
        shares([step * 1000 for step in FOUR], half_life=10**6), abs=1e-6
    )
    late = [10**13 + step for step in FOUR]
    assert shares(late, decay=0.999) == pytest.approx([0.068373, 0.149595, 0.406846, 0.375186], abs=1e-6)


def test_start_step_counts_time_from_there():
    assert shares([500, 1100, 1200, 1300], gamma=2, start_step=1000) == pytest.approx(shares([100, 200, 300], gamma=2))


def test_a_long_decay_is_close_to_a_mean():
    found = shares(list(range(5000, 25001, 5000)), decay=0.99999)
    assert found[0] < 0.3 and max(found) < 0.3


def test_slips():
    paths = series([1, 2, 3], steps=[1000, 2000, 3000])
    message = refusal(paths, decay=0.9)
    assert "--per checkpoint" in message and "--per step" in message
    assert "0.9998" in refusal(paths, decay=0.0002)
    assert "0.9998" in planned(paths, decay=0.0002, per="checkpoint").warnings[0]
    assert "newest" in planned(paths, decay=0.9, per="step").warnings[0]
    assert "cover only" in planned(paths, decay=0.99999).warnings[0]
    assert "--steps-per-epoch" in planned(series([1, 2], "epoch_{}.pt", [1, 2]), decay=0.999).warnings[0]
    assert not planned(paths, decay=0.999).warnings
    assert "stored_decay=0.9998" in planned(paths, decay=0.999, stored_decay=0.0002).warnings[0]


def snapshots(steps, gammas, value):
    """Checkpoints with the raw weights `value(t)` and their online power averages."""
    emas, paths = [0.0] * len(gammas), []
    for t in range(1, steps[-1] + 1):
        emas = [e + (1 - (1 - 1 / t) ** (g + 1)) * (value(t) - e) for e, g in zip(emas, gammas, strict=True)]
        if t in steps:
            paths.append(save(f"run/step_{t}.pt", {"ema": weights(emas[0]), "ema2": weights(emas[1])}))
    return paths


@pytest.mark.parametrize(
    ("solver", "expected"),
    [
        ("fit", [0.003799, 0.000639, -0.002178, 0.037377, -0.065773, 0.197451, -0.297048, 1.125733]),
        ("paper", [-0.000562, 0.001944, -0.013148, 0.038020, -0.077958, 0.200409, -0.264062, 1.115358]),
    ],
)
def test_known_post_hoc_coefficients(solver, expected):
    report = planned(snapshots(FOUR, [1, 2], float), stored_sigma_rel=[0.05, 0.1], sigma_rel=0.15, solver=solver)
    assert report.outputs[0].coefficients == pytest.approx(expected, abs=2e-6)


def test_post_hoc_on_a_ramp():
    paths, stored = snapshots(range(100, 1001, 100), [6.94, 16.97], float), {"stored_gamma": [6.94, 16.97]}
    assert level(paths, gamma=11.24, **stored) == pytest.approx(925, abs=0.3)
    assert level(paths, gamma=11.24, to_step=500, **stored) == pytest.approx(462.7, abs=0.3)
    assert "cannot represent" in planned(paths, gamma=400, **stored).warnings[0]


@pytest.mark.parametrize("target", [0.02, 0.07, 0.25])
def test_a_constant_stays_exact(target):
    paths = snapshots(range(100, 1001, 100), [6.94, 16.97], lambda t: 1.0)
    assert level(paths, sigma_rel=target, stored_gamma=[6.94, 16.97]) == 1.0


def test_snapshots_of_unknown_profile_are_refused_unless_named():
    paths = [save(f"step_{t}.pt", {"model": None, "ema": weights(t)}) for t in (1000, 2000)]
    message = refusal(paths, decay=0.999)
    assert all(flag in message for flag in ("--stored-decay", "--stored-sigma-rel", "--stored-gamma", "--source"))
    assert 1000 < level(paths, decay=0.999, source="ema") < 2000
    assert level(paths) == 1500


def test_the_averages_own_step_is_used():
    paths = [
        save(f"s{t}.pt", {"model": weights(t), "ema": {"shadow": weights(t), "num_updates": t - 50}, "step": t})
        for t in (550, 1050)
    ]
    report = planned(paths, stored_decay=0.99, decay=0.995)
    assert [(i.set, i.step) for i in report.inputs] == [("ema", 500), ("raw", 550), ("ema", 1000), ("raw", 1050)]


def test_a_stored_ema_makes_another_decay_far_more_exact():
    walk = np.random.default_rng(0).normal(size=(6001, 300)).cumsum(0)
    stored, true, total, paths = walk[0], 0, 0, []
    for t in range(1, 6001):
        stored = 0.998 * stored + 0.002 * walk[t]
        true, total = 0.999 * true + 0.001 * walk[t], 0.999 * total + 0.001
        if t % 500 == 0:
            state = {"model": {"w": torch.tensor(walk[t])}, "ema": {"w": torch.tensor(stored)}, "step": t}
            paths.append(save(f"{t}.pt", state))

    def error(**options):
        return np.linalg.norm(averaged(paths, decay=0.999, **options)["w"].numpy() - true / total)

    assert error(stored_decay=0.998) * 10 < error(solver="paper")


def test_statistics_are_copied_when_a_coefficient_is_negative():
    paths = [save(f"{n}.pt", {"bn.weight": full(n), "bn.running_var": full(n)}) for n in (1, 2)]
    result = averaged(paths, coefficients=[-1, 2])
    assert (result["bn.weight"][0], result["bn.running_var"][0]) == (3, 2)


def test_inputs_of_negligible_weight_are_not_read():
    paths = series([math.nan, 1, 1, 1], steps=[1000, 50000, 50500, 51000])
    paths.insert(1, *series([1], steps=[2000]))
    report = emacli.average(paths, "out.pt", decay=0.999)
    assert [input.read for input in report.inputs] == [False, True, True, True, True]


def test_a_thousand_snapshots_over_a_billion_steps():
    times = [step for step in range(2 * 10**6, 10**9 + 1, 2 * 10**6) for _ in "ab"]
    stored = [Schedule(gamma=gamma_for(width), debiased=False) for width in (0.05, 0.1)] * 500
    (fit,) = Problem(times, stored).solve([Schedule(gamma=gamma_for(0.075))])
    mean_time = sum(
        c * t * (s.gamma + 1) / (s.gamma + 2) for c, t, s in zip(fit.coefficients, times, stored, strict=True)
    )
    assert mean_time == pytest.approx(10**9 * (gamma_for(0.075) + 1) / (gamma_for(0.075) + 2), rel=1e-6)
    assert fit.error < 1e-4 and np.linalg.norm(fit.coefficients) < 2


def random_inputs(rng, saves):
    """Inputs of mixed kinds, and a column with the cumulative curve of each at every step, from the recurrence."""
    ends = np.cumsum(rng.integers(4, 14, saves)).tolist()
    t = np.arange(1, ends[-1] + 1)
    decays = {
        Schedule(rate=0.05, debiased=False): np.full(len(t), math.exp(-0.05)),
        Schedule(rate=0.01): np.full(len(t), math.exp(-0.01)),
        Schedule(gamma=9, debiased=False): (1 - 1 / t) ** 10,
        Schedule(rate=0.6, every=3, debiased=False): np.where(t % 3, 1, math.exp(-0.6)),
    }
    kinds = [kind for kind in (*decays, "samples", None) if rng.random() < 0.5]
    inputs = [(0, None, np.ones(len(t)))] * (rng.random() < 0.5)
    for begin, end in zip([0, *ends], ends, strict=False):
        for kind in [own for own in kinds if rng.random() < 0.8] or list(decays)[:1]:
            if kind == "samples":  # now and then they reach back into the intervals before
                span = np.arange(max(begin - 20 * (rng.random() < 0.1), 0), end) + 1
                steps = np.sort(rng.choice(span, 4, replace=False))
                for power in range(rng.integers(1, 4)):
                    shares = np.arange(1.0, 5) ** power / (np.arange(1.0, 5) ** power).sum()
                    inputs.append((end, Samples(steps.astype(float), shares), (t[:, None] > steps) @ shares))
            elif kind:
                curve = np.append(np.cumprod(decays[kind][:end][::-1])[::-1], np.ones(len(t) - end))
                inputs.append((end, kind, (curve - curve[0]) / (1 - curve[0]) if kind.debiased else curve))
            else:
                inputs.append((end, None, 1.0 * (t > end)))
    times, stored, columns = zip(*inputs, strict=True)
    return times, stored, np.column_stack(columns)


@pytest.mark.parametrize("seed", range(30))
def test_the_fit_is_that_of_dense_least_squares_over_every_step(seed):
    rng = np.random.default_rng(seed)
    times, stored, columns = random_inputs(rng, rng.choice([2, 15, 90]))
    count, noise = len(times), rng.choice([0, 0, 0.05])
    wanted = (np.arange(times[-1]) / times[-1]) ** 4
    rows = np.vstack([columns, math.sqrt(noise) * np.eye(count)])
    older = np.linalg.lstsq(rows[:, :-1] - rows[:, -1:], np.append(wanted, np.zeros(count)) - rows[:, -1], 1e-7)[0]
    expected = np.append(older, 1 - older.sum())
    problem = Problem(times, stored)
    (fit,) = problem.solve([Schedule(gamma=3)], noise=noise)
    assert fit.coefficients.sum() == pytest.approx(1, abs=1e-12)
    assert columns @ fit.coefficients == pytest.approx(columns @ expected, abs=1e-5)
    assert np.linalg.norm(fit.coefficients) < 1.01 * np.linalg.norm(expected)
    assert fit.error == pytest.approx(np.linalg.norm(columns @ expected - wanted) / np.linalg.norm(wanted), abs=1e-7)
    mix = rng.normal(size=count)
    assert problem.achieved(mix, np.arange(times[-1] * 1.0)) == pytest.approx(columns @ mix, abs=1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_the_papers_solver_is_algorithm_3(seed):
    rng = np.random.default_rng(seed)
    saves = np.cumsum(rng.integers(100, 900, rng.choice([1, 12, 60])))
    pairs = [(t, g) for t in saves.tolist() for g in (16.97, 6.94, 0.0) if g == 6.94 or rng.random() < 0.6]
    target = rng.uniform(0, 30)

    def product(t_a, gamma_a, t_b, gamma_b):
        exponent = gamma_b if t_a < t_b else -gamma_a
        return (gamma_a + 1) * (gamma_b + 1) * (t_a / t_b) ** exponent / ((gamma_a + gamma_b + 1) * max(t_a, t_b))

    gram = [[product(*a, *b) for b in pairs] for a in pairs]
    expected = np.linalg.solve(gram, [product(*a, saves[-1], target) for a in pairs])
    problem = Problem([t for t, _ in pairs], [Schedule(gamma=g, debiased=False) for _, g in pairs])
    (fit,) = problem.solve([Schedule(gamma=target)], paper=True)
    assert fit.coefficients == pytest.approx(expected / expected.sum(), abs=1e-16 * np.linalg.cond(gram) + 1e-9)


@pytest.mark.parametrize("paper", [False, True])
def test_a_target_has_the_same_bits_in_a_sweep(paper):
    problem = Problem(np.repeat(np.arange(1, 41) * 500, 2), [Schedule(gamma=17), Schedule(gamma=7)] * 40)
    targets = [Schedule(gamma=gamma) for gamma in (2, 11, 40)]
    for target, fit in zip(targets, problem.solve(targets, paper), strict=True):
        assert np.array_equal(problem.solve([target], paper)[0].coefficients, fit.coefficients)


@pytest.mark.parametrize("saves", [1, 4, 50])
def test_inputs_with_the_same_curve_share_their_weight(saves):
    copies = [Schedule(rate=700, debiased=False), None] * saves
    (fit,) = Problem(np.repeat(np.arange(1, saves + 1) * 1000, 2), copies).solve([Schedule(rate=2e-4)])
    assert fit.coefficients[::2] == pytest.approx(fit.coefficients[1::2], abs=0.05)


def test_post_hoc_late_in_a_huge_clock():
    def coefficients(offset):
        times = np.repeat(np.arange(1, 31) * 1000, 2) + offset
        return Problem(times, [Schedule(rate=1e-3), None] * 30).solve([Schedule(rate=5e-4)])[0].coefficients

    assert coefficients(10**11) == pytest.approx(coefficients(10**5), abs=1e-4)


@pytest.mark.parametrize("kind", ["fit", "paper", "samples"])
def test_memory_is_linear_in_the_inputs(kind):
    def peak(saves):
        ends = np.arange(1, saves + 1) * 1000.0
        stored = [Schedule(gamma=17), Schedule(gamma=7)] * saves
        if kind == "samples":
            shapes = [np.full(50, 1 / 50), np.arange(1, 51) / 1275]
            stored = [Samples(end - np.arange(980, -1, -20), shares) for end in ends for shares in shapes]
        tracemalloc.start()
        (fit,) = Problem(np.repeat(ends, 2), stored).solve([Schedule(gamma=11)], kind == "paper")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert fit.error < 1e-3
        return most

    assert peak(2000) < min(11 * peak(200), 100e6)
