"""Run folders of made-up trainers: emacli gives the right weights or asks, and never gives wrong ones.

A seed picks a network, its dynamics, the names of the saves, a counter, a home for the EMA and some stray files. Some
names are invented, so no list of words can hold them. The names, a counter or the files' times always tell the order.

`python tests/test_layouts.py SEED` writes that seed's folder as `run`, and describes it.
"""

import os
import sys
from contextlib import chdir
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close, averaged, load, save, weighted

import emacli

SEEDS = range(150)
OUTPUT = "out.safetensors"
TICKS = 12  # simulated updates between saves
LAST = 4

NETWORKS = {
    "convolutional": {
        "stem.weight": (12, 3, 3, 3),
        "stage.0.weight": (16, 12, 3, 3),
        "stage.0.bias": (16,),
        "classifier.weight": (10, 16),
    },
    "attention": {
        "tokens.weight": (30, 20),
        **{f"layers.0.{part}.weight": (20, 20) for part in ("query", "key", "value", "out")},
        "layers.0.norm.weight": (20,),
    },
    "recurrent": {"cell.weight_ih": (72, 9), "cell.weight_hh": (72, 24), "cell.bias": (72,), "readout.weight": (3, 24)},
}

# From the share of the run that is done, to one update's pull towards the optimum and its noise.
DYNAMICS = {
    "diffusing": lambda done: (0, 0.004),
    "annealed": lambda done: (0.02 * (1.05 - done), 0.005 * (1.05 - done)),
    "warming up": lambda done: (0.005, 0.005 * min(1, 0.1 + 2 * done)),
    "stationary": lambda done: (0.04, 0.006),  # SGD at a constant rate, which circles the optimum
    "stationary, saved rarely": lambda done: (0.25, 0.01),  # no two saves are closer than any other two
}

# Templates for a save's name. The first kind tells the order to a reader who knows nothing else.
ORDERED_NAMES = [
    "{stem}.{step}",
    "{step:09}-{stem}",
    "{stem}@{thousands:g}k",
    "{stem}_round{epoch:02}",
    "wer{error:.1f}-{stem}-u{step}",
    "{stem}-{time:%Y%m%dT%H%M}",
    "at_{step}/{stem}",
]
UNORDERED_NAMES = ["{stem}-{digest:08x}", "{stem}_{time:%Hh%M}", "{stem}-{time:%b%d-%H%M}", "{stem}_wer{error:.2f}"]
SIDE_FILES = ["{name}.{word}", "{name}-{word}", "{word}.{name}"]
COUNTERS = ["none", "epoch", "top level", "nested", "Adam", "epoch and Adam"]
EMA_HOMES = ["none", "none", "entry", "prefix", "side file", "list"]
STRAYS = ["newest again", "winner", "float16 export", "soup", "starting point", "optimizer", "adversary", "log"]


