"""What `tune`'s search finds beside a 25-point grid, and what a candidate costs: `python benchmarks/tuning.py`.

A gain is the fall in validation loss from the newest checkpoint. With noise, each score gets a normal error of 5% of
the grid's gain, and the choice is then judged by its true loss.
"""

import argparse
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accuracy import Sorter, digits, make_model, products, spirals, wide_mlp
from data import as_safetensors, run
from live import WORKLOADS, best_time, for_each, per_tensor
from torch import nn

import emacli

EXAMPLE_RUN = Path(__file__).parent.parent / "examples" / "run"
STEPS, SAVES, NOISY_RUNS = 2048, 32, 10
MODELS = {"transformer": (Sorter, digits, 3e-3), "3M-parameter MLP": (wide_mlp, products, 1e-3)}


def train(model, batch, rate, folder):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    folder.mkdir()
    for step in range(1, STEPS + 1):
        inputs, labels = batch(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if step % (STEPS // SAVES) == 0:
            torch.save(model.state_dict(), folder / f"step_{step}.pt")


def search_row(title, model, batch, folder, steps, scratch):
    loaded, (inputs, labels) = emacli.load(folder), batch(2000)

    @torch.no_grad()
    def loss(own):
        return nn.functional.cross_entropy(own(inputs), labels).item()

    def tune(evaluate, **method):
        return emacli.tune(loaded, scratch / "best.pt", evaluate, model=model, minimize=True, force=True, **method)

    def share(option, wanted, noise, seed=0):
        rng, true = random.Random(seed), []

        def noisy(own):
            true.append(loss(own))
            return true[-1] + rng.gauss(0, noise * wanted)

        scored = []
        result = tune(noisy, on_score=scored.append, **{option: "auto"})
        best = min(result.candidates, key=lambda candidate: candidate.score)  # not the trainer's own EMA
        return (true[0] - true[scored.index(best)]) / wanted

    cells = []
    for option, grid in {
        "sigma_rel": np.linspace(0.01, 0.28, 25),
        "half_life": np.geomspace(steps / 64, steps, 25),
    }.items():
        wanted = max(candidate.gain for candidate in tune(loss, **{option: grid.tolist()}).candidates)
        if wanted <= 0:
            cells += ["no gain", ""]
            continue
        noisy = [share(option, wanted, 0.05, seed) for seed in range(NOISY_RUNS)]
        cells += [
            f"{share(option, wanted, 0):.1%} of {wanted:.2g}",
            f"{statistics.median(noisy):.1%} ({min(noisy):.1%})",
        ]
    return f"| {title} | {' | '.join(cells)} |"


def search_table(scratch, _):
    print("| Run | sigma-rel | With noise: median (worst) | half-life | With noise |\n" + "|---" * 5 + "|")
    print(search_row("example run", make_model(), spirals, EXAMPLE_RUN, 4000, scratch), flush=True)
    for title, (make, batch, rate) in MODELS.items():
        train(model := make(), batch, rate, scratch / title)
        print(search_row(title, model.eval(), batch, scratch / title, STEPS, scratch), flush=True)


def time_row(title, device, shapes, count, dtype):
    with tempfile.TemporaryDirectory() as folder:
        as_safetensors(Path(folder), run(shapes, count, dtype))
        loaded = emacli.load(folder, device=device, memory="1TB")
    model = {name: torch.empty(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    coefficients = emacli.average(loaded, model, sigma_rel=0.2).outputs[0].coefficients
    ours = best_time(device, partial(emacli.average, loaded, model, sigma_rel=0.2))
    del loaded
    states = [{name: t.to(device) for name, t in weights.items()} for _, weights in run(shapes, count, dtype)]
    expected = {name: torch.empty_like(tensor) for name, tensor in model.items()}
    theirs = min(best_time(device, lambda s=s: s(states, coefficients, expected)) for s in (per_tensor, for_each))
    torch.testing.assert_close(model, expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)
    return f"| {title} | {ours:.3f} s | {theirs:.3f} s | {theirs / ours:.1f}x |"


def time_table(_, device):
    print("| Workload | emacli | Best torch script | Speed-up |\n" + "|---" * 4 + "|")
    for title, workload in WORKLOADS.items():
        print(time_row(title, device, *workload), flush=True)


def main():
    tables = {"search": search_table, "time": time_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--device", default="cpu", help="for the times")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in [arguments.only] if arguments.only else tables:
            torch.manual_seed(0)
            tables[name](Path(scratch), arguments.device)
            print(flush=True)


if __name__ == "__main__":
    main()
