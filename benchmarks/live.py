"""Times averages from state dicts into a model's tensors: `python benchmarks/live.py [--device cuda]`.

Everything lies on the device already. The floor copies as many bytes there as the job reads and writes.
"""

import argparse
import time

import torch
from data import LORA, MEDIUM, SMALL, run, transformer

import emacli

WORKLOADS = {
    "fp32, 124M values, 8 inputs": (SMALL, 8, torch.float32),
    "bf16, 354M values, 8 inputs": (MEDIUM, 8, torch.bfloat16),
    "fp16 LoRA, 1,200 tensors, 16 inputs": (LORA, 16, torch.float16),
}

# Where the sums take longer than describing the tensors.
LARGE = {
    "fp32, 1.6B values, 8 inputs": (transformer(1600, 48), 8, torch.float32),
    "bf16, 2.6B values, 8 inputs": (transformer(2560, 32), 8, torch.bfloat16),
}


def workloads(device):
    return WORKLOADS if device == "cpu" else WORKLOADS | LARGE


def per_tensor(states, coefficients, model):
    for name, target in model.items():
        total = target if target.dtype is torch.float32 else torch.empty_like(target, dtype=torch.float32)
        total.copy_(states[0][name]).mul_(coefficients[0])
        for state, coefficient in zip(states[1:], coefficients[1:], strict=True):
            total.add_(state[name], alpha=coefficient)
        target.copy_(total)


def for_each(states, coefficients, model):
    totals = [tensor.to(torch.float32, copy=True) for tensor in states[0].values()]
    torch._foreach_mul_(totals, coefficients[0])
    for state, coefficient in zip(states[1:], coefficients[1:], strict=True):
        torch._foreach_add_(totals, list(state.values()), alpha=coefficient)
    torch._foreach_copy_(list(model.values()), totals)


def best_time(device, work):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def row(title, device, shapes, count, dtype):
    with torch.device(device):
        states = [weights for _, weights in run(shapes, count, dtype)]
    model, expected = ({name: torch.empty_like(t) for name, t in states[0].items()} for _ in range(2))
    report = emacli.average(states, model, profile="linear")
    coefficients = report.outputs[0].coefficients
    ours = best_time(device, lambda: emacli.average(states, model, profile="linear"))
    theirs = min(best_time(device, lambda s=s: s(states, coefficients, expected)) for s in (per_tensor, for_each))
    torch.testing.assert_close(model, expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)
    assert report.device.startswith(device)
    source, copy = torch.ones(2, 1 << 29, dtype=torch.uint8, device=device)
    floor = best_time(device, lambda: copy.copy_(source)) / (1 << 30) * (report.bytes_read + report.outputs[0].bytes)
    return f"| {title} | {ours * 1e3:.0f} ms | {theirs * 1e3:.0f} ms | {theirs / ours:.1f}x | {floor * 1e3:.1f} ms |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("| Workload | emacli | Best torch script | Speed-up | Memory floor |\n" + "|---" * 5 + "|")
    for title, workload in workloads(device).items():
        print(row(title, device, *workload), flush=True)


if __name__ == "__main__":
    main()
