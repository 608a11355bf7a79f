"""What `tune`'s search finds beside a 25-point grid: `python benchmarks/tuning.py`.

A gain is the fall in validation loss from the newest checkpoint. With noise, each score gets a normal error of 5% of
the grid's gain, and the choice is then judged by its true loss.
"""

import random
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from accuracy import Sorter, digits, make_model, products, spirals, wide_mlp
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


def search_table(scratch):
    print("| Run | sigma-rel | With noise: median (worst) | half-life | With noise |\n" + "|---" * 5 + "|")
    print(search_row("example run", make_model(), spirals, EXAMPLE_RUN, 4000, scratch), flush=True)
    for title, (make, batch, rate) in MODELS.items():
        train(model := make(), batch, rate, scratch / title)
        print(search_row(title, model.eval(), batch, scratch / title, STEPS, scratch), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        search_table(Path(scratch))
