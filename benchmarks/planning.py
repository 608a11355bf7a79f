"""Times post-hoc planning at 200 and 2,000 checkpoints: `python benchmarks/planning.py`. Linux only.

Each figure is a whole `emacli average --dry-run` process. The checkpoints are tiny, so that planning is all it does.
"""

import argparse
import compileall
import math
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from speed import HERE, PYTHON, measure

COUNTS = (200, 2000)
GAP, VALUES = 20, 256  # steps between saves, and the size of a tensor
DECAY, GAMMAS = 0.99, (16.97, 6.94)
KARRAS = ("--stored-gamma", ",".join(map(str, GAMMAS)), "--sigma-rel")
WORKLOADS = {
    "two Karras snapshots": ("karras", (*KARRAS, "0.15")),
    "the same, `--solver paper`": ("karras", (*KARRAS, "0.15", "--solver", "paper")),
    "the same, a sweep of 25 widths": ("karras", (*KARRAS, "0.01:0.25:0.01")),
    "raw weights and an EMA": ("ema", ("--stored-decay", DECAY, "--decay", "0.999")),
    "the same, `--stored-decay auto`": ("ema", ("--stored-decay", "auto", "--decay", "0.999")),
    "the same, with BatchNorm": ("batch-norm", ("--stored-decay", DECAY, "--decay", "0.999")),
}


def make_runs(folder, count):
    """A random walk with its online averages, saved in three ways."""
    generator, weights = np.random.default_rng(0), np.zeros(VALUES)
    averages = [weights] * 3
    for step in range(1, count * GAP + 1):
        weights = weights + generator.normal(size=VALUES) / math.sqrt(count * GAP)
        decays = [DECAY, *((1 - 1 / step) ** (gamma + 1) for gamma in GAMMAS)]
        averages = [weights + decay * (own - weights) for decay, own in zip(decays, averages, strict=True)]
        if step % GAP:
            continue
        ema = {"net.fc.weight": weights, "net_ema.fc.weight": averages[0]}
        statistics = {name.replace("fc.weight", "bn.running_mean"): own / 2 for name, own in ema.items()}
        karras = {"net_ema.fc.weight": averages[1], "net_ema2.fc.weight": averages[2]}
        for kind, tensors in {"karras": karras, "ema": ema, "batch-norm": ema | statistics}.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            single = {name: own.astype(np.float32) for name, own in tensors.items()}
            save_file(single, folder / kind / f"step_{step}.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2)
    runs = parser.parse_args().runs
    compileall.compile_dir(HERE.parent / "emacli", quiet=1)  # as installing it would
    print(f"| Inputs | {COUNTS[0]:,} checkpoints | {COUNTS[1]:,} checkpoints | Growth |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for count in COUNTS:
            make_runs(Path(scratch, str(count)), count)
        outputs = Path(scratch, "out")
        for title, (kind, options) in WORKLOADS.items():
            output = outputs / ("{}.safetensors" if "sweep" in title else "ema.safetensors")
            command = [PYTHON, "-m", "emacli", "average", *options, "--dry-run", "-o", output]
            few, many = (measure([*command, Path(scratch, str(count), kind)], outputs, runs, ()) for count in COUNTS)
            cells = [f"{seconds:.2f} s, {memory:,.0f} MB" for seconds, memory in (few, many)]
            print(f"| {title} | {' | '.join(cells)} | {many[0] / few[0]:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