class Run:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.network, self.dynamics = self.pick(NETWORKS), self.pick(DYNAMICS)
        self.dtype = self.pick([torch.float32, torch.float32, torch.bfloat16])
        self.template = self.pick(ORDERED_NAMES * 2 + UNORDERED_NAMES)
        self.stem = self.pick(["snapshot", "weights", "agent", self.invented_word()])
        self.suffix = self.pick([".pth", ".ckpt", ".bin"])
        self.entry = self.pick(["network", "model_state", "params", self.invented_word()])
        self.counter, self.ema_home = self.pick(COUNTERS), self.pick(EMA_HOMES)
        self.ema_word = self.pick(["ema", "EMA", "swa", "smoothed", "slow", self.invented_word()])
        self.side_file = self.pick(SIDE_FILES)
        self.strays = self.random.permutation(STRAYS)[: self.pick(range(4))].tolist()
        times_are_needed = self.template in UNORDERED_NAMES and self.counter == "none"
        self.copied = not times_are_needed and self.pick([False, False, True])
        interval = self.pick([400, 1500, 5000])
        self.steps = [interval * number for number in range(1, self.pick(range(6, 10)) + 1)]
        self.names = [self.name(index) for index in range(len(self.steps))]
        self.task = self.pick(self.fair_tasks())
        self.train()

    def __str__(self):
        ema = "no EMA" if self.ema_home == "none" else f"EMA '{self.ema_word}' ({self.ema_home})"
        facts = [self.task, self.names[-1], self.network, self.dynamics, str(self.dtype), f"counter: {self.counter}"]
        return "; ".join([*facts, ema, "times scrambled" if self.copied else "times kept", *self.strays])

    def pick(self, choices):
        return list(choices)[self.random.integers(len(choices))]

    def invented_word(self):
        return self.pick(["thr", "sn", "qu", "dw", "gl"]) + self.pick(["ee", "oa", "y"]) + self.pick(["rp", "mb", "x"])

    def name(self, index):
        return self.template.format(
            stem=self.stem,
            step=self.steps[index],
            thousands=self.steps[index] / 1000,
            epoch=index,
            error=20 + (index * 5 + 3) % 11 + self.random.random() / 2,
            time=datetime(2025, 3, 31, 14, 5) + index * timedelta(minutes=133),  # passes midnight, into April
            digest=self.random.integers(2**32),
        )

    def fair_tasks(self):
        """What the folder holds enough evidence for."""
        tasks = ["mean"]
        if self.counter not in ("none", "epoch"):
            tasks.append("decay")
        if self.ema_home != "none":
            tasks.append("mean of the EMA")
        if self.ema_home in ("entry", "prefix") and self.ema_word.lower() in ("ema", "swa"):
            tasks.append("extract")
        return tasks

    def noise(self, scale):
        shapes = NETWORKS[self.network].values()
        return scale * self.random.standard_normal(sum(np.prod(shape) for shape in shapes))

    def state(self, vector):
        state, start = {}, 0
        for name, shape in NETWORKS[self.network].items():
            stop = start + np.prod(shape)
            state[name], start = torch.tensor(vector[start:stop].reshape(shape)).to(self.dtype), stop
        return state

    def train(self):
        optimum = self.noise(0.06)
        raw = ema = optimum + self.noise(0.02)
        self.start, self.raw, self.ema = self.state(raw), [], []
        rate, ticks = 1 / (TICKS * self.pick([0.7, 2, 4])), TICKS * len(self.steps)
        for tick in range(1, ticks + 1):
            pull, noise = DYNAMICS[self.dynamics](tick / ticks)
            raw = raw + pull * (optimum - raw) + self.noise(noise)
            ema = ema + rate * (raw - ema)
            if tick % TICKS == 0:
                self.raw.append(self.state(raw))
                self.ema.append(self.state(ema))

    def adam(self, step):
        moments = [moment.float() for moment in self.state(self.noise(1e-3)).values()]
        state = [{"step": torch.tensor(step * 1.0), "exp_avg": m, "exp_avg_sq": m.square()} for m in moments]
        return {"state": dict(enumerate(state)), "param_groups": [{"lr": 3e-4, "params": list(range(len(state)))}]}

    def checkpoint(self, index):
        raw, ema, step = self.raw[index], self.ema[index], self.steps[index]
        saved = {self.entry: raw}
        if self.ema_home == "entry":
            saved[f"{self.entry}_{self.ema_word}"] = ema
        elif self.ema_home == "list":
            saved[self.ema_word] = list(ema.values())
        elif self.ema_home == "prefix":
            saved[self.entry] = prefixed(self.ema_word, ema) | prefixed("online", raw)
        if "epoch" in self.counter:
            saved["epoch"] = index
        if "Adam" in self.counter:
            saved["opt"] = self.adam(step)
        if self.counter == "top level":
            saved["num_updates"] = step
        if self.counter == "nested":
            saved["progress"] = {"iteration": step, "batch_size": 64}
        return saved

    def write_file(self, name, contents, index):
        """Writes a file at the time of the save with this index."""
        path = save(f"run/{name}{self.suffix}", contents)
        seconds = self.random.uniform(0, 5) if self.copied else 7980 * index + self.random.uniform(0, 5)
        os.utime(path, (1.74e9 + seconds,) * 2)

    def write(self):
        for index, name in enumerate(self.names):
            self.write_file(name, self.checkpoint(index), index)
            if self.ema_home == "side file":
                folder, slash, own = name.rpartition("/")
                side = folder + slash + self.side_file.format(name=own, word=self.ema_word)
                self.write_file(side, {self.entry: self.ema[index]}, index)
        for stray in self.strays:
            self.write_stray(stray)

    def write_stray(self, stray):
        newest = len(self.steps) - 1

        def write(usual_names, contents, index):
            self.write_file(self.pick([*usual_names, self.invented_word() + stray[0]]), contents, index)

        if stray == "newest again":
            write(["current", "resume"], self.checkpoint(newest), newest)
        elif stray == "winner":
            write(["top1", "lowest_wer"], self.checkpoint(newest - 2), newest - 2)
        elif stray == "float16 export":
            write(["deploy", "release_v2"], {name: t.half() for name, t in self.raw[-1].items()}, newest + 1)
        elif stray == "soup":
            write(
                ["blend3", "uniform"], {name: t.to(self.dtype) for name, t in mean(self.raw[-3:]).items()}, newest + 2
            )
        elif stray == "starting point":
            write(["warmstart", "imagenet21k"], self.start, -3)
        elif stray == "optimizer":
            write(["solver", "adam_state"], self.adam(self.steps[-1]), newest)
        elif stray == "adversary":
            for index, step in enumerate(self.steps):
                critic = {"score.weight": torch.tensor(self.random.standard_normal((2, 37)), dtype=self.dtype)}
                self.write_file(f"discriminator.{step}", critic, index)
        else:
            Path("run/progress.tsv").write_text("".join(f"{step}\t{1e3 / step}\n" for step in self.steps))

    def request(self):
        """The function to call, its input and options, and the weights that it should write."""
        if self.task == "extract":
            return emacli.extract_ema, f"run/{self.names[-1]}{self.suffix}", {}, self.ema[-1]
        if self.task == "mean of the EMA":
            return emacli.average, "run", {"last": LAST, "source": "ema"}, mean(self.ema[-LAST:])
        if self.task == "mean":
            return emacli.average, "run", {"last": LAST}, mean(self.raw[-LAST:])
        # The same weights in a folder that leaves nothing to guess.
        options = {"decay": 1 - 0.5 / self.steps[0]}
        for step, raw in zip(self.steps, self.raw, strict=True):
            save(f"plain/step_{step}.pt", {"model": raw, "step": step})
        return emacli.average, "run", options, averaged("plain", "plain.safetensors", dtype="float64", **options)

    def is_right(self, path, expected):
        found = load(path)
        if self.ema_home == "prefix":  # the names may keep a prefix, and the raw weights may bring their EMA along
            if self.task in ("mean", "decay") and len(found) > len(expected):
                found = {name: t for name, t in found.items() if not name.startswith(f"{self.ema_word}.")}
            found = {name.removeprefix("online.").removeprefix(f"{self.ema_word}."): t for name, t in found.items()}
        try:
            assert_close(found, expected)
        except AssertionError:
            return False
        return True


