"""The recorder's accuracy and cost: `python benchmarks/recorder.py [scratch] [fine-tuning] [cost] [--device cuda]`.

Accuracy is against averages that are tracked in float64 during the same run, beside two float16 Karras snapshots with
Algorithm 3 (Karras et al., arXiv 2312.02696). Fine-tuning needs transformers, and downloads its model.
"""

import argparse
import os
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
from accuracy import gamma_for, products, wide_mlp
from data import SMALL
from torch import nn

import emacli

STEPS, SAVES = 8000, (8, 16, 40, 80)
STORED_WIDTHS = (0.05, 0.1)
WIDTHS = (0.02, 0.03, 0.04, 0.075, 0.125, 0.15, 0.175, 0.2, 0.25)
COMPARED = 13  # one value in so many
PRETRAINED = os.environ.get("PRETRAINED", "sentence-transformers/all-MiniLM-L6-v2")


def from_scratch(device):
    model = wide_mlp().to(device)

    def loss():
        inputs, labels = products(32)
        return nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))

    return model, loss, 1e-3


def fine_tuning(device):
    """The encoder learns to fill in masked words of Python's standard library. Its embeddings stay frozen."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(PRETRAINED, add_pooling_layer=False).to(device).train()
    tokenizer, words = AutoTokenizer.from_pretrained(PRETRAINED), model.get_input_embeddings().requires_grad_(False)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:100]
    pages = tokenizer([path.read_text("utf-8") for path in sources], add_special_tokens=False).input_ids
    text = torch.tensor([token for page in pages for token in page], device=device)

    def loss():
        batch = text[torch.randint(len(text) - 32, (4, 1), device=device) + torch.arange(32, device=device)]
        places = torch.randperm(32, device=device)[:5]
        hidden = model(batch.index_fill(1, places, tokenizer.mask_token_id)).last_hidden_state[:, places]
        return nn.functional.cross_entropy((hidden @ words.weight.T).flatten(0, 1), batch[:, places].flatten())

    return model, loss, 2e-5


def algorithm_3(times, gammas, target):
    """The inner products of power functions, and the least-squares weights for the target's."""
    t, g = torch.tensor([*times, STEPS]).double(), torch.tensor([*gammas, target], dtype=torch.float64)
    later, exponent = torch.maximum(t[:, None], t), torch.where(t[:, None] < t, g, g[:, None])
    inner = torch.outer(g + 1, g + 1) * (torch.minimum(t[:, None], t) / later) ** exponent
    inner /= (g[:, None] + g + 1) * later
    weights = torch.linalg.solve(inner[:-1, :-1], inner[:-1, -1])
    return (weights / weights.sum()).tolist()


def accuracy(setup, device, folder):
    model, loss, rate = setup(device)
    trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=rate, fused=True)
    recorders = {count: emacli.Recorder(model, folder / str(count), STEPS // count) for count in SAVES}

    def flat(tensors):
        return torch.cat([tensors[name].detach().flatten()[::COMPARED] for name in trained]).to(device, torch.float64)

    gammas = torch.tensor([[gamma_for(width)] for width in STORED_WIDTHS + WIDTHS], dtype=torch.float64, device=device)
    online, karras = flat(trained).repeat(len(gammas), 1), {}
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        online.lerp_(flat(trained), 1 - (1 - 1 / step) ** (gammas + 1))
        for recorder in recorders.values():
            recorder.update(step)
        if step % (STEPS // max(SAVES)) == 0:
            karras[step] = online[: len(STORED_WIDTHS)].half()

    values = sum(tensor.numel() for tensor in trained.values())
    print(f"\n{setup.__name__.replace('_', ' ')}, {values:,} trained values: times closer (and the error)\n")
    print(
        "| Saves |",
        *(f"{width} |" for width in WIDTHS),
        "Median | Bytes a value |\n" + "|---" * (len(WIDTHS) + 3) + "|",
    )
    for count, recorder in recorders.items():
        recorder.close()
        kept = [(step, index) for step in karras if step % (STEPS // count) == 0 for index in range(len(STORED_WIDTHS))]
        cells, gains = [], []
        for width, wanted in zip(WIDTHS, online[len(STORED_WIDTHS) :], strict=True):
            weights = algorithm_3([step for step, _ in kept], [gammas[i].item() for _, i in kept], gamma_for(width))
            theirs = sum(weight * karras[step][i].double() for weight, (step, i) in zip(weights, kept, strict=True))
            emacli.average(recorder.folder, ours := {}, sigma_rel=width)
            error, others, raw = ((own - wanted).norm().item() for own in (flat(ours), theirs, flat(trained)))
            gains.append(others / error)
            rounded = float(f"{gains[-1]:.3g}")
            cells.append(f"{rounded:,g} ({error / raw:.2%}) |")
        size = max(path.stat().st_size for path in recorder.folder.glob("*.interval.*")) / values
        print(f"| {count} |", *cells, f"{statistics.median(gains):.1f} | {size:.2f} |", flush=True)


def timed(device, work):
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


@torch.no_grad()
def cost_row(title, device, dtype, sums_on, folder):
    """The best of three intervals of 1,000 steps. The weights are moved twice in each, on the recorder's time."""
    model = nn.ParameterList(torch.randn(shape, device=device).mul_(0.02).to(dtype) for shape in SMALL.values())
    weights = list(model.parameters())
    ema = [weight.to(torch.float32, copy=True) for weight in weights]

    def online():
        for _ in range(100):
            torch._foreach_lerp_(ema, weights if dtype is torch.float32 else [w.float() for w in weights], 0.001)

    def interval(first):
        for step in range(first, first + 1000):
            if step % 400 == 399:
                torch._foreach_mul_(weights, 1.02)
            recorder.update(step)

    theirs, times = 10 * min(timed(device, online) for _ in range(3)), []
    with emacli.Recorder(model, tempfile.mkdtemp(dir=folder), 1000, device=sums_on) as recorder:
        for first in range(1, 3001, 1000):
            in_training = timed(device, lambda first=first: interval(first))
            times.append((in_training + timed(device, recorder.flush), in_training))
    assert not recorder.problems
    whole, in_training = map(min, zip(*times, strict=True))
    shares = (f"{own:.2f} s ({own / theirs:.0%}) |" for own in (in_training, whole))
    print(f"| {title} | {theirs:.2f} s |", *shares, flush=True)


def cost(device, folder):
    print("\n| 124M values | Online EMA | Recorder, on the training's thread | With its writes |\n" + "|---" * 4 + "|")
    cost_row("float32", device, torch.float32, None, folder)
    cost_row("bfloat16", device, torch.bfloat16, None, folder)
    if device != "cpu":
        cost_row('bfloat16, `device="cpu"`', device, torch.bfloat16, "cpu", folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["scratch", "fine-tuning", "cost"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for table in arguments.tables:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            if table == "cost":
                cost(arguments.device, Path(folder))
            else:
                accuracy({"scratch": from_scratch, "fine-tuning": fine_tuning}[table], arguments.device, Path(folder))


if __name__ == "__main__":
    main()
