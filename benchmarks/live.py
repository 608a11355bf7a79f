"""Times averages into a model: `python benchmarks/live.py [--device cuda]`.

The inputs lie on the device already, as a loaded run or as plain state dicts. Each timed call has another width, so it
solves anew. The scripts are handed their coefficients and the model's tensors. Times are medians.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from data import LORA, MEDIUM, SMALL, run, transformer
from torch import nn

import emacli

TINY_70B = {f"model.layers.{index // 9}.part{index % 9}.weight": (8, 8) for index in range(723)}
TINY_LORA = {name: (4, 17) if "down" in name else (17, 4) for name in LORA}  # with 64 values, saves would repeat
WORKLOADS = {
    "fp32, 124M values, 8 inputs": (SMALL, 8, torch.float32),
    "bf16, 354M values, 8 inputs": (MEDIUM, 8, torch.bfloat16),
    "fp16 LoRA, 1,200 tensors, 16 inputs": (LORA, 16, torch.float16),
}
# Only the host's work is left.
TINY = {
    "723 tiny tensors, 8 inputs": (TINY_70B, 8, torch.float32),
    "1,200 tiny tensors, 16 inputs": (TINY_LORA, 16, torch.float32),
}
LARGE = {
    "fp32, 774M values, 8 inputs": (transformer(1280, 36), 8, torch.float32),
    "bf16, 1.6B values, 8 inputs": (transformer(1600, 48), 8, torch.bfloat16),
}


def per_tensor(states, coefficients, targets):
    for name, target in targets.items():
        total = target if target.dtype is torch.float32 else torch.empty_like(target, dtype=torch.float32)
        total.copy_(states[0][name]).mul_(coefficients[0])
        for state, coefficient in zip(states[1:], coefficients[1:], strict=True):
            total.add_(state[name], alpha=coefficient)
        target.copy_(total)


def for_each(states, coefficients, targets):
    totals = [tensor.to(torch.float32, copy=True) for tensor in states[0].values()]
    torch._foreach_mul_(totals, coefficients[0])
    for state, coefficient in zip(states[1:], coefficients[1:], strict=True):
        torch._foreach_add_(totals, list(state.values()), alpha=coefficient)
    torch._foreach_copy_(list(targets.values()), totals)


def for_each_in_place(states, coefficients, targets):
    """Only for float32, since a narrower sum would round at every input."""
    totals = list(targets.values())
    torch._foreach_copy_(totals, list(states[0].values()))
    torch._foreach_mul_(totals, coefficients[0])
    for state, coefficient in zip(states[1:], coefficients[1:], strict=True):
        torch._foreach_add_(totals, list(state.values()), alpha=coefficient)


def module_like(state):
    """Nested modules with these names, as a real model has them."""
    model = nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, nn.Parameter(torch.empty_like(tensor)))
    return model


def median_time(device, work, runs=9):
    """`work` gets the number of the run. The first is not counted."""
    times = []
    for number in range(runs + 1):
        started = time.perf_counter()
        work(number)
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def bandwidth(device):
    """Bytes read and written per second, by a plain copy."""
    source, copy = torch.ones(2, 1 << (29 if device == "cpu" else 32), dtype=torch.uint8, device=device)
    return 2 * len(source) / median_time(device, lambda _: copy.copy_(source))


def row(title, device, copy_speed, shapes, count, dtype):
    with torch.device(device):
        saves = [{"model": weights, "step": step} for step, weights in run(shapes, count, dtype)]
    states = [save["model"] for save in saves]
    loaded, model = emacli.load(saves, device=device, memory="1TB"), module_like(states[0])
    targets = {name: torch.empty_like(tensor) for name, tensor in states[0].items()}

    into_model = median_time(device, lambda n: emacli.average(loaded, model, sigma_rel=0.2 + n / 1000))
    into_dict = median_time(device, lambda n: emacli.average(loaded, targets, sigma_rel=0.2 + n / 1000))
    from_dicts = median_time(device, lambda _: emacli.average(states, targets, profile="linear"))
    report = emacli.average(loaded, model, sigma_rel=0.2)
    assert report.device.startswith(device) and all(input.read for input in report.inputs)

    scripts = [per_tensor, for_each, *[for_each_in_place] * (dtype is torch.float32)]
    calls = [partial(script, states, report.outputs[0].coefficients, targets) for script in scripts]
    script = min(median_time(device, lambda _, call=call: call(), runs=5) for call in calls)
    torch.testing.assert_close(dict(model.state_dict()), targets, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)

    share = (report.bytes_read + report.outputs[0].bytes) / into_model / copy_speed
    cells = (f"{own * 1e3:.3g} ms, {script / own:.2g}x" for own in (into_model, into_dict, from_dicts))
    return f"| {title} | {script * 1e3:.4g} ms | {' | '.join(cells)} | {f'{share:.0%}' if share > 0.1 else ''} |"


def table(device):
    copy_speed = bandwidth(device)
    print(f"A plain copy on {device} reads and writes {copy_speed / 1e9:,.0f} GB/s.\n")
    columns = "Loaded run into a module | into a state dict | From state dicts | Share of the bandwidth"
    print(f"| Workload | Best torch script | {columns} |\n" + "|---" * 6 + "|")
    for title, workload in (WORKLOADS | (TINY if device == "cpu" else LARGE)).items():
        print(row(title, device, copy_speed, *workload), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    table(parser.parse_args().device)