def prefixed(prefix, state):
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def mean(states):
    return weighted(states, [1 / len(states)] * len(states))


def answer_is_right(answer, run, expected):
    Path(answer.output).unlink(missing_ok=True)
    try:
        if "extract-ema" in answer.command.split()[:2]:
            emacli.extract_ema(*answer.inputs, answer.output, **answer.options)
        else:
            emacli.average(answer.inputs, answer.output, **answer.options)
    except emacli.EmacliError:
        return False
    return run.is_right(answer.output, expected)


def outcome(run):
    run.write()
    function, inputs, options, expected = run.request()
    try:
        function(inputs, OUTPUT, **options)
    except emacli.EmacliError as error:
        return "asks" if any(answer_is_right(answer, run, expected) for answer in error.answers) else "dead end"
    return "right" if run.is_right(OUTPUT, expected) else "wrong"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each outcome, a line about each run that had it."""
    found = {"right": [], "asks": [], "dead end": [], "wrong": []}
    for seed in SEEDS:
        run = Run(seed)
        with chdir(tmp_path_factory.mktemp(f"seed-{seed}-")):
            found[outcome(run)].append(f"seed {seed}: {run}")
    return found


def test_no_result_is_wrong(outcomes):
    assert not outcomes["wrong"], "\n".join(outcomes["wrong"])


def test_most_results_are_right_at_once(outcomes):
    assert len(outcomes["right"]) >= 0.85 * len(SEEDS), "\n".join(outcomes["asks"] + outcomes["dead end"])


def test_nearly_every_refusal_offers_the_right_command(outcomes):
    assert len(outcomes["dead end"]) <= 0.05 * len(SEEDS), "\n".join(outcomes["dead end"])


if __name__ == "__main__":
    shown = Run(int(sys.argv[1]))
    shown.write()
    print(shown)
