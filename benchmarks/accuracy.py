"""How close emacli comes to averages that were tracked during training, beside the published recipes.

Trains small models and one of 3 million parameters, and prints Markdown tables. Takes a few minutes on a CPU.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import emacli
from emacli.profiles import schedules

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from train import make_model, spirals

gamma_for = functools.cache(schedules.gamma_for)
STEPS, SAVE_POINTS = 8192, (8, 16, 32)
STORED_WIDTHS = (0.05, 0.1)
TARGET_WIDTHS = (0.03, 0.07, 0.11, 0.15, 0.19, 0.23, 0.27)  # evenly over the whole range
STORED_DECAY, TARGET_DECAYS = 0.999, (0.998, 0.9985, 0.9993, 0.9995)


class Sorter(nn.Module):
    """A transformer that learns to sort eight digits."""

    def __init__(self):
        super().__init__()
        self.digits, self.places = nn.Embedding(10, 32), nn.Parameter(torch.randn(8, 32))
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 96, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(32, 10)

    def forward(self, digits):
        return self.head(self.layers(self.digits(digits) + self.places)).transpose(1, 2)


def digits(count):
    unsorted = torch.randint(10, (count, 8))
    return unsorted, unsorted.sort().values


def wide_mlp():
    hidden = (layer for inputs in (64, 1216, 1216) for layer in (nn.Linear(inputs, 1216), nn.GELU()))
    return nn.Sequential(*hidden, nn.Linear(1216, 10))


def products(count):
    """The label is the largest of ten noisy sums of products of the inputs."""
    inputs = torch.randn(count, 64)
    scores = (inputs[:, :30] * inputs[:, 30:60]).reshape(count, 10, 3).sum(2)
    return inputs, (scores + 0.3 * torch.randn(count, 10)).argmax(1)


def train(model, batch, optimizer):
    """The raw weights and every online average, flattened and in float64, at each step that may be saved."""
    decays = {width: lambda t, w=width: (1 - 1 / t) ** (gamma_for(w) + 1) for width in STORED_WIDTHS + TARGET_WIDTHS}
    decays |= {decay: lambda t, d=decay: d for decay in (STORED_DECAY, *TARGET_DECAYS)}

    def flat():
        return nn.utils.parameters_to_vector(model.parameters()).detach().double()

    averages, history = dict.fromkeys(decays, flat()), {}
    for step in range(1, STEPS + 1):
        inputs, labels = batch(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        weights = flat()
        averages = {key: weights.lerp(average, decays[key](step)) for key, average in averages.items()}
        if step % (STEPS // max(SAVE_POINTS)) == 0:
            history[step] = averages | {"raw": weights}
    return history


def ratios(history, sets, dtype, targets, ours, theirs):
    """The published recipe's error over emacli's, for each number of save points and each target."""
    option, values = targets
    found = []
    for count in SAVE_POINTS:
        with tempfile.TemporaryDirectory() as scratch:
            paths = {
                step: f"{scratch}/step_{step}.safetensors" for step in range(STEPS // count, STEPS + 1, STEPS // count)
            }
            for step, path in paths.items():
                save_file({f"{name}.w": history[step][key].to(dtype) for name, key in sets.items()}, path)
            for value in values:
                errors = []
                for options in (theirs | {"solver": "paper"}, ours):
                    output = f"{scratch}/out.safetensors"
                    emacli.average(
                        list(paths.values()), output, dtype="float64", force=True, **{option: value}, **options
                    )
                    errors.append((load_file(output)["net.w"] - history[STEPS][value]).norm().item())
                found.append(
                    (errors[0] / errors[1], errors[1] / (history[STEPS]["raw"] - history[STEPS][value]).norm().item())
                )
    gains, errors = zip(*found, strict=True)
    gain, error = statistics.geometric_mean(gains), statistics.geometric_mean(errors)
    return f"{gain:.1f}x ({min(gains):.2f} to {max(gains):.1f}); {error:.2%}"


def recipes_table(_):
    mlp, sorter = make_model(width=140), Sorter()
    runs = [
        train(mlp, spirals, torch.optim.SGD(mlp.parameters(), lr=0.03, momentum=0.9)),
        train(sorter, digits, torch.optim.AdamW(sorter.parameters(), lr=2e-3)),
    ]
    sizes = [f"{sum(p.numel() for p in model.parameters()):,} parameters" for model in (mlp, sorter)]
    print(f"| Inputs | Published recipe | MLP, SGD, {sizes[0]} | Transformer, AdamW, {sizes[1]} |\n|---|---|---|---|")
    snapshots, stored = (
        dict(zip(("net_ema", "net_ema2"), STORED_WIDTHS, strict=True)),
        {"stored_sigma_rel": STORED_WIDTHS},
    )
    widths, decays, seeded = ("sigma_rel", TARGET_WIDTHS), ("decay", TARGET_DECAYS), {"no_debias": True, "per": "step"}
    bundled = {"net": "raw", "net_ema": STORED_DECAY}
    short, long = ("sigma_rel", TARGET_WIDTHS[:4]), ("sigma_rel", TARGET_WIDTHS[4:])
    with_ema = seeded | {"stored_decay": STORED_DECAY}
    rows = [
        ("two Karras snapshots, float32", "Algorithm 3", snapshots, torch.float32, widths, stored, stored),
        ("the same, targets up to 0.15", "Algorithm 3", snapshots, torch.float32, short, stored, stored),
        ("the same, targets above 0.15", "Algorithm 3", snapshots, torch.float32, long, stored, stored),
        ("two Karras snapshots, float16", "Algorithm 3", snapshots, torch.float16, widths, stored, stored),
        ("two Karras snapshots, bfloat16", "Algorithm 3", snapshots, torch.bfloat16, widths, stored, stored),
        ("raw weights and an EMA, float32", "`decay^gap`", bundled, torch.float32, decays, with_ema, seeded),
        ("raw weights alone, float32", "`decay^gap`", {"net": "raw"}, torch.float32, decays, seeded, seeded),
    ]
    for title, recipe, *case in rows:
        print(f"| {title} | {recipe} | {' | '.join(ratios(history, *case) for history in runs)} |", flush=True)


def libraries_table(scratch):
    import libraries

    models = {
        "MLP, SGD": (lambda: make_model(width=140), spirals, functools.partial(torch.optim.SGD, lr=0.03, momentum=0.9)),
        "Transformer, AdamW": (Sorter, digits, functools.partial(torch.optim.AdamW, lr=2e-3)),
        "MLP, AdamW": (wide_mlp, products, functools.partial(torch.optim.AdamW, lr=3e-4, fused=True)),
    }
    for name, run in models.items():
        if not (scratch / name / "truth.pt").exists():
            torch.manual_seed(0)
            libraries.train(scratch / name, *run)
    columns = [libraries.column(scratch / name) for name in models]
    titles = [f"{name}, {sum(p.numel() for p in run[0]().parameters()):,} parameters" for name, run in models.items()]
    print(f"| Class and schedule | {' | '.join(titles)} |\n|---|---|---|---|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


def batch_norm_table(scratch):
    import libraries

    print("| Stored statistics | Target decay | True EMA | emacli | With `--buffers copy` |\n|---|---|---|---|---|")
    for row in libraries.batch_norm_rows(scratch / "conv"):
        print(f"| {' | '.join(map(str, row))} |")


def main():
    tables = {"recipes": recipes_table, "libraries": libraries_table, "batch-norm": batch_norm_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--keep", type=Path, help="a folder in which the libraries' checkpoints (2 GB) are reused")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [arguments.only] if arguments.only else tables:
            torch.manual_seed(0)
            tables[name](arguments.keep or Path(scratch))
            print(flush=True)


if __name__ == "__main__":
    main()
