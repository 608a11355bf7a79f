"""Times soups of LoRAs against PEFT's `add_weighted_adapter`: `python benchmarks/lora.py`. Needs peft.

Both go from adapter folders to an adapter folder, in this process and with a warm cache. Imports, and building the base
model that only PEFT needs, are not timed. The error is the first layer's distance to a float64 reference.
"""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import emacli

INPUTS, RANK, ALPHA, TARGETS = 4, 16, 32, ["q", "k", "v", "o"]
FIRST = "base_model.model.0.q"
# The blocks, their width, PEFT's combination, and the rank to truncate to. PEFT's SVD is of whole weights, so that
# model is small enough for it to finish.
WORKLOADS = {"exact": (24, 2048, "cat", None), "truncated": (2, 768, "svd", RANK)}


def base_model(blocks, width):
    """The layers share one weight, which neither method reads."""
    weight = nn.Parameter(torch.zeros(width, width))

    def layer():
        linear = nn.Linear(width, width, bias=False, device="meta")
        linear.weight = weight
        return linear

    return nn.Sequential(*(nn.ModuleDict({name: layer() for name in TARGETS}) for _ in range(blocks)))


def write_adapter(folder, blocks, width):
    peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS).save_pretrained(folder)
    state = {
        f"base_model.model.{block}.{name}.lora_{side}.weight": 0.02 * torch.randn(shape)
        for block in range(blocks)
        for name in TARGETS
        for side, shape in (("A", (RANK, width)), ("B", (width, RANK)))
    }
    save_file(state, folder / "adapter_model.safetensors")
    return folder


def first_update(folder):
    state, config = load_file(folder / "adapter_model.safetensors"), (folder / "adapter_config.json").read_text()
    down, up = (state[f"{FIRST}.lora_{side}.weight"].double() for side in "AB")
    return json.loads(config)["lora_alpha"] / len(down) * up @ down


def with_peft(base, inputs, output, combination, rank):
    """Returns the seconds in all, and those in `add_weighted_adapter` alone."""
    names, start = [folder.name for folder in inputs], time.perf_counter()
    model = peft.PeftModel.from_pretrained(base, inputs[0], adapter_name=names[0], torch_device="cpu")
    for folder in inputs[1:]:
        model.load_adapter(folder, folder.name, torch_device="cpu")
    loaded = time.perf_counter()
    model.add_weighted_adapter(names, [1 / INPUTS] * INPUTS, "soup", combination, svd_rank=rank)
    added = time.perf_counter()
    for parameter in model.parameters():  # its SVD leaves views, which safetensors refuses
        parameter.data = parameter.data.contiguous()
    model.save_pretrained(output, selected_adapters=["soup"], save_embedding_layers=False)
    return time.perf_counter() - start, added - loaded


def with_emacli(inputs, output, rank):
    start = time.perf_counter()
    emacli.average(inputs, output, lora_rank=rank, device="cpu")
    return time.perf_counter() - start


def row(root, name, repeats):
    blocks, width, combination, rank = WORKLOADS[name]
    inputs = [write_adapter(root / letter, blocks, width) for letter in "abcdefgh"[:INPUTS]]
    wanted = sum(map(first_update, inputs)) / INPUTS
    if rank:
        left, values, right = torch.linalg.svd(wanted)
        wanted = left[:, :rank] * values[:rank] @ right[:rank]
    ours = min(with_emacli(inputs, root / f"emacli-{n}", rank) for n in range(repeats))
    runs = [with_peft(base_model(blocks, width), inputs, root / "peft", combination, rank) for _ in range(repeats)]
    theirs, call = map(min, zip(*runs, strict=True))
    errors = [(first_update(root / own) - wanted).norm() / wanted.norm() for own in ("emacli-0", "peft/soup")]
    return (
        f"| {name}: {INPUTS} adapters of rank {RANK}, {blocks * len(TARGETS)} layers of width {width} | {ours:.3f} s "
        f"| {theirs:.3f} s ({theirs / ours:.1f}x) | {call:.3f} s ({call / ours:.1f}x) "
        f"| {errors[0]:.0e} | {errors[1]:.0e} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the best of so many runs counts")
    repeats = parser.parse_args().repeats
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Found missing adapter keys")  # of the adapters that PEFT loaded before
    print("| Soup | emacli | PEFT: load, add, save | PEFT: add alone | emacli's error | PEFT's error |")
    print("|---|---|---|---|---|---|")
    for name in WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            print(row(Path(folder), name, repeats), flush=True)


if __name__ == "__main__":
    main()
