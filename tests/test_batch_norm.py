"""BatchNorm statistics have their own coefficients, and an average may never have updated them."""

import itertools

import numpy as np
import pytest
import torch
from helpers import averaged, extracted, full, planned, save

from emacli.profiles.simplex import nearest_mixture

WALK = (0.02 * torch.randn(1000, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0))).cumsum(0)


def layer(weight, mean):
    return {"bn.weight": weight.float(), "bn.running_mean": mean.float(), "bn.running_var": mean.float().exp()}


def run(statistics):
    average = WALK[0]
    for t, raw in enumerate(WALK, 1):
        average = 0.98 * average + 0.02 * raw
        if t % 50 == 0:
            save(f"run/step_{t}.pt", {"model": layer(raw, raw), "ema": layer(average, statistics(average, raw))})


@pytest.mark.parametrize(
    ("statistics", "within"),
    [
        (lambda average, raw: average, 0.06),
        (lambda average, raw: raw, 0.2),
        (lambda average, raw: torch.zeros(256), 0.2),
        (lambda average, raw: torch.full((256,), 5.0), 0.2),
    ],
    ids=["averaged", "copied", "initial", "pretrained"],
)
def test_statistics_follow_the_target_profile(statistics, within):
    run(statistics)
    shares = 0.995 ** torch.arange(999, -1, -1, dtype=torch.float64)
    true, found = shares / shares.sum() @ WALK, averaged("run", stored_decay=0.98, decay=0.995)
    assert (found["bn.running_mean"] - true).norm() < within * (WALK[-1] - true).norm()
    assert (found["bn.running_var"] >= found["bn.running_mean"].exp() * 0.9999).all()  # as in any true mixture
    copied = averaged("run", stored_decay=0.98, decay=0.995, buffers="copy")
    assert torch.equal(copied["bn.running_mean"], WALK[-1].float())
    assert torch.equal(copied["bn.weight"], found["bn.weight"])


@pytest.mark.parametrize("seed", range(20))
def test_the_mixture_is_the_best_on_any_face_of_the_simplex(seed):
    columns, best = np.random.default_rng(seed).normal(0.4, 1, (7, 6)), np.inf
    for face in (list(own) for size in range(1, 7) for own in itertools.combinations(range(6), size)):
        shares = np.linalg.solve(columns[:, face].T @ columns[:, face], np.ones(len(face)))
        if shares.min() >= 0:
            best = min(best, np.linalg.norm(columns[:, face] @ shares / shares.sum()))
    found = nearest_mixture(columns)
    assert found.min() >= 0 and found.sum() == pytest.approx(1)
    assert np.linalg.norm(columns @ found) == pytest.approx(best)


def test_negative_coefficients_are_never_passed_over_in_silence():
    paths = [save(f"{n}.pt", {"bn.weight": full(n), "bn.running_var": full(n)}) for n in (1, 2, 4)]
    assert "newest input" in planned(paths, coefficients=[-1, 1, 1]).notes[0]
    assert "positive coefficients" in planned(paths, coefficients=[-1, 1, 1], buffers="average").warnings[0]
    assert averaged(paths, coefficients=[-1, 1, 1], buffers="average")["bn.running_var"][0] == 3


def test_extraction_replaces_only_statistics_that_were_never_updated():
    def net(head, count):
        body = {f"body.{name}": tensor for name, tensor in layer(full(count), full(0.5 + count)).items()}
        return body | layer(full(count), full(head)) | {"bn.num_batches_tracked": torch.tensor(count)}

    raw, ema = net(3.0, 7), net(0.0, 0)
    found = extracted(save("a.pt", {"model": raw, "ema": ema}))
    from_raw = {name for name in raw if torch.equal(found[name], raw[name])}
    assert from_raw == {"bn.running_mean", "bn.running_var", "bn.num_batches_tracked"}
    assert all(torch.equal(found[name], ema[name]) for name in ema.keys() - from_raw)
    assert extracted("a.pt", module="bn")["running_mean"][0] == 3
    assert extracted("a.pt", source=".ema")["bn.running_mean"][0] == 0


@pytest.mark.parametrize("options", [{"last": 1}, {"start_step": 500}, {"source": "ema"}, {"solver": "paper"}])
def test_a_variance_stays_positive_in_any_selection(options):
    run(lambda average, raw: average)
    assert averaged("run", stored_decay=0.98, decay=0.995, per="step", **options)["bn.running_var"].min() > 0
